"""Reading a command's input files into one table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from emkit_shared.pipe.fields import get_field_mapping
from emkit_shared.pipe.files.inputs import get_input_paths
from emkit_shared.pipe.validation import make_missing_question_error
from emkit_shared.rows.reader import derive_condition_names, open_input
from emkit_stats.table.batches import read_batches
from emkit_stats.table.builder import RequiredFields, TableBuilder
from emkit_stats.table.duplicates import drop_duplicates
from emkit_stats.table.file_names import add_name_fields, compile_name_pattern
from emkit_stats.table.store import Table


def read_table(files: Sequence[Path], required: RequiredFields, name_fields: str | None) -> Table:
    """Return the deduplicated rows of `files` as a table. A file that is listed twice is read once."""
    unique_paths: dict[Path, Path] = {}
    for path in get_input_paths(files):
        unique_paths.setdefault(path.resolve(), path)
    if pattern := None if name_fields is None else compile_name_pattern(name_fields):
        required = replace(required, labels=[*required.labels, *pattern.groupindex])
    paths = list(unique_paths.values())
    builder = TableBuilder(required)
    for path, condition in zip(paths, derive_condition_names(paths), strict=True):
        with open_input(path, field_mapping=get_field_mapping(files)) as file:
            builder.add_file(read_batches(file), condition)
    table = builder.finish()
    del builder
    _check_questions(table)
    if pattern:
        add_name_fields(table, pattern, paths)
    drop_duplicates(table)
    return table


def _check_questions(table: Table) -> None:
    """Raise UserError if only some rows of a condition have a question: the rest would be merged into one question."""
    questions, conditions = table.get_column("question_id"), table.get_column("condition").codes
    if None not in questions.values:
        return
    is_missing = questions.codes == questions.values.index(None)
    for row in np.flatnonzero(is_missing & np.isin(conditions, conditions[~is_missing]))[:1]:
        raise make_missing_question_error(table.get_location(row))
