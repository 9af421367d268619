"""Notices and progress bars, which are written to stderr."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that untrusted text cannot send terminal commands."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_notice(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


@contextmanager
def show_progress(label: str, total: int | None, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar by a given amount. The bar appears only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(escape_control_characters(label)), total=total, completed=completed)
        yield lambda amount: bar.advance(task, amount)
