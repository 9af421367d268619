"""The calls that are waiting to be batched. They are stored on disk, so that memory does not grow with the input."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import finalize

import msgspec

from emkit_judge.judge import Call
from emkit_shared.pipe.errors import UserError

PAGE_CALLS = 500
_decode = msgspec.json.Decoder(Call).decode


class PendingCalls:
    """An insertion-ordered set of calls to send in batches, stored in a temporary SQLite database."""

    def __init__(self) -> None:
        # With an empty path, SQLite uses a temporary file that is deleted when the connection closes.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        finalize(self, self._database.close)
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE calls (key TEXT UNIQUE, call BLOB)")

    def add(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._execute("INSERT OR IGNORE INTO calls VALUES (?, ?)", call.key, msgspec.json.encode(call))

    def get(self, key: str) -> Call | None:
        rows = self._execute("SELECT call FROM calls WHERE key = ?", key)
        return _decode(rows[0][0]) if rows else None

    def select(self, keys: Iterable[str]) -> Iterator[Call]:
        return filter(None, map(self.get, keys))

    def remove(self, key: str) -> None:
        self._execute("DELETE FROM calls WHERE key = ?", key)

    def iter_pages(self) -> Iterator[dict[str, Call]]:
        """Yield {key: call} dicts of up to PAGE_CALLS calls each. Calls may be removed during the iteration."""
        query, last_rowid = "SELECT rowid, key, call FROM calls WHERE rowid > ? ORDER BY rowid LIMIT ?", 0
        while page := self._execute(query, last_rowid, PAGE_CALLS):
            yield {key: _decode(call) for _, key, call in page}
            last_rowid = page[-1][0]

    def __bool__(self) -> bool:
        return bool(self._execute("SELECT 1 FROM calls LIMIT 1"))

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise UserError(f"The temporary file of --batch: {error}. Set TMPDIR to use another directory.") from error
