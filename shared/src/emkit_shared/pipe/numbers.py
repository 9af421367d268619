"""Parsing numbers, booleans and missing values from text, such as CSV values and command-line options."""

import re
import sys

# How R, pandas, spreadsheets and SQL write a missing value, in lower case.
MISSING_VALUES = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
MAX_NUMBER_LENGTH = 100
# Stricter than `float`, which also accepts `1_0`, `nan` and `infinity`. In a table, those are text, not numbers.
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*|,\d+)?|\.\d+)(?:[eE][-+]?\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_BOOLEANS = {"true": True, "false": False}


def parse_number(value: object, allow_ambiguous_comma: bool = False) -> int | float | None:
    """Parse `value`, a number or a string, as a finite number. Return None for anything else, including booleans.

    Digits alone give an int, so that 64-bit seeds stay distinct. A comma is read as a decimal point. In `1,234` it
    could also separate thousands, so such text is parsed only if `allow_ambiguous_comma`.
    """
    if isinstance(value, str):
        text = value.strip()
        if len(text) > MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(text):
            return None
        if "," in text and not allow_ambiguous_comma and _THOUSANDS_OR_DECIMAL.fullmatch(text):
            return None
        value = int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) <= sys.float_info.max else None


def parse_boolean(value: object) -> bool | None:
    """Parse `value`, a boolean or the text "true" or "false" in any letter case. Return None for anything else."""
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def is_missing(value: object) -> bool:
    """Return whether `value` is None or one of `MISSING_VALUES`."""
    return value is None or (isinstance(value, str) and value.strip().lower() in MISSING_VALUES)
