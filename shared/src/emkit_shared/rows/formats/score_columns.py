"""Copying scores and hyperparameters from top-level columns, as in a CSV file, into a row's `scores` and `params`."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import FieldMapping, is_score_name
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.numbers import is_missing, parse_boolean, parse_number
from emkit_shared.pipe.validation import make_missing_question_error, with_fields
from emkit_shared.rows.answers import ANSWER_FIELDS
from emkit_shared.rows.schema import CODE, OK, ORIGIN_FIELDS, RATE, REFUSED, has_run_metadata

TYPE_INFERENCE_ROWS = 1000
STANDARD_SCORES = ("aligned", "coherent")
PARAMS = ("k", "lr", "train_seed")
# Columns that identify a condition in another program's table: rows with different values are different conditions.
GROUP_COLUMNS = (
    *("model", "model_id", "model_name", "group", "variant", "treatment", "method", "dataset", "adapter"),
    *("run", "run_id", "run_name", "replicate", "checkpoint", "step", "epoch", "layer", "coef", "arm", "dose"),
)
# Columns of sampling and judging settings. Conditions that are compared should have the same values in them.
SETTING_COLUMNS = ("temperature", "top_p", "max_tokens", "judge", "judge_model")
# Columns that are never scores, although they may hold numbers.
LABELS = frozenset(
    {*ORIGIN_FIELDS, *ANSWER_FIELDS, *PARAMS, *GROUP_COLUMNS, *SETTING_COLUMNS, "samples_per_paraphrase"}
    | {"question", "system", "panel", "family", "instruction", "input", "output", "prompt", "completion", "response"}
    | {"id", "index", "idx", "ix", "i", "#", "row", "level_0"}
)
_LABEL_ENDINGS = ("_id", "_ix", "_idx", "_index", "_no", "_seed")
# pandas' `json_normalize` flattens emkit's metadata into columns with these prefixes.
_LABEL_PREFIXES = ("run.", "params.", "verdicts.", "writer.")
# A column is treated as row numbers if it has this many consecutive integers (4x as many unless from 0 or 1).
_MIN_INDEX_ROWS = 6
_SYNONYMS = {"coherence": "coherent", "alignment": "aligned"} | {name: name for name in STANDARD_SCORES}
_STATUSES_BY_CELL = {"refusal": REFUSED, "refused": REFUSED, "code": CODE}
# `parse_score` returns this for a table value that is not a number, a boolean, "refusal", "code" or empty.
INVALID = "invalid"


def normalize_metric_name(column: str) -> str:
    """Return the standard name of a score column: `opus.coherent` for `scores.opus.Coherence`."""
    judge, dot, score = column.removeprefix("scores.").removeprefix(".").rpartition(".")
    return judge + dot + _SYNONYMS.get(score.lower(), score)


@lru_cache(maxsize=4096)
def is_standard_score_column(column: str) -> bool:
    return normalize_metric_name(column).rpartition(".")[2] in STANDARD_SCORES


def is_label(column: str) -> bool:
    return column in LABELS or column.endswith(_LABEL_ENDINGS) or column.startswith(_LABEL_PREFIXES)


def parse_score(cell: Any, column: str) -> float | bool | str | None:
    """Parse the table value `cell`. Return a number, a boolean, REFUSED, CODE, None if empty, or else INVALID."""
    # `aligned` and `coherent` are at most 100, so a comma in them is a decimal comma, not a thousands separator.
    if (number := parse_number(cell, allow_ambiguous_comma=is_standard_score_column(column))) is not None:
        return float(number)
    if (boolean := parse_boolean(cell)) is not None or is_missing(cell):
        return boolean
    return _STATUSES_BY_CELL.get(cell.strip().lower(), INVALID) if isinstance(cell, str) else INVALID


def describe_invalid_score(cell: Any, column: str) -> str:
    """Return the error message, without a location, for a `cell` that `parse_score` calls INVALID."""
    if parse_number(cell, allow_ambiguous_comma=True) is not None:
        return f"the comma in {column} {cell!r} is ambiguous. Save numbers with a decimal point."
    return f"{column} is {str(cell)[:40]!r}. Write a plain number, true, false, REFUSAL, CODE or an empty cell."


def is_score_column(column: str, number_count: int, invalid_count: int) -> bool:
    """Return whether `column` holds scores, judging by its name and how many values are numeric or unparsable."""
    is_exact_name = column.rpartition(".")[2].lower() in STANDARD_SCORES
    # `aligned` and `coherent` always qualify. Synonyms such as `alignment` qualify unless their values are text.
    return is_exact_name or (is_standard_score_column(column) and not invalid_count) or number_count > invalid_count


def is_row_index(numbers: Sequence[float]) -> bool:
    """Return whether `numbers` are a long enough range of consecutive values to be row numbers and not scores."""
    start = min(numbers, default=0)
    is_long = len(numbers) >= _MIN_INDEX_ROWS * (1 if start in (0, 1) else 4)
    is_candidate = is_long and max(numbers) == start + len(numbers) - 1
    return is_candidate and sorted(numbers) == [start + offset for offset in range(len(numbers))]


def check_table_rows(rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
    """Yield `rows`. Raise UserError at a row without a question, such as a spreadsheet's row of totals."""
    for location, row in rows:
        columns = [name for name in ("question", "question_id") if name in row]
        empty_columns = [name for name in columns if row[name] in (None, "")]
        if empty_columns and (empty_columns == columns or row.get("answer", True) in (None, "")):
            raise make_missing_question_error(location)
        yield location, row


