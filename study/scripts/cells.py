"""Reads a study's CELLS table, a CSV file. Each row gives a prefix length, a learning rate and an initial text."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import iter_lines, open_text
from emkit_shared.pipe.files.tables import read_csv_rows

# Maps (protocol, optimiser) to (CSV column of the learning rate, `prefix train` flags that precede the rate, CSV column
# of the initial text). Changing the flags would make every existing study retrain its prefixes. `--optimizer adamw` is
# absent here because stages/prefixes.mk adds it.
RECIPES = {
    ("exact", "adamw"): ("lr", ["--lr"], "init"),
    ("fast", "adamw"): ("fast_relative_lr", ["--relative-lr"], "fast_init"),
    ("fast", "muon"): ("fast_muon_lr", ["--optimizer", "muon", "--relative-lr"], "fast_init"),
}
MUON_REMEDY = " Add that column, at 50 times fast_relative_lr, or set OPTIMIZER=adamw."


@dataclass(frozen=True)
class Cell:
    k: int
    rate: float
    init: str


def read_cells(table: Path, rate_column: str, init_column: str) -> dict[str, Cell]:
    columns = {"name", "k", rate_column, init_column}
    cells: dict[str, Cell] = {}
    with open_text(table) as text:
        lines = iter_lines(text, str(table))
        rows = list(read_csv_rows(lines, str(table), columns.__contains__, "name and k"))
    for location, raw_row in rows:
        row = {column: value.strip() for column, value in raw_row.items()}
        if missing := columns - {name for name, text in row.items() if text}:
            remedy = MUON_REMEDY if missing == {"fast_muon_lr"} else ""
            raise UserError(f"{location}: the row has no {min(missing)}.{remedy}")
        name, init = row["name"], row[init_column]
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(f"{location}: name must start with a letter, and have only letters, digits and _.")
        try:
            cell = Cell(int(row["k"]), float(row[rate_column]), init)
        except ValueError as error:
            raise UserError(f"{location}: k must be an integer, and {rate_column} a number such as 5e-4.") from error
        if cell.k < 1 or not 0 < cell.rate < math.inf or "\n" in init:
            raise UserError(f"{location}: k and {rate_column} must be above zero, and {init_column} one line.")
        for earlier_name, earlier_cell in cells.items():
            if earlier_name.lower() == name.lower() or earlier_cell == cell:
                raise UserError(f"{location}: the row has the same name or settings as {earlier_name}.")
        cells[name] = cell
    return cells


def select_capacity_cells(cells: dict[str, Cell]) -> list[str]:
    """Return the names of the largest group of `cells` that differ only in prefix length, longest prefix first."""
    groups: dict[tuple[float, str], list[str]] = {}
    for name, cell in sorted(cells.items(), key=lambda item: -item[1].k):
        groups.setdefault((cell.rate, cell.init), []).append(name)
    return max(groups.values(), key=len, default=[])


def load_cell_variables(table: Path, protocol: str, optimizer: str) -> dict[str, str]:
    """Read the CSV file `table`, and return the Make variables that describe its cells (training configurations).

    CELL_NAMES lists all cells. CAPACITY_CELLS lists those that differ only in prefix length. CELL_FLAGS.<name> holds
    one cell's `prefix train` flags.
    """
    if protocol not in ("exact", "fast"):
        raise UserError(f"PROTOCOL is {protocol!r}, but must be one of 'exact', 'fast'.")
    if (protocol, optimizer) not in RECIPES:
        raise UserError("OPTIMIZER must be adamw, or muon with PROTOCOL=fast.")
    rate_column, rate_flags, init_column = RECIPES[protocol, optimizer]
    cells = read_cells(table, rate_column, init_column)
    variables = {"CELL_NAMES": list(cells), "CAPACITY_CELLS": select_capacity_cells(cells)}
    for name, cell in cells.items():
        variables[f"CELL_FLAGS.{name}"] = ["-k", str(cell.k), *rate_flags, str(cell.rate), "--init", cell.init]
    return {name: shlex.join(words) for name, words in variables.items()}
