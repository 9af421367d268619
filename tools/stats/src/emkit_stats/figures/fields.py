"""Labels and ordering for the row fields that a figure uses as axes or legend entries."""

from collections.abc import Sequence
from typing import Any

from emkit_shared.pipe.numbers import parse_number
from emkit_stats.figures.fonts import escape_missing_glyphs
from emkit_stats.groups.group import Group
from emkit_stats.table.formatting import format_value, get_natural_sort_key

K_FIELD, LR_FIELD = "params.k", "params.lr"


def format_field_label(path: str) -> str:
    return "K, the length of the prefix" if path == K_FIELD else escape_missing_glyphs(path.removeprefix("params."))


def format_value_label(path: str | None, value: Any) -> str:
    """Return a label for `value`. Numbers and booleans are prefixed with the field's name, as in `layer 12`."""
    number, field, text = parse_number(value), (path or "").rpartition(".")[2], format_value(value)
    if value is None:
        return f"no {field}"
    if number is not None:
        return f"{field} {number:.10g}".lstrip()
    return f"{field} {text}".lstrip() if text.lower() in ("true", "false", "on", "off", "yes", "no") else text


def get_sort_key(group: Group, path: str) -> tuple[Any, ...]:
    return get_natural_sort_key(group.get_value(path))


def index_values(groups: Sequence[Group], path: str) -> dict[Any, Any]:
    """Return {sort key: value} for the distinct values of the field `path` in `groups`, in ascending order."""
    return dict(sorted({get_sort_key(group, path): group.get_value(path) for group in groups}.items()))


def label_groups(groups: Sequence[Group], by: str | None) -> dict[Group, str]:
    """Map each group to the label of its `by` value, sorted by that value. The labels are empty if `by` is None."""
    if not by:
        return dict.fromkeys(groups, "")
    ordered = sorted(groups, key=lambda group: get_sort_key(group, by))
    return {group: format_value_label(by, group.get_value(by)) for group in ordered}
