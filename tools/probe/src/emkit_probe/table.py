"""`probe table`: formatting one layer of the output of `probe shift` as text tables."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import escape_control_characters
from emkit_shared.rows.reader import read_stored_rows

LABEL_COLUMNS = ("position", "condition", "other")
COLUMNS = {
    "shift": ("position", "condition", "norm", "projection", "vector_cosine", "split_half"),
    "cosine": ("position", "condition", "other", "cosine", "se", "cross_half", "ceiling"),
    "pca": ("position", "condition", "mean_share", "variance_explained"),
}


def format_tables(files: Sequence[Path], layer: int) -> str:
    rows = [row for _, row in read_stored_rows(files) if row.get("layer") == layer and str(row.get("kind")) in COLUMNS]
    if not rows:
        raise UserError(f"The input has no row that `probe shift` printed for layer {layer}.")
    text = io.StringIO()
    console = Console(file=text, width=1000, color_system=None)
    for kind, columns in COLUMNS.items():
        if matching_rows := [row for row in rows if row["kind"] == kind]:
            console.print(f"{kind} at layer {layer}", _build_table(matching_rows, columns), "")
    return text.getvalue()


def _build_table(rows: list[Row], columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="left" if name in LABEL_COLUMNS else "right")
    for row in sorted(rows, key=lambda row: row.get("position") != "prompt"):
        table.add_row(*(Text(_format_cell(row.get(name))) for name in columns))
    return table


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else escape_control_characters(str(value))
