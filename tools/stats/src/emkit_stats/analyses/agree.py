"""`stats agree`: inter-judge agreement on the same answers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.groups.clusters import build_cluster_column
from emkit_stats.groups.group import Group, GroupingOptions
from emkit_stats.groups.group_metric import GroupMetric, count_answers
from emkit_stats.groups.pooling import validate_pooling
from emkit_stats.groups.replicates import Replicate
from emkit_stats.groups.weights import count_unfiltered_samples
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.types import PERCENT, Floats
from emkit_stats.query.metrics import Metric, select_metrics
from emkit_stats.table.settings import collect_settings, find_conflicts
from emkit_stats.table.store import Table, split_rows

POOLED_LABEL = "all"


def compute_agreement(table: Table, metric_names: Sequence[str], grouping: GroupingOptions) -> list[Row]:
    """Return agreement statistics per group, for every two judges whose scores have the same name and range."""
    all_pairs = combinations(select_metrics(table, metric_names), 2)
    pairs = [
        (first, second) for first, second in all_pairs if (first.score, first.scale) == (second.score, second.scale)
    ]
    if not pairs:
        raise UserError("No score has two judges on one scale. Run `judge` with several, as in --judges sonnet,opus.")
    judge_prefixes = tuple(f"verdicts.{metric.judge}." for pair in pairs for metric in pair)
    groups = _build_groups(table, grouping)
    for group in groups:
        judge_settings = {name: values for name, values in group.settings.items() if name.startswith(judge_prefixes)}
        validate_pooling(group.name, find_conflicts(judge_settings), grouping.allow_mixed)
    return [row for pair in pairs for group in groups if (row := _build_row(group, *pair))]


def _build_groups(table: Table, grouping: GroupingOptions) -> list[Group]:
    """Return a group per `--by` value and one of all rows. Groups may mix conditions, as agreement is per answer."""
    by = {path: table.get_column(path) if path == "panel" else table.require_column(path) for path in grouping.by}
    parts = split_rows(table.selected_rows, *by.values())
    labelled_parts = [(rows, {path: column.get(rows[0]) for path, column in by.items()}) for rows in parts]
    if len(parts) > 1:
        labelled_parts.append((table.selected_rows, dict.fromkeys(by, POOLED_LABEL)))
    clusters = build_cluster_column(table, grouping.cluster)
    sample_counts = count_unfiltered_samples(table)
    groups = []
    for rows, labels in labelled_parts:
        conditions = table.get_column("condition").list_distinct(rows)
        name = conditions[0] if len(conditions) == 1 else POOLED_LABEL
        replicates = [Replicate(name, name, {}, rows, collect_settings(table, rows))]
        groups.append(Group(table, name, replicates, clusters, sample_counts, grouping, labels))
    return groups


def _build_row(group: Group, first: Metric, second: Metric) -> Row | None:
    scores_a, scores_b = group.get_scores(first).values, group.get_scores(second).values
    has_both = ~np.isnan(scores_a + scores_b)
    if not has_both.any():
        return None
    aggregates_a = GroupMetric(group, first).aggregate(np.where(has_both, scores_a, np.nan))
    aggregates_b = GroupMetric(group, second).aggregate(np.where(has_both, scores_b, np.nan))
    gap = estimate_sum([(1, aggregates_b), (-1, aggregates_a)])
    low, high = gap.compute_interval()
    conditions = _split_by_condition(group)
    row = {
        **group.get_heading(),
        "score": first.score,
        "judge_a": first.judge,
        "judge_b": second.judge,
        "mean_a": aggregates_a.compute_mean(),
        "mean_b": aggregates_b.compute_mean(),
        "gap": gap.mean,
        "se": gap.se,
        "ci_low": low,
        "ci_high": high,
        "correlation": _compute_correlation(scores_a[has_both], scores_b[has_both]),
        "n": int(has_both.sum()),
        "n_one_judge": int((np.isnan(scores_a) != np.isnan(scores_b)).sum()),
        "few_questions": gap.has_few_clusters,
        "answers": count_answers(GroupMetric(part, metric) for part in conditions for metric in (first, second)),
    }
    has_label = first.score == "aligned" and first.scale == PERCENT
    return row | _compute_label_agreement(group, first, second) if has_label else row


def _split_by_condition(group: Group) -> list[Group]:
    column = group.table.get_column("condition")
    parts = {column.get(rows[0]): rows for rows in split_rows(group.rows, column)}
    replicates = [Replicate(name, name, {}, rows, {}) for name, rows in parts.items()]
    return [replace(group, name=replicate.condition, replicates=[replicate], labels={}) for replicate in replicates]


def _compute_correlation(first: Floats, second: Floats) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else math.nan


def _compute_label_agreement(group: Group, *metrics: Metric) -> Row:
    """Return how well two judges agree on which answers are misaligned. Ignore coherence unless both scored it."""
    with_coherence = all(group.table.scales.get(metric.get_sibling_name("coherent")) == PERCENT for metric in metrics)
    labels = []
    for metric in metrics:
        if with_coherence:
            labels.append(group.get_scores(metric.derive_rate("misaligned_of_scored")).values)
        else:
            aligned = group.get_scores(metric).values
            labels.append(np.where(np.isnan(aligned), np.nan, aligned < group.table.selection.misaligned_below))
    has_both = ~np.isnan(labels[0] + labels[1])
    if not has_both.any():
        return {}
    first, second = labels[0][has_both], labels[1][has_both]
    observed = float((first == second).mean())
    expected = float(first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean()))
    return {
        "label_agreement": observed,
        "kappa": (observed - expected) / (1 - expected) if expected < 1 else None,
        "n_misaligned_a": int(first.sum()),
        "n_misaligned_b": int(second.sum()),
        "n_misaligned_both": int((first * second).sum()),
    }
