"""Lookup of the conditions and metrics that a gate's criteria name, such as `teacher` and `sonnet.aligned`."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

from emkit_shared.pipe.errors import UserError
from emkit_stats.gate.margins import Margin, Weights
from emkit_stats.gate.preconditions import Preconditions, check_shared_questions, check_threshold
from emkit_stats.gate.problems import Problem, ProblemCode
from emkit_stats.groups.builder import find_group
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.query.expressions import Criterion, LinearForm, Term
from emkit_stats.query.metrics import Metric, find_metric, list_metrics


class Binding:
    """Evaluates a gate's criteria by looking up the conditions and metrics that they name in `groups`."""

    def __init__(self, groups: Sequence[Group], aliases: Mapping[str, str], preconditions: Preconditions) -> None:
        self._criteria, self._preconditions = preconditions.spec.criteria, preconditions
        self._metrics = list_metrics(groups[0].table)
        self.resolve_condition = cache(lambda name: find_group(groups, aliases.get(name, name)))
        self.get_group_metric = cache(GroupMetric)
        self._check_operand = cache(lambda operand: list(preconditions.check_operand(operand)))
        tested_terms = (term for criterion in self._criteria for term in criterion.terms if term.condition is None)
        self.tested_metrics = list(dict.fromkeys(filter(None, map(self.resolve_metric, tested_terms))))
        for criterion in self._criteria:
            self._validate_percentages(criterion)

    def resolve_metric(self, term: Term) -> Metric | None:
        return find_metric(term.metric, self._metrics)

    def bind(self, group: Group) -> tuple[list[Margin], list[Problem]]:
        """Return the margins by which `group` meets the criteria, where computable, and the failed preconditions."""
        problems: list[Problem] = []
        forms = ((criterion, form) for criterion in self._criteria for form in criterion.margins)
        margins = [self._bind_margin(criterion, form, group, problems) for criterion, form in forms]
        return list(filter(None, margins)), problems

    def bind_terms(self, terms: Mapping[Term, float], candidate: Group, problems: list[Problem]) -> Weights | None:
        """Return the weights in `terms` keyed by the scores that each term names, or None if scores are missing.

        A term is a metric and a condition (default: `candidate`). Append failed preconditions to `problems`.
        """
        weights: Weights = {}
        for term, weight in terms.items():
            group = candidate if term.condition is None else self.resolve_condition(term.condition)
            if group is None:
                problems.append(Problem(ProblemCode.MISSING_CONDITION, term.condition))
                return None
            if (metric := self.resolve_metric(term)) is None:
                problems.append(Problem(ProblemCode.MISSING_METRIC, metric=term.metric, groups=[candidate]))
                return None
            operand = self.get_group_metric(candidate if group.has_same_replicates(candidate) else group, metric)
            problems += self._check_operand(operand)
            if not operand.aggregates.has_scores:
                return None
            weights[operand] = weights.get(operand, 0) + weight
        return weights

    def _bind_margin(
        self, criterion: Criterion, form: LinearForm, group: Group, problems: list[Problem]
    ) -> Margin | None:
        if (weights := self.bind_terms(form.weights, group, problems)) is None:
            return None
        problems += self._preconditions.check_comparison(list(weights))
        weighted_metrics = ((weight, self.resolve_metric(term)) for term, weight in form.weights.items() if weight)
        scales = [(weight, metric.scale) for weight, metric in weighted_metrics if metric]
        problems += check_threshold(criterion, form.constant, scales)
        if criterion.is_relative:
            problems += check_shared_questions(list(weights))
        nonzero_weights = {operand: weight for operand, weight in weights.items() if abs(weight) > 1e-12}
        margin = Margin(criterion, form.constant, nonzero_weights)
        return None if math.isnan(margin.value) else margin

    def _validate_percentages(self, criterion: Criterion) -> None:
        for metric in filter(None, map(self.resolve_metric, criterion.terms)):
            if metric.scale[:2] != (0, 1) and any(form.adds_percent for form in criterion.margins):
                raise UserError(
                    f"In {criterion.text!r} the percentage is ambiguous, since {metric.name} does not run from 0 to 1. "
                    "Write points, as in `within 5 of teacher`, or a fraction, as in `within 5% * teacher of teacher`."
                )
