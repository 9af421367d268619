"""A list of JSON values on disk, so that memory does not grow with the input."""

import os
from array import array
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import finalize

import msgspec

from emkit_shared.pipe.files.jsonl import encode_row
from emkit_shared.pipe.files.storage import open_for_writing, open_temporary_file


class Spool[Item]:
    """An append-only list on disk, with one JSON line per item. Only an 8-byte offset per item stays in memory."""

    def __init__(self, kind: Any = Any, path: Path | None = None) -> None:
        """Store items of type `kind` in `path`, after any existing ones. Without `path`, use a temporary file."""
        self._file = open_for_writing(path, "a+") if path else open_temporary_file()
        # Close the raw file, not the buffered one, whose final flush would raise a second error on a full disk.
        self.close = finalize(self, self._file.raw.close)
        self._file.seek(0)
        self._offsets = array("q", accumulate(map(len, self._file), initial=0))
        self._decode = msgspec.json.Decoder(kind).decode

    def append(self, item: Any) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(encode_row(item)))

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def read_lines(self, start: int, stop: int) -> bytes:
        """Return the JSON lines of the items from index `start` up to, but excluding, `stop`."""
        self._file.flush()
        return os.pread(self._file.fileno(), self._offsets[stop] - self._offsets[start], self._offsets[start])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        return self._decode(self.read_lines(index, index + 1))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))
