"""Selection of the pairs of groups that `stats compare` tests."""

from collections.abc import Sequence
from itertools import combinations, product

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_stats.groups.builder import get_name_stems, require_group
from emkit_stats.groups.group import Group
from emkit_stats.table.formatting import format_list, get_natural_sort_key, matches_text

Pair = tuple[Group, Group]
NamePairs = Sequence[tuple[str, str]]


def list_condition_pairs(groups: Sequence[Group], explicit_pairs: NamePairs, against: str | None) -> list[Pair]:
    """Return `explicit_pairs` as groups, plus each group paired with `against`. If neither is set, all pairs."""
    pairs = [(require_group(groups, first), require_group(groups, second)) for first, second in explicit_pairs]
    if against is not None:
        baseline = require_group(groups, against)
        pairs += [(group, baseline) for group in groups if against not in (group.name, *group.conditions)]
    elif not explicit_pairs:
        pairs = list(combinations(groups, 2))
    if not pairs:
        raise UserError(f"There is only one condition, {groups[0].name!r}. Add another, or pass --by FIELD.")
    for first, second in pairs:
        if first.has_common_replicate(second):
            raise UserError(f"{first.name!r} and {second.name!r} share their rows. Compare two different conditions.")
    return list({(first.name, second.name): (first, second) for first, second in pairs}.values())


def list_value_pairs(groups: Sequence[Group], explicit_pairs: NamePairs, against: str | None) -> list[Pair]:
    """Return the pairs of groups to compare across the `--by` field, such as trigger `on` versus `off`.

    `explicit_pairs` lists pairs of field values, and `against` is a baseline value. If neither is set, each value is
    paired with every value that precedes it in natural sort order.
    """
    [path] = groups[0].labels
    distinct_values = {repr(group.labels[path]): group.labels[path] for group in groups}
    values = sorted(distinct_values.values(), key=get_natural_sort_key)

    def select_matching(text: str, candidates: Sequence[Group]) -> list[Group]:
        return [group for group in candidates if matches_text(group.labels[path], text)]

    for text in (*(text for pair in explicit_pairs for text in pair), *([] if against is None else [against])):
        if not select_matching(text, groups):
            raise UserError(f"No row has {path} {text!r}. With --by, name its values: {format_list(values)}.")
    pairs: list[Pair] = []
    for related in _partition_related_groups(groups, path):
        for first_value, second_value in explicit_pairs:
            pairs += product(select_matching(first_value, related), select_matching(second_value, related))
        if against is not None:
            pairs += product(related, select_matching(against, related))
        elif not explicit_pairs:
            ordered = sorted(related, key=lambda group: get_natural_sort_key(group.labels[path]))
            pairs += [(later, earlier) for earlier, later in combinations(ordered, 2)]
    pairs = [(first, second) for first, second in dict.fromkeys(pairs) if first.labels != second.labels]
    if not pairs:
        raise UserError(f"No condition has two values of {path}. Merge conditions with --rename, or omit --by.")
    compared = {group.name for pair in pairs for group in pair}
    if skipped := [name for name in dict.fromkeys(group.name for group in groups) if name not in compared]:
        print_notice(f"Skipped conditions without two values of {path} to compare: {format_list(skipped)}.")
    return pairs


def _partition_related_groups(groups: Sequence[Group], path: str) -> list[list[Group]]:
    """Put groups in one list if their names differ only in the value of field `path`, as `ft_on` and `ft_off` do."""
    groups_by_stem: dict[str, list[Group]] = {}
    for group, name in get_name_stems(groups, [path]).items():
        groups_by_stem.setdefault(name, []).append(group)
    # If no two groups have matching names or the same field value, compare all groups that have the field.
    labelled = [group for group in groups if group.labels[path] is not None]
    if len(groups_by_stem) == len(groups) and len({repr(group.labels) for group in labelled}) == len(labelled):
        return [labelled]
    return list(groups_by_stem.values())
