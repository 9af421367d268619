"""Buffer rows that finish out of order. With --out, also save them to a journal file, so no paid reply is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from emkit_shared.pipe.files.jsonl import Row, encode_row
from emkit_shared.pipe.files.storage import open_for_writing, write_atomically
from emkit_shared.pipe.terminal import print_notice

# The index of a row's condition, and the row's index within that condition.
RowKey = tuple[int, int]


class _JournalEntry(msgspec.Struct):
    key: RowKey
    row: Row


class ReorderBuffer:
    def __init__(self, rows: dict[RowKey, Row], journal: IO[bytes] | None) -> None:
        self.rows, self._journal = rows, journal
        self.recovered_keys = frozenset(rows)

    def add_row(self, key: RowKey, row: Row) -> None:
        self.rows[key] = row
        if self._journal:
            self._journal.write(encode_row(_JournalEntry(key, row)))
            self._journal.flush()


@contextmanager
def open_reorder_buffer(path: Path | None, is_unwritten: Callable[[RowKey], bool]) -> Iterator[ReorderBuffer]:
    """Yield a buffer preloaded with the rows that an earlier run saved in the journal file `path`, if `is_unwritten`.

    On exit, rewrite the journal file with only the rows that are still buffered.
    """
    if path is None:
        yield ReorderBuffer({}, None)
        return
    rows = {entry.key: entry.row for entry in _read_journal(path) if is_unwritten(entry.key)}
    if rows:
        print_notice(f"Reusing {len(rows)} answers from {path}.")
    _rewrite_journal(path, rows)
    try:
        with open_for_writing(path, "a") as journal:
            yield ReorderBuffer(rows, journal)
    finally:
        _rewrite_journal(path, rows)


def _read_journal(path: Path) -> Iterator[_JournalEntry]:
    with suppress(FileNotFoundError), path.open("rb") as journal:
        for line in journal:
            # Skip a line that does not parse: a killed process may leave the last line truncated.
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(line, type=_JournalEntry)


def _rewrite_journal(path: Path, rows: dict[RowKey, Row]) -> None:
    if not rows:
        path.unlink(missing_ok=True)
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"".join(encode_row(_JournalEntry(key, row)) for key, row in rows.items()))
