"""The input's groups as they were before `--where` was applied. `stats gate` checks its preconditions on these."""

from collections.abc import Sequence
from dataclasses import replace

from emkit_stats.groups.builder import build_unvalidated_groups, find_group
from emkit_stats.groups.group import Group


class UnfilteredInput:
    def __init__(self, filtered_groups: Sequence[Group]) -> None:
        table = filtered_groups[0].table
        self.groups = self._filtered_groups = filtered_groups
        self.is_filtered = table.unfiltered is not None
        if self.is_filtered:
            unfiltered_table = replace(table, selected_rows=table.unfiltered_rows, unfiltered=None, eligible=None)
            self.groups = build_unvalidated_groups(unfiltered_table, filtered_groups[0].grouping)
        self.is_selected = table.build_mask(table.selected_rows)
        self.is_eligible = self.is_selected if table.eligible is None else table.build_mask(table.eligible)

    def find_origins(self, group: Group) -> list[Group]:
        """Return the unfiltered groups that contain the rows of `group`, with any replicates that `--where` dropped."""
        if not self.is_filtered or group in self.groups:
            return [group]
        if group not in self._filtered_groups and (replicate := find_group(self.groups, group.name)):
            return [replicate]
        keys = _get_replicate_keys(group)
        return [other for other in self.groups if other.labels == group.labels and keys & _get_replicate_keys(other)]

    def list_emptied_groups(self) -> list[Group]:
        """Return the groups that `--where` emptied by filtering on answers or scores."""
        eligible_groups = [group for group in self.groups if self.is_eligible[group.rows].any()]
        return [group for group in eligible_groups if not self.is_selected[group.rows].any()]


def _get_replicate_keys(group: Group) -> set[tuple[str, str]]:
    return {(replicate.condition, str(replicate.seed)) for replicate in group.replicates}
