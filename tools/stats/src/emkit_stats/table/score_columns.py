"""Reading scores from fields other than `scores`. Types are inferred per column, so row order does not matter."""

import math
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.tables import normalize_column_name
from emkit_shared.pipe.numbers import MAX_NUMBER_LENGTH
from emkit_shared.rows.formats.score_columns import (
    INVALID,
    describe_invalid_score,
    is_label,
    is_row_index,
    is_score_column,
    is_standard_score_column,
    normalize_metric_name,
    parse_score,
)
from emkit_stats.inference.types import RATE, Floats, Integers
from emkit_stats.table.batches import OPENING_BRACE
from emkit_stats.table.store import ABSENT, MISSING, OK, OTHER, STATUSES, Table, get_nested, split_rows

MAX_METRICS = 1000
# The placeholder for a row that lacks the column. It is not valid JSON, so no real value equals it.
_ABSENT_CELL = b"?"
# Matches a number with thousands separators or a percent sign, which `parse_score` rejects.
_FORMATTED_NUMBER = re.compile(r"""\s*[-+]?(\d{1,3}([,.'\s]\d{3})+([.,]\d+)?|\d+([.,]\d+)?\s?%)\s*""")
_decode_floats = msgspec.json.Decoder(list[float | None], strict=False).decode
RawRow = dict[str, msgspec.Raw]


@dataclass
class _ScoreColumn:
    name: str
    statuses: bytearray = field(default_factory=bytearray)  # each row's status code; OTHER marks an invalid value
    numbers: "array[float]" = field(default_factory=lambda: array("d"))  # the scores of the rows with status OK
    boolean_count: int = 0
    first_invalid: tuple[int, bytes] | None = None  # the row index and the JSON of the first invalid value

    def extend(self, cells: Sequence[Any], first_row: int) -> None:
        self.statuses += bytes([ABSENT]) * (first_row - len(self.statuses))
        if not self._extend_with_floats(cells):
            self._extend_with_any(list(map(bytes, cells)), first_row)

    def _extend_with_floats(self, cells: Sequence[Any]) -> bool:
        """Append the JSON values `cells` and return True if all are null or numeric; else return False."""
        with suppress(msgspec.DecodeError):
            values = np.array(_decode_floats(b"[%b]" % b",".join(cells)), float)
            if not np.isinf(values).any():
                self.statuses += np.where(np.isnan(values), MISSING, OK).astype(np.uint8).tobytes()
                self.numbers.frombytes(values[~np.isnan(values)].tobytes())
                return True
        return False

    def _extend_with_any(self, cells: list[bytes], first_row: int) -> None:
        parsed = {cell: self._parse_cell(cell) for cell in set(cells)}
        results = list(map(parsed.__getitem__, cells))
        statuses = bytes([status for status, _ in results])
        numbers = [number for status, number in results if status == OK]
        self.statuses += statuses
        self.numbers.extend(numbers)
        self.boolean_count += list(map(type, numbers)).count(bool)
        if self.first_invalid is None and (index := statuses.find(OTHER)) >= 0:
            self.first_invalid = first_row + index, cells[index]

    def _parse_cell(self, cell: bytes) -> tuple[int, float]:
        if cell == _ABSENT_CELL:
            return ABSENT, math.nan
        score = INVALID if len(cell) > MAX_NUMBER_LENGTH else parse_score(_decode_cell(cell), self.name)
        if isinstance(score, str):
            return OTHER if score is INVALID else STATUSES.index(score), math.nan
        return (MISSING, math.nan) if score is None else (OK, score)

    def has_scores(self) -> bool:
        """Return whether the column appears to hold scores, even if some of its values are invalid."""
        if self.first_invalid and _FORMATTED_NUMBER.fullmatch(str(_decode_cell(self.first_invalid[1]))):
            return True
        return is_score_column(self.name, len(self.numbers), self.statuses.count(OTHER))

    def build_arrays(self, row_count: int) -> tuple[Floats, Integers]:
        """Return (scores, status codes) as arrays of length `row_count`. A score is NaN unless its status is OK."""
        statuses = np.frombuffer(self.statuses + bytes([ABSENT]) * (row_count - len(self.statuses)), np.uint8)
        values = np.full(row_count, np.nan)
        values[statuses == OK] = restore_decimals(np.frombuffer(self.numbers))
        return values, statuses


