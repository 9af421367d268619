"""Detecting rows that have the same condition name but different settings, and so must not be pooled."""

from collections.abc import Collection, Sequence

import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.formats.score_columns import GROUP_COLUMNS
from emkit_shared.rows.identity import is_teacher_forced_run
from emkit_shared.rows.schema import PROMPT_MODIFIERS
from emkit_stats.groups.replicates import Replicate, find_replicate_conflicts, index_by_condition
from emkit_stats.inference.types import Integers
from emkit_stats.table.settings import Settings, describe_settings, find_conflicts, get_run_settings, merge_settings
from emkit_stats.table.store import Table, combine_codes


def find_mixed_settings(table: Table, replicates: Sequence[Replicate], ignored: Collection[str]) -> Settings:
    """Return the settings that have several values under one condition name, except the settings in `ignored`."""
    mixed = merge_settings(find_conflicts(replicate.settings) for replicate in replicates)
    for members in index_by_condition(replicates).values():
        rows = np.concatenate([replicate.rows for replicate in members])
        mixed |= find_replicate_conflicts(members)
        mixed |= _find_partly_blank_settings(table, members, rows) | _find_crossed_labels(table, members, rows)
    # Ignore `params.step` if all replicates have a `cell`: each may have reached its best weights at a different step.
    has_cell = all(replicate.origin["cell"] for replicate in replicates)
    return find_conflicts(mixed, [*ignored, *["params.step"] * has_cell])


def validate_pooling(name: str, mixed: Settings, allow_mixed: bool) -> None:
    if mixed and not allow_mixed:
        field = next(iter(mixed))
        remedy = f"Give them different names, pass --split {field}, or pool them with --allow-mixed."
        if "." not in field and field not in ("cell", "named_after", *PROMPT_MODIFIERS):
            remedy += (
                f" If that column holds the question or the training seed, pass --field question={field} "
                f"or --field train_seed={field}."
            )
        raise UserError(f"The rows of {name!r} differ in {', '.join(describe_settings(mixed))}. {remedy}")


def _find_partly_blank_settings(table: Table, replicates: Sequence[Replicate], rows: Integers) -> Settings:
    """Return the settings that are blank in only some of `rows`, such as `adapter` in a CSV's base-model rows."""
    recorded = list(map(get_run_settings, table.origins.list_distinct(rows)))
    return {
        name: [None, *values]
        for name, values in merge_settings(replicate.settings for replicate in replicates).items()
        if (name in GROUP_COLUMNS or name.startswith("params.")) and any(name not in record for record in recorded)
    }


def _find_crossed_labels(table: Table, replicates: Sequence[Replicate], rows: Integers) -> Settings:
    """Return the text columns that may distinguish conditions: most questions occur under each of 2 or more values."""
    # For rows that emkit sampled, check only the question template and prefill: `run` records all other treatments.
    # Skip rows without `run.files`: emkit 0.1.0 wrote them, and it stored those two fields without applying them.
    modifiers = {name: table.get_column(name) for name in PROMPT_MODIFIERS if table.get_column(name).values != [None]}
    run = replicates[0].origin["run"]
    # Treat `logprob` and `probe` output as not sampled: its `run` does not describe the model that wrote the answers.
    is_sampled = run and not is_teacher_forced_run(run)
    labels = (modifiers if "files" in run else {}) if is_sampled else table.labels | modifiers
    if not labels:
        return {}
    # Identify questions by text alone in emkit's rows: a copy of a question with a trigger phrase often has a new id.
    key = ("question",) if run else ("question_id", "question")
    questions = combine_codes(*(table.get_column(name).codes[rows] for name in key))
    question_count, crossed = len(np.unique(questions)), {}
    for name, column in labels.items():
        codes = column.codes[rows]
        first_rows = np.unique(combine_codes(codes, questions), return_index=True)[1]
        common = np.flatnonzero((2 * np.bincount(codes[first_rows]) > question_count) & (np.bincount(codes) > 1))
        is_constant = (len(column.list_distinct(replicate.rows)) == 1 for replicate in replicates)
        # Skip a column that has one distinct value per replicate: it labels the replicates, not conditions.
        if len(common) > 1 and not (len(common) == len(replicates) and all(is_constant)):
            crossed[name] = [column.values[code] for code in common]
    return crossed
