"""Splitting rows by condition and training seed, and combining the conditions that are replicates of one cell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.formats.score_columns import PARAMS
from emkit_stats.inference.types import Integers, Mask
from emkit_stats.query.relabeling import strip_seed
from emkit_stats.table.settings import TRAINED_SETTINGS, Settings, collect_settings, find_conflicts, merge_settings
from emkit_stats.table.store import Table, combine_codes, split_rows


@dataclass
class Replicate:
    """The rows of one condition from one training seed."""

    condition: str
    seed: Any  # the training seed, or the condition's name if the rows have none
    origin: Row
    rows: Integers
    settings: Settings
    # The rows that `--where` dropped because of their answers or scores. Their questions still count as sampled.
    excluded_rows: Integers = field(default_factory=lambda: np.zeros(0, np.int64))


def index_by_condition(replicates: Sequence[Replicate]) -> dict[str, list[Replicate]]:
    by_condition: dict[str, list[Replicate]] = {}
    for replicate in replicates:
        by_condition.setdefault(replicate.condition, []).append(replicate)
    return by_condition


def build_replicates(table: Table, slices: Sequence[Integers], is_selected: Mask) -> list[list[Replicate]]:
    """Split each array of row indices in `slices` by condition and seed. Rows not `is_selected` are set as excluded."""
    conditions = table.get_column("condition")
    replicated = _find_replicated(table)
    result: list[list[Replicate]] = [[] for _ in slices]
    for rows, replicates in zip(slices, result, strict=True):
        for condition_rows in split_rows(rows, conditions):
            name = conditions.get(condition_rows[0])
            seeds = table.get_column("replicate_seed" if name in replicated else "params.train_seed")
            for seed_rows in split_rows(condition_rows, seeds):
                selected, excluded = seed_rows[is_selected[seed_rows]], seed_rows[~is_selected[seed_rows]]
                if len(selected):
                    seed, origin = seeds.get(selected[0]), table.origins.get(selected[0])
                    settings = collect_settings(table, selected)
                    replicates.append(
                        Replicate(name, name if seed is None else seed, origin, selected, settings, excluded)
                    )
    return result


def _find_replicated(table: Table) -> set[str]:
    """Return the non-emkit conditions whose `seed` column holds training seeds, as each seed covers most questions."""
    seeds = table.get_column("replicate_seed")
    if seeds.values == [None]:
        return set()
    conditions, names = table.get_column("condition"), set()
    for rows in split_rows(table.unfiltered_rows, conditions):
        codes, questions = seeds.codes[rows], table.get_column("question_id").codes[rows]
        first_rows = np.unique(combine_codes(codes, questions), return_index=True)[1]
        min_questions = np.unique(codes[first_rows], return_counts=True)[1].min()
        covers_most = min_questions > max(len(np.unique(questions)) / 2, 1)
        if covers_most and table.get_column("params.train_seed").list_distinct(rows) == [None]:
            names.add(conditions.get(rows[0]))
    return names


def combine_replicates(replicates: list[Replicate], separate_seeds: bool) -> list[tuple[str, list[Replicate]]]:
    """Return (group name, replicates) pairs: one per condition or cell, or one per replicate if `separate_seeds`."""
    by_condition = index_by_condition(replicates)
    if separate_seeds:
        return [
            (name if len(members) == 1 else f"{name}-seed{replicate.seed}", [replicate])
            for name, members in by_condition.items()
            for replicate in members
        ]
    sets: list[list[Replicate]] = []
    by_cell: dict[str, list[list[Replicate]]] = {}
    for members in by_condition.values():
        cell = members[0].origin["cell"]
        candidates = by_cell.setdefault(cell, []) if cell else []
        if matching_set := next((others for others in candidates if _is_replicate_set([*others, *members])), None):
            matching_set.extend(members)
        else:
            candidates.append(members)
            sets.append(members)
    set_conditions = [list(index_by_condition(members)) for members in sets]
    names = list(map(_get_shared_name, set_conditions))
    name_counts = Counter(names)
    for index, conditions in enumerate(set_conditions):
        if name_counts[names[index]] > 1 or (names[index] in by_condition and names[index] not in conditions):
            names[index] = "+".join(conditions)
    return list(zip(names, sets, strict=True))


def find_replicate_conflicts(replicates: Sequence[Replicate]) -> Settings:
    return find_conflicts(merge_settings(replicate.settings for replicate in replicates), TRAINED_SETTINGS)


def _is_replicate_set(replicates: list[Replicate]) -> bool:
    """Return whether `replicates` have distinct seeds, and otherwise differ only in user-defined `params`."""
    has_distinct_seeds = len({str(replicate.seed) for replicate in replicates}) == len(replicates)
    return has_distinct_seeds and all(
        name.startswith("params.") and name.removeprefix("params.") not in PARAMS
        for name in find_replicate_conflicts(replicates)
    )


def _get_shared_name(conditions: list[str]) -> str:
    """Return the conditions' name without seeds (`k16` for `k16-seed0`, `k16-seed7`). If it varies, join with `+`."""
    stems = set(map(strip_seed, conditions))
    return (len(conditions) > 1 and len(stems) == 1 and stems.pop()) or "+".join(conditions)
