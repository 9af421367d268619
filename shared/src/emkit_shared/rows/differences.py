"""Describing how a stored output's settings differ from the current job's, for the error that asks for --overwrite."""

from collections.abc import Iterator
from os.path import commonprefix

import click

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import encode_canonical

_MAX_DIFFERENCES = 4
_MAX_VALUE_CHARACTERS = 60
# The values of these fields are hashes, so errors show these descriptions instead.
_HASH_DESCRIPTIONS = {
    "weights": "different model weights",
    "files": "different model files (weights, configuration or tokenizer)",
    "code": "different remote code",
    "tokenizer": "a different tokenizer",
    "template": "a different chat template",
    "adapter": "a different adapter",
    "prefix": "a different prefix",
    "teacher": "a different teacher",
    "start": "different initial weights",
    "vector": "a different vector",
    "sentences": "different --sentences",
    "server": "a different server URL",
    "input": "different input",
    "answers": "different input",
}
# These fields can change as a side effect of another setting, so they are reported only if nothing else differs.
_DERIVED_FIELDS = {"files", "tokenizer", "end_ids", "identity", "condition", "cell", "input", "answers"}


def describe_differences(stored: Row, current: Row) -> str:
    """Return a phrase such as `--max-tokens 256 (now 600), different model weights`, or "" if no field differs.

    A top-level field missing from `stored` or `current` is skipped. In a nested dict, a missing field counts as None.
    """
    recorded = {name: value for name, value in current.items() if name in stored}
    differences = list(_find_differences({name: stored[name] for name in recorded}, recorded))
    causes = [difference for difference in differences if difference[0] not in _DERIVED_FIELDS]
    phrases = list(dict.fromkeys(_describe_difference(*difference) for difference in causes or differences))
    omitted_count = len(phrases) - _MAX_DIFFERENCES
    return ", ".join(phrases[:_MAX_DIFFERENCES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _find_differences(stored: Row, current: Row, parent: str = "") -> Iterator[tuple[str, object, object]]:
    for name in current | stored:
        old, new = stored.get(name), current.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _find_differences(old, new, f"{parent}{name}.")
        elif old != new and encode_canonical(old) != encode_canonical(new):
            yield f"{parent}{name}", old, new


def _describe_difference(name: str, old: object, new: object) -> str:
    if description := _HASH_DESCRIPTIONS.get(name.rpartition(".")[2] if not name.startswith("params.") else name):
        return description
    texts = ["unset" if value is None else encode_canonical(value).decode() for value in (old, new)]
    # Truncate long values to an excerpt around the first character at which the old and new values differ.
    start = max(len(commonprefix(texts)) - _MAX_VALUE_CHARACTERS // 2, 0)  # noqa: RUF071
    end = start + _MAX_VALUE_CHARACTERS
    old_text, new_text = ("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts)
    return f"{_get_option_name(name)} {old_text} (now {new_text})"


def _get_option_name(field: str) -> str:
    """Return the current command's option for the setting `field` (`--top-p` for `top_p`), or else `field`."""
    context = click.get_current_context(silent=True)
    parameters = context.command.params if context else []
    return next((max(parameter.opts, key=len) for parameter in parameters if parameter.name == field), field)
