"""The exception that commands print as a one-line message."""


class UserError(Exception):
    """An error that the user can fix. Its message gives the location, the cause and the remedy."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
