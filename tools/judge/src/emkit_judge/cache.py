"""The SQLite cache of judge replies, shared by all processes. It also records batches sent to the batch API."""

import asyncio
import fcntl
import sqlite3
import threading
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from emkit_judge.judge import Reply
from emkit_judge.preallocated_file import PreallocatedFile, read_orphaned_files
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.storage import get_cache_directory
from emkit_shared.rows.schema import FORMAT

COMMIT_DELAY = 0.1

_SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS batches (entry TEXT PRIMARY KEY, id TEXT, size INTEGER NOT NULL, created REAL NOT NULL);
CREATE TABLE IF NOT EXISTS batched (key TEXT PRIMARY KEY, entry TEXT NOT NULL) WITHOUT ROWID;
"""


class JournalEntry(NamedTuple):
    entry: str
    # The provider's batch id. It is None from just before submission until the provider's response is recorded.
    id: str | None
    size: int
    created: float


class Cache:
    """Stores judge replies by call key. It avoids SQLite's WAL mode, which is unsafe on network filesystems."""

    def __init__(self) -> None:
        self.path = get_cache_directory() / f"judge-{FORMAT}.sqlite"
        self._unsaved: dict[str, Reply] = {}
        self._save_lock = threading.Lock()
        self._commit_lock = asyncio.Lock()
        self._fallback: PreallocatedFile | None = None
        self._failure: str | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Open the cache for reading, which needs no write permission. `require_writable` enables writing."""
        try:
            with ExitStack() as self._stack:
                self._database = self._connect_or_use_memory()
                # Recover replies that earlier runs left in fallback files, e.g. on a full disk. `save` commits them.
                self._recovered = dict(read_orphaned_files(self.path))
                for replies in self._recovered.values():
                    self._unsaved |= replies
                try:
                    yield
                finally:
                    if self._fallback:
                        self.save()
        except sqlite3.Error as error:
            raise UserError(f"{self.path}: {error}. Repair or move that file, or change EMKIT_CACHE.") from error

    def _connect(self, path: Path | str) -> sqlite3.Connection:
        connection = sqlite3.connect(path, timeout=600, isolation_level="IMMEDIATE", check_same_thread=False)
        self._stack.enter_context(closing(connection)).executescript(_SCHEMA)
        return connection

    def _connect_or_use_memory(self) -> sqlite3.Connection:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return self._connect(self.path)
        except (OSError, sqlite3.OperationalError) as error:
            if self.path.is_file() and self.path.stat().st_size:
                raise
            self._failure = self._describe_write_error(error)
            return self._connect(":memory:")

    def require_writable(self) -> None:
        """Enable writing, or raise UserError if the cache is not writable. Call this before any billed API call."""
        if self._failure is None and self._fallback is None:
            try:
                self._claims = self._stack.enter_context(self.path.with_suffix(".claims").open("ab"))
                self._writer = self._connect(self.path)
                self._writer.execute(f"PRAGMA user_version = {FORMAT}")  # Forces a commit, to test write access.
                self._fallback = PreallocatedFile(self.path, self._stack)
                self.save()
            except (OSError, sqlite3.Error) as error:
                self._failure = self._describe_write_error(error)
            else:
                for path in self._recovered:
                    with suppress(OSError):
                        path.unlink()
        if self._failure:
            raise UserError(self._failure)

    def _describe_write_error(self, error: Exception) -> str:
        return (
            f"{self.path}: cannot write the cache ({getattr(error, 'strerror', None) or error}), so no more calls are "
            "made. Free some space or allow writing there, or copy that directory and set EMKIT_CACHE to the copy."
        )

    def _select_by_keys(self, query: str, keys: Sequence[str]) -> sqlite3.Cursor:
        json_keys = msgspec.json.encode(keys).decode()
        return self._database.execute(f"{query} WHERE key IN (SELECT value FROM json_each(?))", [json_keys])

    def lookup(self, keys: Sequence[str]) -> dict[str, Reply]:
        # Copy `_unsaved` before the query, or a reply that another thread commits in between would be missed.
        unsaved = self._unsaved.copy()
        rows = self._select_by_keys("SELECT key, reply FROM replies", keys)
        return {key: msgspec.json.decode(reply) for key, reply in rows} | unsaved

    def add(self, key: str, reply: Reply) -> None:
        self._unsaved[key] = reply

    def save(self) -> None:
        with self._save_lock:
            if not (replies := self._unsaved.copy()) or not self._fallback:
                return
            try:
                with self._writer:
                    rows = [(key, msgspec.json.encode(reply)) for key, reply in replies.items()]
                    self._writer.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", rows)
            except sqlite3.Error as error:
                self._failure = self._describe_write_error(error)
                self._fallback.store(replies)
                raise UserError(self._failure) from error
            self._fallback.is_needed = False
            for key in replies:
                del self._unsaved[key]

    async def wait_until_saved(self, key: str) -> None:
        """Wait until the reply for `key` is committed. A worker thread commits many replies in one transaction."""
        await asyncio.sleep(COMMIT_DELAY)
        async with self._commit_lock:
            if key in self._unsaved:
                await asyncio.to_thread(self.save)

    @asynccontextmanager
    async def claim(self, key: str) -> AsyncIterator[None]:
        """Lock `key`, so that no other process pays for the same call. The OS releases the lock if its owner dies."""
        self.require_writable()
        offset = int(key[:15], 16)
        while True:
            try:
                fcntl.lockf(self._claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                break
            except (BlockingIOError, PermissionError):
                await asyncio.sleep(0.25)
        try:
            yield
        finally:
            fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, offset)

    def find_batches(self, keys: Sequence[str]) -> dict[str, JournalEntry]:
        query = "SELECT key, entry, id, size, created FROM batched JOIN batches USING (entry)"
        return {key: JournalEntry(*columns) for key, *columns in self._select_by_keys(query, keys)}

    def get_batch_keys(self, batch: JournalEntry) -> set[str]:
        return {key for (key,) in self._database.execute("SELECT key FROM batched WHERE entry = ?", [batch.entry])}

    def record_batch(self, keys: Sequence[str]) -> JournalEntry:
        batch = JournalEntry(uuid.uuid4().hex, None, len(keys), time.time())
        with self._database:
            self._database.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", batch)
            self._database.executemany("INSERT INTO batched VALUES (?, ?)", [(key, batch.entry) for key in keys])
        return batch

    def confirm_batch(self, batch: JournalEntry, batch_id: str) -> JournalEntry:
        with self._database:
            self._database.execute("UPDATE batches SET id = ? WHERE entry = ?", [batch_id, batch.entry])
        return batch._replace(id=batch_id)

    def delete_batch(self, batch: JournalEntry) -> None:
        self.save()
        with self._database:
            self._database.execute("DELETE FROM batched WHERE entry = ?", [batch.entry])
            self._database.execute("DELETE FROM batches WHERE entry = ?", [batch.entry])
