"""Printing of result rows as JSONL, CSV, an aligned text table or Markdown."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from emkit_shared.pipe.cli import get_data_stream
from emkit_shared.pipe.files.jsonl import Row, encode_row
from emkit_shared.pipe.terminal import escape_control_characters
from emkit_stats.table.formatting import format_value
from emkit_stats.table.selection import Selection
from emkit_stats.text.view import View

NOTE_WIDTH = 80
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def print_rows(
    rows: list[Row], output_format: str | None, build_views: Callable[[list[Row]], list[View]], selection: Selection
) -> None:
    stream, rows = get_data_stream(), [row | selection.to_fields() for row in rows]
    output_format = output_format or ("table" if stream.isatty() else "jsonl")
    if output_format == "jsonl":
        stream.writelines(map(encode_row, rows))
    elif output_format == "csv":
        stream.write(_format_csv(rows).encode())
    else:
        format_view = _format_table if output_format == "table" else _format_markdown
        views = build_views(rows)
        views[0].notes += selection.list_notes()
        stream.write("\n".join(map(format_view, views)).encode(errors="replace"))
    stream.flush()


def _format_table(view: View) -> str:
    lines = [[escape_control_characters(cell) for cell in line] for line in (view.headers, *view.body)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])

    def pad_cell(cell: str, width: int, is_right_aligned: bool) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if is_right_aligned else cell + space

    text = ["  ".join(map(pad_cell, line, widths, view.is_numeric)).rstrip() for line in lines]
    notes = [
        textwrap.fill(escape_control_characters(note), NOTE_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for note in view.notes
    ]
    return "\n".join([*text, *([""] if notes else []), *notes, ""])


def _format_markdown(view: View) -> str:
    def escape_markdown(text: str) -> str:
        return MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_control_characters(text))

    lines = [[escape_markdown(cell) for cell in line] for line in (view.headers, *view.body)]
    lines.insert(1, ["---:" if is_numeric else "---" for is_numeric in view.is_numeric])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return table + "".join(f"\n{escape_markdown(note)}\n" for note in view.notes)


def _format_csv(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_format_csv_cell, line) for line in lines)
    return text.getvalue()


def _format_csv_cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    # A leading apostrophe prevents spreadsheets from evaluating the text as a formula.
    prefix = "'" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES) else ""
    return prefix + escape_control_characters(format_value(value))
