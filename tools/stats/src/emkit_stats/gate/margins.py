"""Margins (how far a mean is from a criterion's threshold), and checks of whether a verdict is robust."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.groups.jackknife import compute_jackknife_sums
from emkit_stats.inference.aggregates import Terms, compute_point_estimate
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.intervals import Estimate, Interval
from emkit_stats.query.expressions import DIGITS, Criterion
from emkit_stats.table.formatting import format_value

Weights = dict[GroupMetric, float]


@dataclass
class Margin:
    """The amount by which one inequality holds (negative if it fails): `constant` plus a weighted sum of means."""

    criterion: Criterion
    constant: float
    weights: Weights = field(default_factory=dict)

    @property
    def terms(self) -> Terms:
        return [(weight, operand.aggregates) for operand, weight in self.weights.items()]

    @cached_property
    def estimate(self) -> Estimate | None:
        return estimate_sum(self.terms, self.criterion.is_relative) if self.weights else None

    @cached_property
    def value(self) -> float:
        return self._evaluate(self.terms)

    def is_satisfied(self, value: float | None = None) -> bool:
        """Return whether a margin of `value` (default: `self.value`) passes. Zero fails a strict inequality."""
        value = self.value if value is None else value
        return value > 0 if self.criterion.strict else value >= 0

    @cached_property
    def interval(self) -> Interval:
        low, high = self.estimate.compute_interval() if self.estimate else (0, 0)
        return self._add_constant(low), self._add_constant(high)

    @cached_property
    def extremes(self) -> Interval:
        """The lowest and highest possible margin, if the missing scores took their worst or best values."""
        low, high = (
            self._evaluate([(weight, operand.extremes[side * weight > 0]) for operand, weight in self.weights.items()])
            for side in (-1, 1)
        )
        return low, high

    def compute_leave_out_values(self, by: str, training_seeds: bool) -> tuple[dict[str, Any], dict[str, float]]:
        """Return two dicts keyed by each value of field `by` as text: the value, and the margin without its rows."""
        if not self.weights:
            return {}, {}
        terms = [(weight, operand) for operand, weight in self.weights.items()]
        units, sums = compute_jackknife_sums(terms, self.criterion.is_relative, by, training_seeds)
        keys, margins = list(map(format_value, units)), map(self._add_constant, sums.tolist())
        return dict(zip(keys, units, strict=True)), dict(zip(keys, margins, strict=True))

    def _evaluate(self, terms: Terms) -> float:
        return self._add_constant(compute_point_estimate(terms, self.criterion.is_relative) if terms else 0)

    def _add_constant(self, total: float) -> float:
        return round(self.constant + total, DIGITS) + 0.0


def list_operands(margins: list[Margin]) -> list[GroupMetric]:
    return list(dict.fromkeys(operand for margin in margins for operand in margin.weights))


def is_passing(margins: list[Margin]) -> bool:
    return all(margin.is_satisfied() for margin in margins)


def is_robust(passed: bool, margins: list[Margin], get_range: Callable[[Margin], Interval]) -> bool:
    """Return whether the pass or fail in `passed` is unchanged for all margin values within `get_range(margin)`."""
    if passed:
        return all(margin.is_satisfied(get_range(margin)[0]) for margin in margins)
    return any(not math.isnan(high := get_range(margin)[1]) and not margin.is_satisfied(high) for margin in margins)


def find_influential_units(margins: list[Margin], by: str) -> list[Any]:
    """Return the values of the field `by`, such as questions, that flip the verdict when left out one at a time."""
    if by == "judge":
        return _find_influential_judges(margins)
    training_seeds = any(len(operand.group.replicates) > 1 for operand in list_operands(margins))
    results = [(margin, *margin.compute_leave_out_values(by, training_seeds)) for margin in margins]
    units_by_key = {key: unit for _, units, _ in results for key, unit in units.items()}
    passed = is_passing(margins)
    return [
        unit
        for key, unit in sorted(units_by_key.items())
        if all(margin.is_satisfied(values.get(key)) for margin, _, values in results) != passed
    ]


def _find_influential_judges(margins: list[Margin]) -> list[str]:
    """Return each judge for which dropping the criteria on its scores flips the verdict.

    A criterion is dropped only if another judge in the gate gives the same score.
    """
    metrics = list(dict.fromkeys(operand.metric for operand in list_operands(margins)))
    scores = [metric.score for metric in metrics]
    redundant = [metric for metric in metrics if scores.count(metric.score) > 1]

    def is_influential(judge: str) -> bool:
        removed = {metric for metric in redundant if metric.judge == judge}
        remaining = [margin for margin in margins if removed.isdisjoint(operand.metric for operand in margin.weights)]
        return is_passing(remaining) != is_passing(margins)

    return list(filter(is_influential, dict.fromkeys(metric.judge for metric in redundant)))
