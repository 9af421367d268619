"""Collecting the categorical text columns of non-emkit files, to detect a column that distinguishes conditions."""

from array import array
from itertools import repeat
from typing import Any

import msgspec

from emkit_shared.pipe.numbers import parse_boolean, parse_number
from emkit_shared.rows.formats.score_columns import is_label, is_standard_score_column
from emkit_stats.table.store import Column, downcast_codes

# A column is not categorical if it has over MAX_VALUES distinct values, or a value longer than MAX_BYTES.
MAX_VALUES, MAX_BYTES = 1000, 200
MAX_COLUMNS = 1000
NULL = b"null"


class LabelColumns:
    def __init__(self) -> None:
        # Maps a column name to ({JSON value: code}, each row's code), or to None if the column is not categorical.
        self._columns: dict[str, tuple[dict[bytes, int], array[int]] | None] = {}

    def add(self, rows: list[dict[str, msgspec.Raw]], names: set[str], first_row: int) -> None:
        for name in sorted(names):
            if name not in self._columns and len(self._columns) < MAX_COLUMNS:
                # Skip columns that emkit already interprets. Keep `run.*` columns, which may distinguish conditions.
                is_reserved = (is_label(name) and not name.startswith("run.")) or is_standard_score_column(name)
                self._columns[name] = None if is_reserved else ({NULL: 0}, array("H"))
            if column := self._columns.get(name):
                value_codes, codes = column
                cells = list(map(bytes, map(dict.get, rows, repeat(name), repeat(NULL))))
                new_cells = [cell for cell in dict.fromkeys(cells) if cell not in value_codes]
                if len(value_codes) + len(new_cells) > MAX_VALUES or not all(map(_is_text, new_cells)):
                    self._columns[name] = None
                    continue
                value_codes.update((cell, code) for code, cell in enumerate(new_cells, len(value_codes)))
                codes.extend(repeat(0, first_row - len(codes)))
                codes.extend(map(value_codes.__getitem__, cells))

    def to_columns(self, row_count: int) -> dict[str, Column]:
        columns = {}
        for name, column in self._columns.items():
            if column:
                value_codes, codes = column
                codes.extend(repeat(0, row_count - len(codes)))
                columns[name] = Column(downcast_codes(codes), list(value_codes)).map(_decode_label)
        return columns


def _decode_label(cell: bytes) -> Any:
    return msgspec.json.decode(cell) or None


def _is_text(cell: bytes) -> bool:
    if not cell.startswith(b'"') or len(cell) > MAX_BYTES:
        return False
    text = _decode_label(cell)
    return parse_number(text, allow_ambiguous_comma=True) is None and parse_boolean(text) is None
