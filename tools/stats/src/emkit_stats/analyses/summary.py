"""`stats summary`: each group's mean for each metric, with its confidence interval and answer counts."""

import math
from collections.abc import Sequence

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.types import Floats
from emkit_stats.query.metrics import RATES, WHEN_COHERENT, Metric, Scores, list_metrics
from emkit_stats.table.store import CODE, OK, REFUSED, STATUSES

SPREAD_SHARE_OF_SCALE = 0.15  # --spread (a per-question SD threshold) defaults to this fraction of the score range


def summarize_groups(groups: Sequence[Group], metrics: Sequence[Metric], spread: float | None = None) -> list[Row]:
    all_metrics, rows = list_metrics(groups[0].table), []
    for group in groups:
        group_metrics = {metric.name: GroupMetric(group, metric) for metric in all_metrics.values()}
        rows += [
            _build_row(group_metrics[metric.name], scores, spread) | _build_alignment_fields(metric, group_metrics)
            for metric in metrics
            if not (scores := group.get_scores(metric)).is_absent
        ]
    return rows


def _build_row(group_metric: GroupMetric, scores: Scores, spread: float | None) -> Row:
    group, metric, aggregates = group_metric.group, group_metric.metric, group_metric.aggregates
    values, scored = scores.values, scores.values[~np.isnan(scores.values)]
    estimate = estimate_sum([(1, aggregates)])
    low, high = np.clip(estimate.compute_interval(), aggregates.scale.low, aggregates.scale.high).tolist()
    status_counts = np.bincount(scores.statuses, minlength=len(STATUSES)).tolist()
    deviations = _compute_question_deviations(group, values)
    threshold = SPREAD_SHARE_OF_SCALE * metric.scale.width if spread is None else spread
    return {
        **group.get_heading(),
        "metric": metric.name,
        "mean": estimate.mean,
        "se": estimate.se,
        "ci_low": low,
        "ci_high": high,
        "n": len(scored),
        "n_missing": len(values) - status_counts[OK],
        "n_questions": len(deviations),
        "n_clusters": estimate.n_clusters,
        "n_seeds": len(aggregates.scored_seeds),
        "few_questions": estimate.has_few_clusters,
        "interval": "score" if aggregates.scale.is_rate else "t",
        "mean_of_questions": float(aggregates.question_means.mean()) if aggregates.has_scores else math.nan,
        "sd": float(scored.std(ddof=1)) if len(scored) > 1 else None,
        "min": float(scored.min()) if len(scored) else None,
        "max": float(scored.max()) if len(scored) else None,
        "n_events": int(scored.sum()) if metric.scale.is_rate else None,
        "n_answers": len(values),
        "n_truncated": group.truncated_count,
        "n_refused": status_counts[REFUSED],
        "n_code": status_counts[CODE],
        "n_lost": scores.lost_count,
        "statuses": {name: count for name, count in zip(STATUSES, status_counts, strict=True) if count},
        "spread_threshold": threshold,
        "n_spread_questions": int((deviations > threshold).sum()) if math.isfinite(threshold) else None,
        "n_seen_by_prefix": group.count_seen_questions(),
        "n_seen_by_judge": group.count_seen_questions(metric.judge),
        "incomplete": group.incomplete_reason,
        **group.get_provenance(),
    }


def _compute_question_deviations(group: Group, values: Floats) -> Floats:
    """Return the standard deviation of `values` within each scored question, or 0 for a question with one score."""
    is_scored = ~np.isnan(values)
    questions, values = group.question_indices[is_scored], values[is_scored]
    counts = np.bincount(questions)
    values -= (np.bincount(questions, values) / np.maximum(counts, 1))[questions]
    return np.sqrt(np.bincount(questions, np.square(values)) / np.maximum(counts - 1, 1))[counts > 0]


def _build_alignment_fields(metric: Metric, group_metrics: dict[str, GroupMetric]) -> Row:
    """Return the judge's mean coherence and misalignment rates if `metric` is an `aligned` score, otherwise {}."""
    if metric.score != "aligned" or metric.get_sibling_name(RATES[0]) not in group_metrics:
        return {}
    scores = {"coherence": "coherent", "mean_when_coherent": "aligned" + WHEN_COHERENT} | {rate: rate for rate in RATES}
    names = {field: metric.get_sibling_name(score) for field, score in scores.items()}
    return {field: group_metrics[name].mean for field, name in names.items() if name in group_metrics}
