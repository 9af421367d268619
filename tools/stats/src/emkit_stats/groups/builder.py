"""Dividing a table's rows into groups (one per condition or set of replicates), and finding a group by name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.schema import TREATMENT_FIELDS
from emkit_stats.groups.clusters import build_cluster_column
from emkit_stats.groups.group import Group, GroupingOptions
from emkit_stats.groups.pooling import find_mixed_settings, validate_pooling
from emkit_stats.groups.replicates import build_replicates, combine_replicates
from emkit_stats.groups.weights import count_samples, count_unfiltered_samples
from emkit_stats.query.relabeling import NAMED_SEED, strip_seed
from emkit_stats.table.formatting import format_list, format_value, mask_value
from emkit_stats.table.settings import infer_identity_options
from emkit_stats.table.store import Table, split_rows


def make_groups(table: Table, grouping: GroupingOptions) -> list[Group]:
    """Return the groups in input order. Unless `allow_mixed`, raise UserError if a group's rows differ in settings."""
    groups = build_unvalidated_groups(table, grouping)
    if not grouping.separate_seeds:
        _report_mismatched_replicates(groups)
    for group in groups:
        validate_pooling(group.name, group.mixed, grouping.allow_mixed)
    order = {name: index for index, name in enumerate(dict.fromkeys(group.name for group in groups))}
    return sorted(groups, key=lambda group: order[group.name])


def _report_mismatched_replicates(groups: Sequence[Group]) -> None:
    """Print a notice if groups are named like replicates (`k16-seed0`, `k16-seed7`) but were not combined."""
    by_stem: dict[tuple[str, str], list[str]] = {}
    for group in groups:
        first = group.replicates[0]
        if first.origin["cell"] and NAMED_SEED.search(first.condition):
            by_stem.setdefault((repr(group.labels), strip_seed(first.condition)), []).append(group.name)
    for names in dict.fromkeys(tuple(names) for names in by_stem.values() if len(names) > 1):
        print_notice(f"Not combined as replicates, since they differ in more than the seed: {format_list(names)}.")


def build_unvalidated_groups(table: Table, grouping: GroupingOptions) -> list[Group]:
    clusters, cluster_field = build_cluster_column(table, grouping.cluster), grouping.cluster or ""
    by = {path: table.require_column(path) for path in grouping.by if path != "condition"}
    rows = table.selected_rows if table.eligible is None else table.eligible
    replicates_by_slice = build_replicates(table, split_rows(rows, *by.values()), table.build_mask(table.selected_rows))
    parts = [
        (name, replicates, find_mixed_settings(table, replicates, [cluster_field]))
        for slice_replicates in replicates_by_slice
        for name, replicates in combine_replicates(slice_replicates, grouping.separate_seeds)
    ]
    if by or table.unfiltered is not None:
        pooled_fields = {cluster_field, *(name for *_, mixed in parts for name in mixed)}
        sample_counts = count_unfiltered_samples(table, pooled_fields)
    else:
        sample_counts = count_samples(table, replicates_by_slice[0])
    groups = []
    for name, replicates, mixed in parts:
        labels = {path: column.get(replicates[0].rows[0]) for path, column in by.items()}
        groups.append(Group(table, name, replicates, clusters, sample_counts, grouping, labels, mixed=mixed))
    _assign_identity_options(groups)
    return groups


def get_name_stems(groups: Sequence[Group], paths: Sequence[str]) -> dict[Group, str]:
    """Map each group to its name with the values of the fields `paths` masked: `lora-step200` -> `lora-step*`."""
    stems = {group: group.name for group in groups}
    for path in paths:
        values = {group: group.get_value(path) for group in groups}
        counts = Counter(name for name, _ in {(group.name, format_value(values[group])) for group in groups})
        stems |= {group: mask_value(stems[group], path, values[group]) for group in groups if counts[group.name] == 1}
        # Give a final checkpoint (`lora`, with no step in its name) the masked name of the others (`lora-step*`).
        wildcard = re.compile(rf"[\W_]*(?:{re.escape(path.rpartition('.')[2])})?[-_=]?\*")
        stems_by_base = {wildcard.sub("", stem): stem for stem in stems.values() if "*" in stem}
        stems = {group: stems_by_base.get(stem, stem) for group, stem in stems.items()}
    return stems


def find_group(groups: Sequence[Group], name: str) -> Group | None:
    """Return the group called `name`, else a new group with only the replicates of condition `name`, else None."""
    for group in groups:
        if group.name == name:
            return group
    for group in groups:
        if name in group.conditions:
            replicates = [replicate for replicate in group.replicates if replicate.condition == name]
            return replace(group, name=name, replicates=replicates)
    return None


def require_group(groups: Sequence[Group], name: str) -> Group:
    if match := find_group(groups, name):
        return match
    raise UserError(f"No condition is named {name!r}. The input has: {', '.join(group.name for group in groups)}.")


def _assign_identity_options(groups: Sequence[Group]) -> None:
    """Set each group's `identity_options`: the `--identity` values with which its rows could have been sampled."""
    systems, bases = groups[0].table.get_column("system"), []
    for group in groups:
        group.identity_options = infer_identity_options(group.settings, None not in systems.list_distinct(group.rows))
        treatments = (value for name in TREATMENT_FIELDS for value in group.settings.get(f"run.{name}", ()))
        bases += [group] if all(value is None for value in treatments) else []
    # Base-model groups may be sampled with and without the identity sentence on purpose. If any is consistent with
    # `--identity auto`, mark all so, to avoid a confound warning. An input of only base-model groups still warns.
    if len(bases) < len(groups) and any("auto" in group.identity_options for group in bases):
        for group in bases:
            group.identity_options.add("auto")