class ScoreColumns:
    """Collects the fields that may be scores: those in `metric_names`, and any field of a row not sampled by emkit."""

    def __init__(self, metric_names: Collection[str], label_names: Collection[str]) -> None:
        # CSV headers are converted to snake_case on reading, so accept both that and the file's own spelling.
        self.metric_names = {spelling for name in metric_names for spelling in (name, normalize_column_name(name))}
        self._label_names = label_names
        self._columns: dict[str, _ScoreColumn] = {}

    def add_rows(self, rows: list[RawRow], names: set[str], first_row: int, stored_metrics: Collection[str]) -> None:
        """Collect possible scores from the fields `names` of `rows`, except the already read `stored_metrics`."""
        for name, cells in self._list_cells(rows, names, stored_metrics):
            if name not in self._columns:
                if len(self._columns) == MAX_METRICS:
                    raise UserError(f"The input has over {MAX_METRICS:,} different columns. Keep those you need.")
                self._columns[name] = _ScoreColumn(name)
            self._columns[name].extend(cells, first_row)

    def _list_cells(
        self, rows: list[RawRow], names: set[str], stored_metrics: Collection[str]
    ) -> Iterator[tuple[str, list[Any]]]:
        unsampled_rows = [{} if _is_sampled(row) else row for row in rows] if "run" in names else rows
        unsampled_names = names if unsampled_rows is rows else set().union(*unsampled_rows)
        for name in (*rows[0], *sorted(names.difference(rows[0]))):
            if name in stored_metrics:
                continue
            if name in self.metric_names or name.startswith("scores."):
                yield name, list(map(dict.get, rows, repeat(name), repeat(_ABSENT_CELL)))
            elif name in unsampled_names and not is_label(name) and name not in self._label_names:
                yield name, list(map(dict.get, unsampled_rows, repeat(name), repeat(_ABSENT_CELL)))
        for path in sorted(self.metric_names.difference(names, stored_metrics)):
            key, *nested_keys = path.split(".")
            if key in names and key != "scores":
                values = [get_nested(_decode_cell(row.get(key, b"null")), nested_keys) for row in rows]
                if values.count(None) < len(values):
                    yield path, [_ABSENT_CELL if value is None else msgspec.json.encode(value) for value in values]

    def add_to_table(self, table: Table) -> None:
        """Add the collected score columns to `table`, without overwriting values from a row's `scores` field."""
        named_metrics = self.metric_names.union(map(normalize_metric_name, self.metric_names))
        for column in self._columns.values():
            metric = self._get_metric_name(column, len(table.lines))
            is_explicit = metric in named_metrics or metric in table.scores
            if is_explicit or column.has_scores():
                values, statuses = column.build_arrays(len(table.lines))
                if is_explicit or is_standard_score_column(column.name) or not _is_index_of_every_file(table, values):
                    _merge_column(table, metric, column, values, statuses)
        # Drop a column with an invalid value. Keep its error if the user requested it or it is `aligned` or `coherent`.
        for metric in list(table.score_errors):
            if metric not in named_metrics and not is_standard_score_column(metric):
                del table.scores[metric], table.statuses[metric]
                table.skipped_scores[metric] = table.score_errors.pop(metric)

    def _get_metric_name(self, column: _ScoreColumn, row_count: int) -> str:
        """Return `column`'s standard name (`coherence` -> `coherent`), or its own name if a row has both columns."""
        metric = normalize_metric_name(column.name)
        if metric != column.name and metric in self._columns:
            statuses = (candidate.build_arrays(row_count)[1] for candidate in (column, self._columns[metric]))
            if np.logical_and(*(status != ABSENT for status in statuses)).any():
                return column.name
        return metric


def _merge_column(table: Table, metric: str, column: _ScoreColumn, values: Floats, statuses: Integers) -> None:
    """Copy `values` and `statuses` into the table's `metric`, only for rows that do not have that metric yet."""
    if column.name == "answer":
        # If `answer` is used as a metric, treat a non-numeric answer as a missing score, not as an error.
        statuses[statuses != OK] = MISSING
    is_used = table.statuses.get(metric, np.full_like(statuses, ABSENT)) == ABSENT
    table.scores[metric] = np.where(is_used, values, table.scores.get(metric, values))
    table.statuses[metric] = np.where(is_used, statuses, table.statuses.get(metric, statuses))
    if column.first_invalid and (is_used & (statuses == OTHER)).any():
        row, cell = column.first_invalid
        problem = describe_invalid_score(_decode_cell(cell), column.name)
        table.score_errors[metric] = f"{table.get_location(row)}: {problem}"
    elif is_standard_score_column(column.name) and column.boolean_count and (is_used & (statuses == OK)).any():
        table.scales[metric] = RATE
        for row in np.flatnonzero((values > 0) & (values != 1))[:1].tolist():
            table.score_errors[metric] = (
                f"{table.get_location(row)}: {metric} has different scales: {values[row]:g} here, and true or false in "
                "other rows. Give the columns different names."
            )


def restore_decimals(values: Floats) -> Floats:
    """Undo float32 rounding in `values`: 0.699999988 becomes 0.7. Only decimals of up to six digits are restored."""
    with np.errstate(all="ignore"):
        indices = np.flatnonzero((values.astype(np.float32) == values) & (values != np.round(values)))
        candidates, restored = values[indices], values.copy()
        scales = 10 ** (5 - np.floor(np.log10(np.abs(candidates))))
        decimals = np.round(candidates * scales) / scales
        restored[indices] = np.where(decimals.astype(np.float32) == candidates, decimals, candidates)
    return restored


def _is_index_of_every_file(table: Table, values: Floats) -> bool:
    rows = np.flatnonzero(~np.isnan(values))
    if not len(rows) or (values[rows] % 1).any():
        return False
    return all(is_row_index(values[file_rows].tolist()) for file_rows in split_rows(rows, table.files))


def _is_sampled(row: RawRow) -> bool:
    return memoryview(row.get("run", _ABSENT_CELL))[0] == OPENING_BRACE


def _decode_cell(cell: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(cell)
    except msgspec.DecodeError:
        # Decoding fails only for a number too large for a float. Return that number as text.
        return bytes(cell).decode()
