"""Resumable `--out FILE`: rows are appended to FILE.partial, which is renamed to FILE when the job is complete."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Self

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import get_file_format
from emkit_shared.pipe.files.jsonl import LocatedRow, make_row_writer, read_json_lines
from emkit_shared.pipe.files.storage import lock_exclusively, open_for_writing

_OTHER_FORMATS = ("csv", "tsv", "json", "parquet", "arrow", "feather", "xlsx", "xls", "yaml", "yml", "html", "pkl")


class RowFile:
    """A resumable JSONL file. Call `discard` or exhaust `read_partial_rows` before `write`. End with `finish`."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".zip"):
            raise UserError(f"{path}: --out writes plain JSONL. Drop {path.suffix} and compress the file afterwards.")
        if get_file_format(path) in _OTHER_FORMATS:
            remedy = f"Name it {path.stem}.jsonl, and convert the finished file."
            raise UserError(f"{path}: --out writes JSON lines, not the {path.suffix} format. {remedy}")
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: --out needs a regular file. Leave it out to write to stdout.")
        self.path = path
        self.partial = path.with_name(path.name + ".partial")

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open_for_writing(self.partial, "a+")
        self.write = make_row_writer(self._file, flush=True)
        try:
            lock_exclusively(self._file, self.path)
        except UserError:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._file.raw):
            if self.partial.exists() and self.partial.stat().st_size == 0:
                self.partial.unlink()

    def read_partial_rows(self) -> Iterator[LocatedRow]:
        """Yield the rows that an earlier run wrote. An incomplete last line is truncated from the file."""
        return read_json_lines(self._iter_complete_lines(), str(self.partial))

    def _iter_complete_lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.truncate(self._file.tell() - len(line))
                return
            yield line

    def discard(self) -> None:
        self._file.truncate(0)

    def write_lines(self, lines: list[bytes]) -> None:
        """Append and flush `lines`, which are rows already encoded as JSON."""
        self._file.writelines(lines)
        self._file.flush()

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self.partial.replace(self.path)
