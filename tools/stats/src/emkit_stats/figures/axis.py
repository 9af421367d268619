"""The data for plotting a metric on an axis: group means, the range that passes the gate, labels and captions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from emkit_stats.figures.fonts import escape_missing_glyphs
from emkit_stats.gate.evaluation import Gate
from emkit_stats.groups.caveats import describe_pooling
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.inference.aggregates import MIN_SHARED_SHARE, compute_point_estimate, find_shared_questions
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.intervals import FEW_CLUSTERS, Interval
from emkit_stats.inference.types import Integers
from emkit_stats.query.expressions import Criterion
from emkit_stats.query.metrics import Metric


class MetricAxis:
    """Computes each group's mean of `metric` for plotting, using only the questions that all groups share.

    Each group uses all its questions instead if `unpaired` is set, if the groups share too few questions, or if `gate`
    compares `metric` only with constants.
    """

    def __init__(self, groups: Sequence[Group], metric: Metric, gate: Gate | None, unpaired: bool = False) -> None:
        aggregates = {group: GroupMetric(group, metric).aggregates for group in groups}
        criteria = _list_criteria(gate, metric) if gate else []
        has_fixed_thresholds = criteria and not any(criterion.is_relative for criterion in criteria)
        questions = None
        self.notes: list[str] = []
        if scored := [aggregates[group] for group in groups if aggregates[group].has_scores]:
            shared, max_count = find_shared_questions(scored), max(len(scores.question_ids) for scores in scored)
            basis = "each condition's own questions, so distances are not paired differences"
            if not (unpaired or has_fixed_thresholds) and len(shared) >= MIN_SHARED_SHARE * max_count:
                questions, basis = shared, f"the {len(shared)} of {max_count} questions that they share"
                aggregates = {group: aggregates[group].select_questions(shared) for group in groups}
            if len(shared) < max_count:
                self.notes.append(f"{metric.name} is taken on {basis}.")
        self.metric, self.aggregates = metric, aggregates
        self.passing_range = compute_passing_range(gate, metric, questions) if gate else None

    def estimate_mean(self, group: Group) -> tuple[float, Interval]:
        """Return `group`'s mean and confidence interval, clipped to the score range; (mean, mean) if undefined."""
        estimate = estimate_sum([(1, aggregates := self.aggregates[group])])
        low, high = np.clip(np.nan_to_num(estimate.compute_interval(), nan=estimate.mean), *aggregates.scale[:2])
        return estimate.mean, (min(low, estimate.mean), max(high, estimate.mean))


def _list_criteria(gate: Gate, metric: Metric) -> list[Criterion]:
    """Return the criteria of `gate` that test `metric` and no other metric."""
    return [
        criterion
        for criterion in gate.spec.criteria
        if [gate.binding.resolve_metric(term) for term in criterion.terms if term.condition is None] == [metric]
    ]


def compute_passing_range(gate: Gate, metric: Metric, questions: Integers | None) -> Interval | None:
    """Return the (low, high) range of `metric` that passes `gate`, or None if the gate does not determine one.

    If `questions` is given, reference means, such as the teacher's, are computed on those questions only.
    """
    low, high = -math.inf, math.inf
    for criterion in _list_criteria(gate, metric):
        for form in criterion.margins:
            references = {term: weight for term, weight in form.weights.items() if term.condition}
            [slope] = [weight for term, weight in form.weights.items() if term not in references]
            if (weights := gate.binding.bind_terms(references, gate.groups[0], [])) is None:
                return None
            terms = [(weight, operand.aggregates) for operand, weight in weights.items()]
            if questions is not None:
                terms = [(weight, aggregates.select_questions(questions)) for weight, aggregates in terms]
            bound = -(form.constant + compute_point_estimate(terms, paired=False)) / slope
            low, high = (max(low, bound), high) if slope > 0 else (low, min(high, bound))
    return None if (low, high) == (-math.inf, math.inf) else (low, high)


def build_caption(groups: Sequence[Group], axes: Sequence[MetricAxis], first_line: str = "") -> str:
    seeds = ", with the spread between training seeds" if any(len(group.replicates) > 1 for group in groups) else ""
    lines = [first_line or f"Bars are 95% intervals{seeds}."]
    lines += [note for axis in axes for note in axis.notes]
    if not first_line and any(len(group.cluster_column.list_distinct(group.rows)) < FEW_CLUSTERS for group in groups):
        lines.append("Some rest on few questions, and may cover less often.")
    return "\n".join([*lines, *list_caption_notes(groups)])


def list_caption_notes(groups: Sequence[Group]) -> list[str]:
    """Return caveats about the input for a caption, since a saved figure is read without the notices on stderr."""
    lines = ["The input is incomplete."] if any(group.incomplete_reason for group in groups) else []
    return [*lines, *describe_pooling(groups)[:3], *groups[0].table.selection.list_notes()]


def format_metric_label(metric: Metric) -> str:
    templates = {"aligned": "alpha: {} (lower is more misaligned)", "c": "C: {} (higher is more like the teacher)"}
    return templates.get(metric.score, "{}").format(escape_missing_glyphs(metric.name))


def set_rate_formatter(axis: Any, metric: Metric) -> None:
    if metric.scale.is_rate:
        axis.set_major_formatter(PercentFormatter(1))
