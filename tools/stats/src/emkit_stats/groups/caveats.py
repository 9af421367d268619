"""Warnings about results: questions seen in training, mixed settings, incomplete input and confounded comparisons."""

from collections import Counter
from collections.abc import Iterable, Sequence

from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.schema import TRAINED_FIELDS
from emkit_stats.groups.group import Group
from emkit_stats.inference.aggregates import find_shared_questions
from emkit_stats.table.settings import TREATMENT_SETTINGS, describe_settings, find_conflicts, merge_settings

BASE = "base"
# Warn if two conditions' fractions of truncated answers differ by more than this, since truncation affects scores.
MAX_TRUNCATION_GAP = 0.1


def describe_differences(groups: Sequence[Group], treatments: Sequence[str] = ()) -> list[str]:
    """Describe the settings and questions in which `groups` differ, except TREATMENT_SETTINGS and `treatments`."""
    differences = _describe_confounds(groups, treatments)
    shared_count = len(find_shared_questions([group.empty_aggregates for group in groups]))
    total = len(set().union(*(group.empty_aggregates.texts for group in groups)))
    return differences if shared_count == total else [*differences, f"questions ({shared_count} of {total} shared)"]


def _describe_confounds(groups: Sequence[Group], treatments: Sequence[str]) -> list[str]:
    ignored = [*TREATMENT_SETTINGS, *treatments, *groups[0].table.treatments]
    if set.intersection(*(group.identity_options for group in groups)):
        ignored.append("run.identity")
    conflicts = find_conflicts(merge_settings(group.settings for group in groups), ignored)
    return describe_settings({name: values for name, values in conflicts.items() if not name.startswith("params.")})


def describe_truncation(counts: Iterable[tuple[str, int | None, int]]) -> list[str]:
    """Return a warning if the conditions' fractions of truncated answers differ by over MAX_TRUNCATION_GAP.

    `counts` holds (condition name, truncated answer count, total answer count) tuples.
    """
    truncated, answers = Counter[str](), Counter[str]()
    for name, truncated_count, answer_count in counts:
        if truncated_count is not None:
            truncated[name] += truncated_count
            answers[name] += answer_count
    shares = sorted((truncated[name] / count, name) for name, count in answers.items())
    if not shares or shares[-1][0] - shares[0][0] <= MAX_TRUNCATION_GAP:
        return []
    extremes = " vs ".join(f"{share:.0%} of {name}" for share, name in (shares[-1], shares[0]))
    return [f"answers cut off at the token limit ({extremes})"]


def list_unreplicated(groups: Sequence[Group], base_name: str = BASE) -> list[str]:
    """Return the names of the groups that have one replicate and are not known to be the untrained base model."""
    has_one_model = len(merge_settings(group.settings for group in groups).get("run.model", ())) < 2

    def is_untrained(group: Group) -> bool:
        records_no_weights = all(group.settings.get(f"run.{name}") == [None] for name in TRAINED_FIELDS)
        return (has_one_model and records_no_weights) or group.name == base_name

    return list(dict.fromkeys(group.name for group in groups if len(group.replicates) == 1 and not is_untrained(group)))


def describe_pooling(groups: Sequence[Group]) -> list[str]:
    mixed = ((group.name, ", ".join(describe_settings(group.mixed))) for group in groups if group.mixed)
    return [f"{name} pools rows that differ in {description}." for name, description in dict.fromkeys(mixed)]


def list_caveats(groups: Sequence[Group], is_comparison: bool, treatments: Sequence[str] = ()) -> list[str]:
    caveats = [f"{group.name}: {overlap}." for group in groups for overlap in group.describe_overlaps()]
    caveats += describe_pooling(groups)
    caveats += [f"The input is incomplete: {group.incomplete_reason}." for group in groups if group.incomplete_reason]
    if is_comparison and len({group.name for group in groups}) > 1:
        names = [group.title if treatments else group.name for group in groups]
        counts = ((name, group.truncated_count, len(group.rows)) for name, group in zip(names, groups, strict=True))
        if differences := [*_describe_confounds(groups, treatments), *describe_truncation(counts)]:
            caveats.append(f"The conditions differ in {', '.join(differences)}.")
    return list(dict.fromkeys(caveats))


def print_caveats(groups: Sequence[Group], is_comparison: bool, treatments: Sequence[str] = ()) -> None:
    for caveat in list_caveats(groups, is_comparison, treatments):
        print_notice(caveat)
