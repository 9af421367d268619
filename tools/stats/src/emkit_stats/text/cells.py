"""Formatting of the values in human-readable table cells."""

import math
from typing import Any

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.table.formatting import format_value

BLANK = "-"


def is_missing(value: Any) -> bool:
    return value is None or not math.isfinite(value)


def format_number(value: float | None, sign: str = "") -> str:
    if value is None or is_missing(value):
        return BLANK
    if abs(value) >= 1e6 or 0 < abs(value) < 0.001:
        return f"{value:{sign}.2e}"
    return f"{value:{sign}.{3 if abs(value) < 1 else 2}f}"


def format_significant(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, adding digits so that 49.9955, say, is not shown as 50."""
    while (rounded := float(f"{value:.{digits}g}")) != value and rounded == float(f"{rounded:.{digits - 1}g}"):
        digits += 1
    return repr(rounded).removesuffix(".0")


def format_percent(value: float | None) -> str:
    return BLANK if is_missing(value) else f"{value:.2%}"


def format_share(count: int | None, total: int) -> str:
    return f"{count / total:.1%}" if count else ""


def format_interval(row: Row, few_questions: bool = False, as_percent: bool = False) -> str:
    """Return the confidence interval of `row`, followed by an asterisk if it is based on few questions."""
    if is_missing(row["ci_low"]):
        return BLANK
    low, high = map(format_percent if as_percent else format_number, (row["ci_low"], row["ci_high"]))
    return f"[{low}, {high}]{'*' if few_questions or row.get('few_questions') else ''}"


def format_boolean(value: bool | None) -> str:
    return "" if value is None else "yes" if value else "no"


def format_label(value: Any) -> str:
    return BLANK if value is None else format_value(value)


def format_keys(row: Row, end_field: str) -> dict[str, str]:
    """Return the fields of `row` that precede `end_field` (the condition and `--by` fields), formatted as text."""
    return {name: format_label(row[name]) for name in list(row)[: list(row).index(end_field)]}
