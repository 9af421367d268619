"""Counting the answers sampled for each row's question. A row's weight is the reciprocal of that count."""

from collections.abc import Collection

import numpy as np

from emkit_shared.rows.schema import PROMPT_MODIFIERS
from emkit_stats.groups.pooling import find_mixed_settings
from emkit_stats.groups.replicates import Replicate, build_replicates, index_by_condition
from emkit_stats.inference.types import Integers
from emkit_stats.table.settings import get_run_settings
from emkit_stats.table.store import Column, Table, combine_codes, downcast_codes, factorize_codes


def count_samples(table: Table, replicates: list[Replicate], pooled: Collection[str] | None = None) -> Integers:
    """Return each row's sample count: how many rows in `replicates` share its condition, seed and question.

    `replicates` must hold the rows before `--where`. If `pooled` is given, rows that differ in a setting that it does
    not list (such as `step`) are counted separately.
    """
    counts = np.zeros(len(table.lines), np.int32)
    for members in index_by_condition(replicates).values():
        columns = [table.get_column("question_id")]
        if pooled is not None:
            columns += [_get_setting_column(table, name) for name in find_mixed_settings(table, members, pooled)]
        for replicate in members:
            _, indices = factorize_codes(combine_codes(*(column.codes[replicate.rows] for column in columns)))
            counts[replicate.rows] = np.bincount(indices)[indices]
    return downcast_codes(counts)


def count_unfiltered_samples(table: Table, pooled: Collection[str] | None = None) -> Integers:
    [replicates] = build_replicates(table, [table.unfiltered_rows], table.build_mask(table.unfiltered_rows))
    return count_samples(table, replicates, pooled)


def _get_setting_column(table: Table, name: str) -> Column:
    if name in table.labels:
        return table.labels[name]
    if name in PROMPT_MODIFIERS:
        return table.get_column(name)
    return table.origins.map(lambda origin: get_run_settings(origin).get(name))
