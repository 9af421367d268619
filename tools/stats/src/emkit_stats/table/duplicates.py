"""Detecting duplicate rows and incomplete sampling jobs."""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.identity import KEY_FIELDS, CompletenessTracker, ConditionKeyBuilder, JobKeys
from emkit_shared.rows.schema import Run
from emkit_stats.inference.types import Integers, Mask
from emkit_stats.table.settings import get_judge_settings, get_run_settings
from emkit_stats.table.store import ABSENT, OK, Column, Table, combine_codes


def drop_duplicates(table: Table) -> None:
    """Drop duplicate rows, merging their scores into the first occurrence, and record which conditions lack rows."""
    origins, rows = table.origins, table.selected_rows
    codes, first_rows = np.unique(origins.codes, return_index=True)
    runs = list(map(Run.from_row, [origins.values[code] for code in codes], map(table.get_location, first_rows)))
    originals = _find_first_rows(_build_row_keys(table, runs))
    duplicates, distinct_in_job = np.flatnonzero(originals != rows), rows
    if len(duplicates):
        # Count a row once per job, so that a row that two jobs sampled counts towards the completeness of both.
        job_keys = JobKeys(runs)
        jobs = table.get_column("run.job").map(lambda job: job and job_keys.get_key(job))
        distinct_in_job = np.flatnonzero(_find_first_rows(combine_codes(originals, jobs.codes)) == rows)
        _merge_duplicates(table, duplicates, originals[duplicates])
        location = table.get_location(duplicates[0])
        table.notes.append(f"{len(duplicates):,} repeated rows count once, the first at {location}.")
        table.selected_rows, table.originals = np.delete(rows, duplicates), originals
    overall, by_condition = CompletenessTracker(), defaultdict[str, CompletenessTracker](CompletenessTracker)
    for code, count in zip(*np.unique(origins.codes[distinct_in_job], return_counts=True), strict=True):
        condition = origins.values[code]["condition"]
        overall.add(condition, runs[code], int(count))
        by_condition[condition].add(condition, replace(runs[code], conditions=0), int(count))
    reasons = dict(item for tracker in by_condition.values() for item in tracker.find_incomplete_conditions().items())
    table.incomplete_reasons, table.partial_conditions = overall.find_incomplete_conditions() | reasons, set(reasons)


def _find_first_rows(keys: Integers) -> Integers:
    """Return, for each row, the index of the first row with the same key."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered = keys[order]
    starts = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    del ordered
    first_rows = np.empty_like(order)
    first_rows[order] = order[starts][np.cumsum(starts, dtype=np.int32) - 1]
    return first_rows


def _build_row_keys(table: Table, runs: list[Run]) -> Integers:
    """Return an integer key for each row. Duplicates (same condition, settings and KEY_FIELDS) get equal keys."""
    key_builder = ConditionKeyBuilder()
    origin_keys = [
        [key_builder.build_key(origin, run), _get_key_settings(origin, run)]
        for origin, run in zip(table.origins.values, runs, strict=True)
    ]
    origin_codes = Column(table.origins.codes, origin_keys).map(list).codes
    keys = combine_codes(origin_codes, *(table.get_column(name).codes for name in KEY_FIELDS))
    # A row without `prompt_id` or `sample` gets a unique key, since separate answers can be identical by chance.
    for column in (table.get_column("prompt_id"), table.samples):
        if None in column.values:
            unidentified = np.flatnonzero(column.codes == column.values.index(None))
            keys[unidentified] = -1 - unidentified
    return keys


def _get_key_settings(origin: Row, run: Run) -> Row:
    """Return the non-null settings that must be equal for two rows to be duplicates.

    The model hashes `run.files` and `run.code` are omitted, as some rows lack them; `ConditionKeyBuilder` compares
    them, and they supersede `run.revision`. `cell` is omitted if an adapter or prefix hash identifies the weights.
    """
    ignored = ["run.files", "run.code", "run.revision", *(["cell"] if run.adapter or run.prefix else [])]
    return {key: value for key, value in get_run_settings(origin).items() if value is not None and key not in ignored}


def _merge_duplicates(table: Table, duplicates: Integers, originals: Integers) -> None:
    """Copy scores from the rows `duplicates` to the rows `originals` that lack them. Raise UserError on a conflict."""

    def check_conflicts(is_conflict: Mask, subject: str) -> None:
        for index in np.flatnonzero(is_conflict)[:1]:
            raise UserError(
                f"{table.get_location(duplicates[index])}: the same condition, prompt, seed and sample as "
                f"{table.get_location(originals[index])}, with another {subject}. "
                "Keep one of them, or give the conditions or the judges different names."
            )

    for judge, verdicts in table.verdicts.items():
        codes, has_verdict = verdicts.codes, np.array([verdict is not None for verdict in verdicts.values])
        is_new = has_verdict[codes[duplicates]] & ~has_verdict[codes[originals]]
        codes[originals[is_new]] = codes[duplicates[is_new]]
        # Ignore `served_by`, so that a failed judge call (which lacks it) does not conflict with its retry.
        settings = verdicts.map(lambda verdict: get_judge_settings(verdict) | {"served_by": None}).codes
        is_different = settings[duplicates] != settings[originals]
        check_conflicts(has_verdict[codes[duplicates]] & is_different, f"{judge} model or rubric")
    for metric, values in table.scores.items():
        statuses = table.statuses[metric]
        for is_new in (statuses[duplicates] != ABSENT, statuses[duplicates] == OK):
            is_new &= statuses[duplicates] < statuses[originals]
            targets, sources = originals[is_new], duplicates[is_new]
            statuses[targets], values[targets] = statuses[sources], values[sources]
        check_conflicts((statuses[duplicates] == OK) & (values[duplicates] != values[originals]), metric)