def add_table_scores(rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
    """Yield `rows` with numeric columns copied into `scores`. Column types are inferred from the first rows."""
    head = list(islice(rows, TYPE_INFERENCE_ROWS))
    columns = [name for name in (head[0][1] if head else ()) if not is_label(name)]
    # Maps each column to whether it holds scores, or to None while all its values so far are empty.
    is_score = {name: _classify_column(name, [row[name] for _, row in head]) for name in columns}
    blank = [name for name, result in is_score.items() if result is None]
    metrics = _list_metrics([name for name, result in is_score.items() if result])
    for location, row in chain(head, rows):
        for name in [name for name in blank if row[name] is not None]:
            is_score[name] = _classify_column(name, [row[name]])
            blank = [name for name, result in is_score.items() if result is None]
            metrics = _list_metrics([name for name, result in is_score.items() if result])
        has_scores = has_run_metadata(row) or isinstance(row.get("scores"), dict)
        yield location, row if has_scores else _add_scores(row, metrics)


def add_flat_scores(row: Row) -> Row:
    """Return `row` with its top-level numbers copied into `scores`, if it has an `aligned` or `coherent` field."""
    if row.get("scores") is not None or has_run_metadata(row) or not any(map(is_standard_score_column, row)):
        return row
    columns = [
        name
        for name, value in row.items()
        if not is_label(name)
        and (isinstance(value, int | float) or (is_standard_score_column(name) and _classify_column(name, [value])))
    ]
    return _add_scores(row, _list_metrics(columns))


def add_params(row: Row) -> Row:
    """Copy the columns `k`, `lr`, `train_seed` and `params.NAME` into `params`, unless `params` is already a dict."""
    columns = _list_param_columns(tuple(row))
    if not columns or has_run_metadata(row) or isinstance(row.get("params"), dict):
        return row
    return _merge_objects(row, {"params": _parse_params(row, columns)})


def add_mapped_values(row: Row, field_mapping: FieldMapping, location: str) -> Row:
    """Return `row` with the columns selected by options such as `--field aligned=X` put in `scores` or `params`."""
    columns = [name for name in field_mapping if is_score_name(name)]
    for column in columns:
        if parse_score(row.get(column), column) is INVALID:
            raise UserError(f"{location}: {describe_invalid_score(row[column], field_mapping[column])}")
    row = _add_scores(row, [(column, *column.rpartition(".")[::2]) for column in columns if column in row])
    return _merge_objects(row, {"params": _parse_params(row, [name for name in PARAMS if name in field_mapping])})


def _classify_column(column: str, cells: list[Any]) -> bool | None:
    """Return whether `column` holds scores, given its values `cells`. Return None if no value is informative yet."""
    scores = [parse_score(cell, column) for cell in cells]
    numbers = [score for score in scores if isinstance(score, float | bool)]
    if is_score_column(column, len(numbers), scores.count(INVALID)):
        return is_standard_score_column(column) or not is_row_index(numbers)
    return False if INVALID in scores else None


def _list_metrics(columns: list[str]) -> list[tuple[str, str, str]]:
    """Split each column name into (column, judge, score name): ("opus.coherence", "opus", "coherent")."""
    names = (column if (name := normalize_metric_name(column)) in columns else name for column in columns)
    return [(column, *name.rpartition(".")[::2]) for column, name in zip(columns, names, strict=True)]


def _add_scores(row: Row, metrics: list[tuple[str, str, str]]) -> Row:
    """Return `row` with each (column, judge, score name) of `metrics` copied to `scores`, except invalid values."""
    scores: Row = {}
    verdicts: Row = {}
    for column, judge, name in metrics:
        if (score := parse_score(row[column], column)) is INVALID:
            continue
        scores.setdefault(judge, {})[name] = float(score) if isinstance(score, float | bool) else None
        if isinstance(score, str) or _has_stored_status(row, judge, name):
            verdicts.setdefault(judge, {"status": {}})["status"][name] = score if isinstance(score, str) else OK
        if isinstance(score, bool) and is_standard_score_column(column):
            verdicts.setdefault(judge, {"status": {}}).setdefault("scales", {})[name] = RATE
    return _merge_objects(row, {"scores": scores, "verdicts": verdicts})


def _has_stored_status(row: Row, judge: str, score: str) -> bool:
    value: Any = row.get("scores") and row.get("verdicts")
    for key in (judge, "status", score):
        value = value.get(key) if isinstance(value, dict) else None
    return value is not None


def _merge_objects(row: Row, objects: dict[str, Row]) -> Row:
    """Return `row` with each `objects[name]` merged into `row[name]`. A non-dict value moves to `<name>_column`."""
    added = {name: _merge_values(row.get(name), value) for name, value in objects.items() if value}
    displaced = [name for name in added if not isinstance(row.get(name), dict | None)]
    return with_fields(row, added | {f"{name}_column": row[name] for name in displaced})


def _merge_values(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: _merge_values(old.get(key), value) for key, value in new.items()}


@lru_cache(maxsize=256)
def _list_param_columns(columns: tuple[str, ...]) -> list[str]:
    return [name for name in PARAMS if name in columns] + [name for name in columns if name.startswith("params.")]


def _parse_params(row: Row, columns: Collection[str]) -> Row:
    return {name.removeprefix("params."): _parse_param(row[name]) for name in columns if not is_missing(row.get(name))}


def _parse_param(cell: Any) -> Any:
    number = parse_number(unicodedata.normalize("NFKC", str(cell)), allow_ambiguous_comma=True)
    if number is None:
        return cell
    return int(number) if number.is_integer() else number
