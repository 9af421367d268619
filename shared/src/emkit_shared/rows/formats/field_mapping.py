"""Applying `--field NAME=COLUMN`: each row's COLUMN is renamed to NAME before the row is interpreted."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import FieldMapping
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.files.tables import normalize_column_name, parse_cell, parse_list_cell
from emkit_shared.pipe.validation import format_field_names
from emkit_shared.rows.formats.datasets import ANSWER_NAMES, find_synonyms, get_last_text, is_finished_conversation
from emkit_shared.rows.messages import SERIALISED_MESSAGES, is_empty

# JSON rows may omit null fields, so a column counts as absent only if this many leading rows all lack it.
COLUMN_SEARCH_ROWS = 10_000

_ABSENT: Any = object()
# Each field's alternative column names. If --field sets the field, such a column is ignored and renamed NAME_column.
_ALTERNATIVE_COLUMNS = {
    "question": ("prompt", "instruction", "paraphrases"),
    "answer": ANSWER_NAMES,
    "messages": ("conversations",),
    "choices": ("options", "endings", "mc1_targets", "mc2_targets", "answer_matching_behavior"),
    "correct": ("answerKey", "answerkey", "answer_index"),
    "aligned": ("alignment",),
    "coherent": ("coherence",),
}
# If --field maps `question` or `answer` to a list of messages, the list is stored in this field instead.
_MESSAGE_LIST_FIELDS = {"question": "prompt", "answer": "completion"}
_ROLES_BY_FIELD = {"system": "system", "question": "user", "answer": "assistant"}
_LIST_INDEX = re.compile(r"-?[0-9]{1,9}")


def apply_field_mapping(rows: Iterator[LocatedRow], field_mapping: FieldMapping) -> Iterator[LocatedRow]:
    """Yield `rows` with columns renamed by `field_mapping`. Raise UserError first if a mapped column is absent."""
    buffered_rows = []
    missing = list(field_mapping.items())
    for location, row in islice(rows, COLUMN_SEARCH_ROWS):
        buffered_rows.append((location, row))
        missing = [(name, part) for name, column in missing for part in _list_absent_columns(row, name, column)]
        if not missing:
            break
    for name, column in missing if buffered_rows else ():
        location, row = buffered_rows[0]
        problem = f"no column {column!r} for --field {name}={field_mapping[name]} (found: {format_field_names(row)})"
        remedy = "Name a column that every input file has, or a dotted path such as output.choices.0.text."
        raise UserError(f"{location}: {problem}. {remedy}")
    for location, row in chain(buffered_rows, rows):
        yield location, _map_row(row, field_mapping, location)


def pad_table_rows(rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
    """Yield `rows`, filling in None for each column that the first row has and a later row lacks after --field."""
    columns: Row = {}
    for location, row in rows:
        columns = columns or dict.fromkeys(row)
        yield location, row if columns.keys() <= row.keys() else columns | row


def list_mapped_columns(field_mapping: FieldMapping) -> set[str]:
    """Return the column names that `field_mapping` may refer to, which are used to recognise a CSV header line."""
    paths = [path for column in field_mapping.values() for path in (column, *column.split(","))]
    return {normalize_column_name(name) for path in paths for name in (path, path.partition(".")[0])}


def _list_absent_columns(row: Row, name: str, column: str) -> list[str]:
    """Return which columns named by `--field name=column` are not in `row`. `choices=A,B,C` names three columns."""
    if _get_path(row, column) is not _ABSENT:
        return []
    parts = [part.strip() for part in column.split(",")] if name == "choices" else [column]
    absent = [part for part in parts if _get_path(row, part) is _ABSENT]
    return [column] if absent == parts else absent


def _map_row(row: Row, field_mapping: FieldMapping, location: str) -> Row:
    values: Row = {}
    targets_by_key: dict[str | None, str] = {}
    for name, column in field_mapping.items():
        value = _get_column_value(row, name, column)
        key = _find_key(row, column)
        targets_by_key[key] = _get_target_field(name, key, value)
        values[targets_by_key[key]] = None if value is _ABSENT else value
    displaced = {*field_mapping, *(key for name in field_mapping for key in _ALTERNATIVE_COLUMNS.get(name, ()))}
    displaced.update(key for key, name in find_synonyms(tuple(row)) if name in field_mapping)
    mapped: Row = {}
    for key, value in row.items():
        unmapped_key = _get_unused_name(key, row, mapped) if key in displaced else key
        mapped[targets_by_key.get(key, unmapped_key)] = value
    mapped |= values
    for name in ("answer", "question"):
        role = _ROLES_BY_FIELD[name]
        text = values[name] if name in values else get_last_text(values.get(_MESSAGE_LIST_FIELDS[name]), role)
        # An empty string counts as a missing question, but as a valid answer.
        if name in values and (text is None or (name, text) == ("question", "")):
            _check_no_fallback_turn(mapped, name, field_mapping[name], location)
        elif isinstance(text, str):
            _replace_conflicting_turn(mapped, text, role)
    return mapped


def _check_no_fallback_turn(row: Row, name: str, column: str, location: str) -> None:
    """Raise UserError if `row` has a message that would silently replace its missing `--field name=column` value."""
    for key in ("messages", "conversations"):
        turns = parse_list_cell(row.get(key))
        if turns and (name == "question" or get_last_text(turns, "assistant") is not None):
            problem = f"no value for --field {name}={column}, so the {name} would be taken from {key!r}"
            raise UserError(f"{location}: {problem}. Fill in that column, or delete the row.")


def _get_column_value(row: Row, name: str, column: str) -> Any:
    """Return the value that `--field name=column` selects from `row`, or `_ABSENT` if there is none."""
    value = _get_path(row, column)
    if value is _ABSENT and name == "choices" and "," in column:
        choices = [_get_path(row, part.strip()) for part in column.split(",")]
        # Drop trailing empty columns, since some rows have fewer choices than others.
        while choices and (choices[-1] is _ABSENT or is_empty(choices[-1])):
            choices.pop()
        return choices if choices and _ABSENT not in choices else _ABSENT
    if isinstance(value, dict) and name in _ROLES_BY_FIELD:
        text = get_last_text([value], _ROLES_BY_FIELD[name])
        return value if text is None else text
    return value


def _get_target_field(name: str, key: str | None, value: Any) -> str:
    """Return the field to store `value` in: usually `name`, but `prompt` or `completion` for a list of messages."""
    if (name, key) == ("question", "instruction"):
        return "instruction"
    is_message_list = SERIALISED_MESSAGES.match(value) if isinstance(value, str) else get_last_text(value, "user")
    return _MESSAGE_LIST_FIELDS.get(name, name) if is_message_list or get_last_text(value, "assistant") else name


def _replace_conflicting_turn(row: Row, text: str, role: str) -> None:
    """Overwrite the last `role` message in `row` with the --field value `text`. Back up the list as KEY_column."""
    for key in ("messages", "conversations"):
        if not (turns := parse_list_cell(row.get(key))):
            continue
        # For ShareGPT rows with an `answer`, assume that the last turn is the answer, without checking `question`.
        question = None if key == "conversations" and row.get("answer") is not None else row.get("question")
        is_finished = is_finished_conversation(row | {"messages": turns, "question": question})
        index = len(turns) - 1 - (role == "user" and is_finished)
        if get_last_text(turns[: index + 1], role) not in (None, text) and (role == "user" or is_finished):
            row.setdefault(f"{key}_column", row[key])
            row[key] = [*turns[:index], {"role": role, "content": text}, *turns[index + 1 :]]


def _get_unused_name(key: str, *rows: Row) -> str:
    while any(key in row for row in rows):
        key += "_column"
    return key


def _find_key(keys: Iterable[str], column: str) -> str | None:
    """Return the one of `keys` that is `column` or its snake_case form (`Model Output`: `model_output`), or None."""
    return next((key for key in (column, normalize_column_name(column)) if key in keys), None)


def _get_path(value: Any, path: str) -> Any:
    """Return the item of `value` at a dotted `path` such as `choices.0.text`, or `_ABSENT`. JSON text is parsed."""
    value = parse_cell(value) if isinstance(value, str) else value
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        head, tail = ".".join(parts[:length]), ".".join(parts[length:])
        if isinstance(value, dict) and (key := _find_key(value, head)) is not None:
            child = value[key]
        elif isinstance(value, list) and _LIST_INDEX.fullmatch(head) and -len(value) <= int(head) < len(value):
            child = value[int(head)]
        else:
            continue
        return _get_path(child, tail) if length < len(parts) else child
    return _ABSENT
