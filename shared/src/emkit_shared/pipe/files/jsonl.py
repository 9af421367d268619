"""Encoding and decoding rows as JSON lines or as a JSON array, using msgspec."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import IO, Any

import msgspec

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import MAX_NESTING, make_archive_error

Row = dict[str, Any]
# A row's location, such as `file:line`, and the row.
LocatedRow = tuple[str, Row]

_LINES_REMEDY = "Each line must be one whole JSON object, as `jq -c .` writes them, with null for a missing number."
# Finds unpaired UTF-16 surrogate escapes (group 1). The other branches skip escaped backslashes and valid pairs.
_SURROGATES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)

# Encodes a value as JSON bytes. `enc_hook` adds support for NumPy arrays and scalars.
encode_json = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode


def encode_row(row: Any) -> bytes:
    return encode_json(row) + b"\n"


def make_row_writer(file: IO[bytes], flush: bool = False) -> Callable[[Any], Any]:
    import jsonlines

    return jsonlines.Writer(file, dumps=encode_json, flush=flush).write


def read_json_lines(
    lines: Iterable[str] | Iterable[bytes], name: str, numbers: Iterable[int] = (), repeated: str | None = None
) -> Iterator[LocatedRow]:
    """Yield (location, row) for each of `lines`, from the file `name`. `numbers` overrides the line numbers.

    `repeated` names a field, such as `run`, that is often the identical last field of consecutive rows. For speed,
    those rows share one decoded value, which callers must not mutate.
    """
    import jsonlines

    location, suffix, shared_value = name, "", None

    def iter_tracked_lines() -> Iterator[Any]:
        nonlocal location
        try:
            for number, line in zip(numbers or count(1), lines, strict=False):
                location = f"{name}:{number}"
                yield line
        # Convert EOFError (a truncated compressed file), which jsonlines would treat as the normal end of input.
        except EOFError as error:
            raise make_archive_error(name, error) from error

    def decode_line(line: Any) -> Row:
        nonlocal suffix, shared_value
        if suffix and line.endswith(suffix):
            try:
                if row := decode_row(line.removesuffix(suffix) + "}", location):
                    row[repeated] = shared_value  # type: ignore[index]
                    return row
            except UserError:
                pass
        row = decode_row(line, location)
        if row and next(reversed(row)) == repeated:
            shared_value = row[repeated]
            suffix = "," + encode_row({repeated: shared_value}).decode()[1:]
        return row

    for row in jsonlines.Reader(iter_tracked_lines(), loads=decode_line).iter(skip_empty=True):
        yield location, row  # type: ignore[misc]


def read_json_array(text: str, name: str) -> Iterator[LocatedRow]:
    for number, item in enumerate(decode_json(text, name, list[msgspec.Raw]), 1):
        location = f"{name}: row {number}"
        yield location, decode_row(bytes(item), location)


def decode_row(line: str | bytes, location: str) -> Row:
    text = line if isinstance(line, str) else line.decode("latin-1")
    try:
        row = msgspec.json.decode(line)
    except (ValueError, RecursionError) as error:
        raise _make_decode_error(error, text, location, _LINES_REMEDY) from error
    if not isinstance(row, dict):
        raise UserError(f"{location}: a row must be a JSON object, with a name for each field.")
    if len(text) > 2 * MAX_NESTING and text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(row, location)
    return row


def decode_json(text: str, name: str, kind: Any = Any) -> Any:
    """Decode the JSON document `text` as the type `kind`. Raise UserError with the line number if it is invalid."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = text.encode().count(b"\n", 0, int(offset[1]) if offset else None) + 1
        raise _make_decode_error(error, text, f"{name}:{line}", "The file must be one JSON value.") from error


def replace_lone_surrogates(text: str) -> str:
    """Return the JSON `text` with each unpaired UTF-16 surrogate escape replaced by U+FFFD, so that it decodes."""
    return _SURROGATES.sub(lambda match: "\ufffd" if match[1] else match[0], text)


def check_nesting(value: Any, location: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise make_nesting_error(location)


def make_nesting_error(location: str) -> UserError:
    return UserError(f"{location}: nested more than {MAX_NESTING} levels deep.")


def _make_decode_error(error: Exception, text: str, location: str, remedy: str) -> UserError:
    if isinstance(error, RecursionError):
        return make_nesting_error(location)
    if surrogate := next(filter(None, (match[1] for match in _SURROGATES.finditer(text))), None):
        problem = f"{surrogate} is a lone surrogate: half of a character, as when text is cut inside an emoji"
        remedy = "Delete it, or in Python pass the text through .encode(errors='replace').decode() before saving."
        return UserError(f"{location}: {problem}. {remedy}")
    return UserError(f"{location}: not valid JSON ({str(error).removeprefix('JSON is malformed: ')}). {remedy}")
