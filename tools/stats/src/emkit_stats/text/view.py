"""Human-readable tables, and the notes that several subcommands print below them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.groups.caveats import describe_truncation
from emkit_stats.groups.group_metric import merge_counts
from emkit_stats.inference.intervals import FEW_CLUSTERS
from emkit_stats.table.formatting import shorten_labels
from emkit_stats.text.cells import BLANK, format_keys, format_share, is_missing

LABEL_WIDTH = 40
NUMERIC_CELL = re.compile(r"[-+<\[\d][-+\d.,e%* \]]*")


@dataclass
class View:
    """A table with notes. Each row maps headers to cell text, and columns without any text are omitted."""

    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)
    shortened_columns: Sequence[str] = ()  # the columns whose text is shortened to LABEL_WIDTH characters

    @cached_property
    def headers(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]

    @cached_property
    def body(self) -> list[list[str]]:
        """The cells of each row, in the order of `headers`."""
        columns = {name: [row.get(name) or BLANK for row in self.rows] for name in self.headers}
        for name in columns.keys() & self.shortened_columns:
            columns[name] = list(map(shorten_labels(columns[name], LABEL_WIDTH).__getitem__, columns[name]))
        return list(map(list, zip(*columns.values(), strict=True)))

    @cached_property
    def is_numeric(self) -> list[bool]:
        """For each column, whether all its cells are numbers or intervals. Such columns are right-aligned."""
        return [all(map(NUMERIC_CELL.fullmatch, column)) for column in zip(*self.body, strict=True)]


def list_by_fields(rows: Sequence[Row], end_field: str) -> list[str]:
    """Return the names of the `--by` fields: the keys of `rows[0]` between `condition` and `end_field`."""
    return list(format_keys(rows[0], end_field))[1:] if rows else []


def merge_notes(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Merge (subject, text) pairs into one line per distinct text, formatted as `subject1, subject2: text.`"""
    subjects: dict[str, dict[str, None]] = {}
    for subject, text in notes:
        subjects.setdefault(text, {})[subject] = None
    return [f"{', '.join(names)}: {text}." for text, names in subjects.items()]


def describe_few_questions(rows: Iterable[Row]) -> list[str]:
    note = f"* Fewer than {FEW_CLUSTERS} questions or clusters: this interval may cover less often than 95%."
    return [note] if any(row["few_questions"] and not is_missing(row["ci_low"]) for row in rows) else []


def describe_replication(rows: Iterable[Row]) -> list[str]:
    note = "one training seed, so the result holds for these runs only, and not for the training method"
    return merge_notes((name, note) for row in rows for name in row["unreplicated"])


def describe_truncation_gap(row: Row) -> list[str]:
    counts = ((name, counts["n_truncated"], counts["n_answers"]) for name, counts in row["answers"].items())
    return describe_truncation(counts)


def build_answer_views(rows: Iterable[Row]) -> list[View]:
    """Return a table of each condition's truncation, refusal and judge failure rates, or [] if all are 0."""
    maxima = merge_counts(titled_counts for row in rows for titled_counts in row["answers"].items())
    headers = {"cut off": "n_truncated", "refused": "n_refused", "lost": "n_lost"}
    table = [
        {"condition": name, "answers": str(counts["n_answers"])}
        | {header: format_share(counts[key], counts["n_answers"]) for header, key in headers.items()}
        for name, counts in maxima.items()
    ]
    return [View(table)] if any(row[header] for row in table for header in headers) else []
