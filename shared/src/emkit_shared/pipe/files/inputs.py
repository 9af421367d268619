"""Opening input files and stdin as text, with size limits."""

import codecs
import fileinput
import gzip
import io
import os
import select
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice

STDIN = Path("-")
MAX_LINE_CHARACTERS = 16 * 2**20
MAX_DOCUMENT_CHARACTERS = 16 * 2**20
MAX_ARRAY_CHARACTERS = 2**30
MAX_NESTING = 100
_BINARY_PROBLEM = "holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text."


def get_input_paths(files: Sequence[Path]) -> Sequence[Path]:
    return files or [STDIN]


def get_display_name(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def get_file_format(path: Path) -> str:
    """Return the lower-case extension of `path`, ignoring compression: `csv` for `Results.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".bz2")).suffix.lstrip(".")


def check_not_input(out: Path | None, inputs: Iterable[Path | str | None], flag: str = "--out") -> None:
    """Raise UserError if writing `out` or its .partial file would overwrite one of `inputs`, even through a link."""
    paths = list(map(Path, filter(None, inputs)))
    for output in (out, Path(f"{out}.partial")) if out else ():
        if is_input_file(output, paths):
            raise UserError(f"{flag} would replace {output}, which is also the input. Name another file.")


def is_input_file(file: Path, inputs: Iterable[Path]) -> bool:
    for path in inputs:
        with suppress(OSError):  # A missing file raises OSError, and counts as no match.
            if os.path.samestat(file.stat(), os.fstat(0) if path == STDIN else path.stat()):
                return True
    return False


def is_stdin_unused() -> bool:
    """Return whether stdin is a terminal or the null device, as opposed to a pipe or a file."""
    try:
        return stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except io.UnsupportedOperation:
        return False


def has_stdin_data() -> bool:
    """Return whether stdin has data available now, without waiting for an idle pipe. This consumes one byte."""
    with suppress(io.UnsupportedOperation):
        if is_stdin_unused() or not select.select([sys.stdin], [], [], 0)[0]:
            return False
    return bool(sys.stdin.buffer.read(1))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open UTF-8 text, with or without a byte-order mark; `.gz` and `.bz2` files are decompressed."""
    try:
        if path == STDIN:
            if sys.stdin.isatty():
                print_notice("Waiting for input on the terminal. Pipe rows in or name a file; Ctrl-D ends the input.")
            stdin = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
            try:
                yield stdin
            finally:
                if not stdin.closed:
                    stdin.detach()
        else:
            with fileinput.hook_compressed(path, "r", encoding="utf-8-sig") as text:
                yield text
    except UnicodeDecodeError as error:
        remedy = "Save it with the UTF-8 encoding; name a compressed file *.gz."
        raise UserError(f"{get_display_name(path)}: not UTF-8 text. {remedy}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise make_archive_error(str(path), error) from error


def make_archive_error(name: str, error: Exception) -> UserError:
    return UserError(f"{name}: damaged or cut-off compressed file ({error}).")


def read_first_bytes(text: IO[str]) -> bytes:
    """Peek at the start of the newly opened file `text`. Return those bytes without a BOM or leading whitespace."""
    buffer: Any = text.buffer  # type: ignore[attr-defined]
    start = buffer.getvalue()[:4096] if isinstance(buffer, io.BytesIO) else buffer.peek(4096)
    return start.removeprefix(codecs.BOM_UTF8).lstrip()


def iter_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield each line of `text`, including its newline. Raise UserError for an overlong line or a NUL byte."""
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(f"{name}:{number}: line over {MAX_LINE_CHARACTERS:,} characters.")
        if "\0" in line:
            raise UserError(f"{name}: {_BINARY_PROBLEM}")
        yield line


def read_all_text(text: IO[str], name: str, limit: int) -> str:
    document = text.read(limit + 1)
    if len(document) > limit:
        raise UserError(f"{name}: file over {limit:,} characters.")
    if "\0" in document:
        raise UserError(f"{name}: {_BINARY_PROBLEM}")
    return document


def read_document(path: Path) -> str:
    """Return the text of a small file, such as a rubric. Raise UserError if it is too large or binary."""
    with open_text(path) as text:
        return read_all_text(text, get_display_name(path), MAX_DOCUMENT_CHARACTERS)
