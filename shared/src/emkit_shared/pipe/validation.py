"""Validating decoded JSON, YAML or TOML, with errors that name the field."""

import re
from typing import Any

import msgspec

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import ROW_FIELD_NAMES, is_score_name
from emkit_shared.pipe.files.jsonl import Row, encode_json

_TYPE_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
}


def convert_value[T](value: Any, kind: type[T], location: str, remedy: str = "", from_text: bool = False) -> T:
    """Return `value` as the type `kind`, or raise UserError. `from_text` parses numbers and booleans from strings."""
    try:
        return msgspec.convert(value, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        raise UserError(f"{location}: {_rewrite_validation_error(str(error), value)}. {remedy}".rstrip()) from error


def _rewrite_validation_error(message: str, value: Any) -> str:
    problem, _, path = message.partition(" - at ")
    field = repr(path.rpartition("`$")[2].strip(".`")) if path else ""
    if mismatch := re.fullmatch(r"Expected `(.*)`, got `(.*)`", problem):
        types = mismatch[1].replace("int | float", "float").split(" | ")
        expected = " or ".join(_TYPE_NAMES.get(name, name) for name in types if name != "null")
        actual = _TYPE_NAMES.get(mismatch[2], mismatch[2]) + " with a decimal point" * (mismatch[2] == "float")
        return f"{field or 'this'} must be {expected}, not {actual}"
    if (missing := re.fullmatch(r"Object missing required field `(.*)`", problem)) and not path:
        return _describe_missing_field(value, missing[1])
    problem = problem.replace("Object contains unknown field", "unknown key").replace("`", "'")
    return f"{field}: {problem}" if field else problem


def require_text(row: Row, field: str, location: str) -> str:
    value = row.get(field)
    if isinstance(value, str):
        return value
    remedy = f" {suggest_field_option(field)}" if field in ("question", "answer") else ""
    if field in row:
        raise UserError(f"{location}: {field!r} must be text, not {encode_json(value).decode()[:40]}.{remedy}")
    raise UserError(f"{location}: {_describe_missing_field(row, field)}.{remedy}")


def suggest_field_option(name: str) -> str:
    """Return a sentence for an error message that tells the user how to supply the missing field or score `name`."""
    if name in ROW_FIELD_NAMES or (is_score_name(name) and not name.startswith(("params.", "run."))):
        return f"If a column of another name holds it, pass --field {name}=COLUMN."
    return "Use its name in the file, with dots for a nested field as in params.k, or the NAME of a --field option."


class MissingFieldError(UserError):
    """An error for input that lacks `field`. The message is `problem` followed by advice to pass --field."""

    def __init__(self, problem: str, field: str) -> None:
        super().__init__(f"{problem} {suggest_field_option(field)}")
        self.problem, self.field = problem, field


def make_missing_question_error(location: str) -> UserError:
    remedy = "Remove rows of totals, units or notes, or pass --field question=COLUMN."
    return UserError(f"{location}: a row without its question. {remedy}")


def _describe_missing_field(row: Row, field: str) -> str:
    return f"no {field!r} field (found: {format_field_names(row)})"


class _ExtendedRow(dict[str, Any]):
    """A row with added fields. `original` is the row as read, so that errors can list only the user's own fields."""

    __slots__ = ("original",)
    original: Row


def with_fields(row: Row, added: Row) -> Row:
    """Return a new row with the fields of `row` and `added`. `get_original_fields` recovers the row as it was read."""
    if not added:
        return row
    extended = _ExtendedRow(row)
    extended.update(added)
    extended.original = get_original_fields(row)
    return extended


def get_original_fields(row: Row) -> Row:
    """Return `row` as it was in the input, before any call of `with_fields`."""
    return row.original if isinstance(row, _ExtendedRow) else row


def format_field_names(row: Row) -> str:
    return ", ".join(map(str, list(get_original_fields(row))[:12])) or "none"
