"""The column store for scored rows. It uses about 100 bytes per row, regardless of the length of the answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.validation import MissingFieldError
from emkit_shared.rows import schema
from emkit_stats.inference.types import Floats, Integers, Mask, Scale
from emkit_stats.table.selection import Selection

_JUDGE_FAILURES = (schema.UNANSWERED, schema.DECLINED, schema.UNPARSABLE, schema.ERROR)
# A score's possible statuses, indexed by status code. "missing" is an unexplained null; "absent" is an omitted field.
STATUSES = (schema.OK, schema.REFUSED, schema.CODE, *_JUDGE_FAILURES, "other", "missing", "absent")
OK, REFUSED, CODE, *_, OTHER, MISSING, ABSENT = range(len(STATUSES))


@dataclass
class Column:
    """A dictionary-encoded column: the value of row `i` is `values[codes[i]]`."""

    codes: Integers
    values: list[Any]

    @staticmethod
    def map_columns(function: Callable[..., Any], *columns: "Column") -> "Column":
        """Return a column of `function(*row_values)`, calling `function` once per distinct combination of values."""
        combined = combine_codes(*(column.codes for column in columns))
        _, rows, codes = np.unique(combined, return_index=True, return_inverse=True)
        return Column(codes, rows.tolist()).map(lambda row: function(*(column.get(row) for column in columns)))

    def map(self, function: Callable[[Any], Any]) -> "Column":
        """Return a new column with `function` applied to each value. Equal results share a code."""
        entries: dict[bytes, tuple[int, Any]] = {}
        new_codes = [
            entries.setdefault(msgspec.json.encode(result, order="sorted"), (len(entries), result))[0]
            for result in map(function, self.values)
        ]
        return Column(downcast_codes(new_codes)[self.codes], [result for _, result in entries.values()])

    def list_distinct(self, rows: Integers) -> list[Any]:
        return [self.values[code] for code in np.unique(self.codes[rows])]

    def get(self, row: int | np.integer) -> Any:
        return self.values[self.codes[row]]


@dataclass
class Table:
    struct_columns: dict[str, Column]  # dicts of related fields, by kind: "origin" (settings), "prompt" and "extra"
    samples: Column
    truncated: Column  # whether the answer reached the token limit; None if the row has no `finish_reason`
    verdicts: dict[str, Column]  # per judge, each row's judge settings (model, rubric, ...) or None
    scores: dict[str, Floats]  # maps a metric to each row's score, which is NaN unless its status is OK
    statuses: dict[str, Integers]
    files: Column
    lines: Integers
    selected_rows: Integers  # the indices of the rows that pass --where and are not duplicates
    labels: dict[str, Column] = field(default_factory=dict)  # categorical text columns that emkit does not interpret
    scales: dict[str, Scale] = field(default_factory=dict)
    # Maps a metric to its validation error. `get_scores` raises the error, so only commands that use the metric fail.
    score_errors: dict[str, str] = field(default_factory=dict)
    skipped_scores: dict[str, str] = field(default_factory=dict)  # maps a rejected score column to the reason
    incomplete_reasons: dict[str, str] = field(default_factory=dict)  # maps a condition to a note on its missing rows
    partial_conditions: set[str] = field(default_factory=set)  # conditions with some of their rows missing
    # If --split divided the input's only condition, the --split fields. They are not reported as confounds.
    treatments: tuple[str, ...] = ()
    selection: Selection = field(default_factory=Selection)
    notes: list[str] = field(default_factory=list)  # messages for the user about how rows were read and filtered
    # `selected_rows` before --where was applied. None without --where.
    unfiltered: Integers | None = None
    # The rows that pass --where, or that fail it only because of their answer or scores. None without --where.
    eligible: Integers | None = None
    filtered_scores: set[str] = field(default_factory=set)  # the scores, such as `aligned`, that --where compares
    originals: Integers | None = None  # for each row, the index of its first occurrence; None if no duplicates
    texts: dict[str, Column] = field(default_factory=dict)  # long texts for --where and scores for --by, by path
    _fields: dict[str, Column] = field(default_factory=dict)

    @property
    def origins(self) -> Column:
        return self.struct_columns["origin"]

    @property
    def prompts(self) -> Column:
        return self.struct_columns["prompt"]

    @property
    def unfiltered_rows(self) -> Integers:
        return self.selected_rows if self.unfiltered is None else self.unfiltered

    def build_mask(self, rows: Integers) -> Mask:
        mask = np.zeros(len(self.lines), bool)
        mask[rows] = True
        return mask

    def get_location(self, row: int | np.integer) -> str:
        return f"{self.files.get(row)}:{self.lines[row]}"

    def get_column(self, path: str) -> Column:
        """Return the field at the dotted `path`, such as `panel` or `params.k`, with None in rows that lack it.

        A name without dots, such as `k` or `layer`, is also looked up in `params` and in `run.steer`.
        """
        if path not in self._fields:
            column = self.texts.get(path) or self._lookup_column(*path.split("."))
            if path == "truncated" and column.values == [None]:
                column = self.truncated
            if "extra" in self.struct_columns and path in self.struct_columns["extra"].values[0]:
                labels = self.origins.map(
                    lambda origin: origin["params"].get(path, get_nested(origin["run"], ("steer", path)))
                )
                # A CSV column name may itself contain dots.
                if "." in path and column.values == [None]:
                    column = self.struct_columns["extra"].map(lambda record: record[path])
                if labels.values != [None]:
                    column = Column.map_columns(lambda value, label: label if value is None else value, column, labels)
            self._fields[path] = column
        return self._fields[path]

    def set_column(self, path: str, column: Column) -> None:
        self.texts[path] = column
        self._fields.pop(path, None)

    def set_struct_column(self, name: str, column: Column) -> None:
        self.struct_columns[name] = column
        self._fields.clear()

    def require_column(self, path: str) -> Column:
        column = self.get_column(path)
        if any(value is not None for value in column.values):
            return column
        if path in self.scores:
            remedy = "Name it in --metric or --by, or choose rows with --where."
            raise UserError(f"{path} is a score, not a field. {remedy}")
        raise MissingFieldError(f"No row has the field {path!r}.", path)

    def _lookup_column(self, first: str, *rest: str) -> Column:
        if first == "sample":
            return self.samples
        if first == "run" and not rest:
            return self.origins.map(lambda origin: origin["columns"].get("run", origin["run"] or None))
        if first == "verdicts" and len(rest) > 1 and (judge := ".".join(rest[:-1])) in self.verdicts:
            return self.verdicts[judge].map(lambda verdict: get_nested(verdict, rest[-1:]))
        for column in self.struct_columns.values():
            if first in column.values[0]:
                return column.map(lambda record: get_nested(record, (first, *rest)))
        raise UserError(f"Rows cannot be grouped by {'.'.join((first, *rest))!r}. Choose a field that labels them.")


def get_nested(value: Any, keys: Sequence[str]) -> Any:
    """Return `value[keys[0]][keys[1]]...`, or None if a key is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def downcast_codes(codes: Any) -> Integers:
    """Return `codes` as an array of the smallest integer dtype that holds them."""
    codes = np.asarray(codes)
    return codes.astype(np.min_scalar_type(codes.max()))


def combine_codes(first: Integers, *others: Integers) -> Integers:
    """Return one integer per row that identifies its tuple of codes. The integers sort like the tuples, with gaps."""
    combined = first.astype(np.int64)
    for codes in others:
        size = int(codes.max()) + 1
        if int(combined.max()) * size >= 2**62:
            combined = np.unique(combined, return_inverse=True)[1]
        combined *= size
        combined += codes
    return combined


def factorize_codes(codes: Integers) -> tuple[Integers, Integers]:
    """Return the sorted distinct values of `codes`, and each entry's index into those values."""
    if codes.max() > 8 * len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes) > 0
    return np.flatnonzero(present), downcast_codes(np.maximum(np.cumsum(present) - 1, 0))[codes]


def split_rows(rows: Integers, *columns: Column) -> list[Integers]:
    """Partition `rows` by their values in `columns`, and return the parts in ascending order of code."""
    if not columns:
        return [rows]
    keys = [column.codes[rows] for column in columns]
    codes = combine_codes(*keys) if len(keys) > 1 else keys[0]  # a single key keeps its narrow dtype: faster to sort
    order = np.argsort(codes, kind="stable")
    ordered = codes[order]
    return np.split(rows[order], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
