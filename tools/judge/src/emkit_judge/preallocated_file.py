"""Disk space that is reserved before any billed call, to store replies if the cache's disk becomes full."""

import fcntl
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from emkit_judge.judge import Reply

PREALLOCATED_BYTES = 4 * 2**20


class PreallocatedFile:
    """A zero-filled file that stores replies if the disk becomes full. Overwriting it needs no free space."""

    def __init__(self, cache_path: Path, stack: ExitStack) -> None:
        self.is_needed = False
        self._path = cache_path.with_suffix(f".{uuid.uuid4().hex}.spare")
        # Lock the file before giving it its final name, or another process could treat it as orphaned.
        temporary_path = self._path.with_suffix(".tmp")
        self._file = stack.enter_context(temporary_path.open("wb", buffering=0))
        fcntl.flock(self._file, fcntl.LOCK_EX)
        temporary_path.rename(self._path)
        stack.callback(self._remove)
        while remaining_bytes := PREALLOCATED_BYTES - self._file.tell():
            self._file.write(bytes(remaining_bytes))
        os.fsync(self._file.fileno())

    def store(self, replies: Mapping[str, Reply]) -> None:
        self.is_needed = True
        with suppress(OSError):
            os.pwrite(self._file.fileno(), msgspec.json.Encoder().encode_lines(replies.items()) + b"\0", 0)
            os.fsync(self._file.fileno())

    def _remove(self) -> None:
        if not self.is_needed:
            self._path.unlink(missing_ok=True)


def read_orphaned_files(cache_path: Path) -> Iterator[tuple[Path, dict[str, Reply]]]:
    """Yield the path and the stored replies of each preallocated file whose process has exited."""
    for path in cache_path.parent.glob(f"{cache_path.stem}.*.spare"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            lines = file.read().partition(b"\0")[0].split(b"\n")[:-1]
            yield path, dict(map(msgspec.json.decode, lines))
