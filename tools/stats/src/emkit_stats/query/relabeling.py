"""Condition names: removing the training seed from them, and relabelling them for `--split` and `--rename`."""

import re
from collections.abc import Callable, Mapping, Sequence

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import Column, Table

NAMED_SEED = re.compile(r"[-_./ ]*seed[-_=]?\d+", re.IGNORECASE)
LAST_NUMBER = re.compile(r"[-_./ ]+s?\d+(?=\+|$)", re.IGNORECASE)


def get_cell_name(origin: Row) -> str:
    """Return the condition name, without its seed (`k16` for `k16-seed7`) if the row is a replicate of a cell."""
    is_replicate = origin["cell"] and origin["params"].get("train_seed") is not None
    return (is_replicate and strip_seed(origin["condition"])) or origin["condition"]


def strip_seed(condition: str) -> str:
    """Remove `seedN` from the name `condition`. If the name has no `seedN`, remove a trailing number instead."""
    return (NAMED_SEED if NAMED_SEED.search(condition) else LAST_NUMBER).sub("", condition).strip("-_./ ")


def split_conditions(table: Table, paths: Sequence[str]) -> None:
    """Split each condition into one condition for each combination of values of the fields in `paths`."""
    is_only_condition = len(table.get_column("condition").values) == 1

    def split_origin(origin: Row, *field_values: object) -> Row:
        values, cell = [format_value(value) for value in field_values if value is not None], origin["cell"]
        name = "-".join(values if is_only_condition and values else [origin["condition"], *values])
        return origin | {"condition": name, "cell": cell and "-".join([cell, *values])}

    _relabel_conditions(table, split_origin, *map(table.require_column, paths))
    table.treatments = tuple(paths) if is_only_condition else ()


def rename_conditions(table: Table, renames: Mapping[str, str], allow_mixed: bool) -> None:
    """Rename conditions by `renames` (old to new). Renaming `k16` also renames its replicates, such as `k16-seed7`."""
    origins = table.origins.values
    names = dict.fromkeys(origin["condition"] for origin in origins)
    for old in renames:
        if old not in names and old not in map(get_cell_name, origins):
            raise UserError(f"--rename: no condition is named {old!r}. The input has: {', '.join(names)}.")
    old_names: dict[str, str] = {}

    def rename_origin(origin: Row) -> Row:
        old, cell = origin["condition"], get_cell_name(origin)
        is_cell_rename = cell in renames and cell not in names
        new = renames.get(old) or (f"{renames[cell]}-seed{origin['params']['train_seed']}" if is_cell_rename else old)
        if old_names.setdefault(new, old) != old and not allow_mixed:
            raise UserError(
                f"--rename gives {old_names[new]!r} and {old!r} one name, {new!r}. To pool them, pass --allow-mixed."
            )
        return origin | {"condition": new}

    _relabel_conditions(table, rename_origin)


def _relabel_conditions(table: Table, transform: Callable[..., Row], *columns: Column) -> None:
    """Rename conditions with `transform(origin, *values of columns)`, and keep incomplete conditions marked."""
    old_names, reasons = table.get_column("condition"), table.incomplete_reasons
    table.set_struct_column("origin", Column.map_columns(transform, table.origins, *columns))
    renames = Column.map_columns(lambda *names: names, old_names, table.get_column("condition")).values
    table.incomplete_reasons = {new: reasons[old] for old, new in renames if old in reasons}
    table.partial_conditions = {new for old, new in renames if old in table.partial_conditions}
