"""Writing files atomically and under locks, with errors that name the file."""

import fcntl
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import encode_json

_BUFFER_BYTES = 2**18


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "emkit"
    return Path(os.environ.get("EMKIT_CACHE") or default)


class _NamedFile(io.FileIO):
    """A file that adds its name to write errors, such as a full disk. Python's own write errors omit the name."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = self.name
            raise


def open_for_writing(file: Path | int, mode: str, name: str | None = None) -> io.BufferedWriter | io.BufferedRandom:
    """Open the path or descriptor `file` as a buffered binary file. Write errors identify it by `name`."""
    raw = _NamedFile(file, mode)
    raw.name = name or str(file)
    return (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw, _BUFFER_BYTES)


def open_temporary_file(directory: Path | None = None) -> io.BufferedWriter | io.BufferedRandom:
    import tempfile

    description = directory or f"{tempfile.gettempdir()} (set TMPDIR to use another directory)"
    with tempfile.TemporaryFile(dir=directory) as file:
        return open_for_writing(os.dup(file.fileno()), "r+", f"A temporary file in {description}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename in (None, temporary_path, str(temporary_path)):
            error.filename = path
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(encode_json(value)) + b"\n")


def lock_exclusively(file: IO[Any], output: Path) -> None:
    """Lock `file` until it is closed. If another process holds the lock, raise a UserError that names `output`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise UserError(f"{output}: another process is writing it. Wait for it, or choose another --out.") from error
