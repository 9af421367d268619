"""Checks for input that would make a gate's verdict unreliable, such as missing scores or confounds."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from emkit_stats.gate.margins import Margin
from emkit_stats.gate.problems import Problem, ProblemCode
from emkit_stats.gate.spec import Spec
from emkit_stats.groups.confounds import SEEN_IN_TRAINING, find_judge_conflicts, find_setting_confounds
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import MAX_UNSCORED_SHARE, GroupMetric
from emkit_stats.groups.unfiltered import UnfilteredInput
from emkit_stats.inference.aggregates import MIN_SHARED_SHARE, find_shared_questions
from emkit_stats.inference.types import Mask, Scale
from emkit_stats.query.expressions import Criterion
from emkit_stats.table.store import ABSENT

MAX_LOST_SHARE = 0.1  # the largest fraction of answers that may lack a score because the judge failed


@dataclass(frozen=True)
class Allowances:
    """The preconditions that the user waived with the `--allow-*` options."""

    incomplete: bool = False
    mixed: bool = False
    base_pass: bool = False
    confounds: tuple[str, ...] = ()


@dataclass
class Preconditions:
    spec: Spec
    unfiltered: UnfilteredInput
    allowances: Allowances

    def check_operand(self, operand: GroupMetric) -> Iterator[Problem]:
        """Yield the failed preconditions of one group's metric, checked both with and without the `--where` filter."""
        group = operand.group
        if group.incomplete_reason and not self.allowances.incomplete:
            yield Problem(ProblemCode.INCOMPLETE, group.name, groups=[group])
        origins = [GroupMetric(origin, operand.metric) for origin in self.unfiltered.find_origins(group)]
        score_problems = [problem for origin in origins for problem in self._check_scores(origin)]
        if self.unfiltered.is_filtered:
            score_problems += [problem for origin in origins for problem in self._check_filter(origin.group)]
            score_problems += self._check_scores(operand)
            score_problems += [problem for origin in origins for problem in self._check_filtered_score(origin)]
        yield from score_problems[:1]
        yield from self._check_pinned_judge(group, operand.metric.judge)
        for origin in origins:
            yield from check_training_overlap(origin, self.allowances.confounds)

    def check_comparison(self, operands: Sequence[GroupMetric]) -> Iterator[Problem]:
        """Yield a problem if the groups of `operands` differ in judge or sampling settings, or have rows in common."""
        for metric in () if self.allowances.mixed else dict.fromkeys(operand.metric for operand in operands):
            groups = [operand.group for operand in operands if operand.metric == metric]
            if conflicts := find_judge_conflicts(groups, metric.judge):
                yield Problem(ProblemCode.JUDGES_DIFFER, judge=metric.judge, conflicts=conflicts)
        for first, second in combinations(dict.fromkeys(operand.group for operand in operands), 2):
            if first.has_common_replicate(second) and not first.has_same_replicates(second):
                yield Problem(ProblemCode.SHARED_ROWS, first.name, groups=[first, second])
            yield from check_settings(first, second, self.allowances.confounds)

    def _check_pinned_judge(self, group: Group, judge: str) -> Iterator[Problem]:
        column = group.table.verdicts.get(judge)
        for name, expected in self.spec.judges.get(judge, {}).items():
            for verdict in [None] if column is None else column.list_distinct(group.rows):
                if (actual := (verdict or {}).get(name)) != expected:
                    conflicts = {name: [expected, actual]}
                    yield Problem(ProblemCode.JUDGE_NOT_PINNED, group.name, None, judge, name, conflicts=conflicts)

    def _check_scores(self, operand: GroupMetric) -> Iterator[Problem]:
        """Yield a problem if too many answers have no score, checking the whole group and then each replicate."""
        all_scores, metric_name = operand.group.get_scores(operand.metric), operand.metric.name
        # Count every row except unjudged rows that `--where` excludes by metadata such as `panel`.
        is_counted = self.unfiltered.is_eligible[operand.group.rows] | (all_scores.statuses != ABSENT)
        for name, mask in _iter_row_masks(operand.group):
            scores = all_scores.select_rows(mask & is_counted)
            total = len(scores.values)
            if total and np.isnan(scores.values).all():
                yield Problem(ProblemCode.NO_SCORES, name, metric_name)
            elif scores.lost_count > MAX_LOST_SHARE * total + 1e-9:
                yield Problem(ProblemCode.LOST_SCORES, name, metric_name, count=scores.lost_count, total=total)
            elif scores.lost_count + scores.refused_count > MAX_UNSCORED_SHARE * total:
                yield Problem(ProblemCode.REFUSALS, name, count=scores.refused_count, total=total)

    def _check_filtered_score(self, operand: GroupMetric) -> Iterator[Problem]:
        """Yield a problem if `--where` filters on the score under test and drops scored rows, which biases the mean."""
        group, metric = operand.group, operand.metric
        score = metric.measured_score
        if score in group.table.filtered_scores:
            is_dropped = self.unfiltered.is_eligible[group.rows] & ~self.unfiltered.is_selected[group.rows]
            if count := int((is_dropped & ~np.isnan(group.get_scores(metric).values)).sum()):
                yield Problem(ProblemCode.FILTERED_OUT, group.name, metric.name, count=count, expression=score)

    def _check_filter(self, group: Group) -> Iterator[Problem]:
        """Yield a problem if a `--where` test of answers or scores drops over half of `group` or of a replicate."""
        for name, mask in _iter_row_masks(group):
            eligible_count = int(self.unfiltered.is_eligible[group.rows[mask]].sum())
            dropped_count = eligible_count - int(self.unfiltered.is_selected[group.rows[mask]].sum())
            if dropped_count > MAX_UNSCORED_SHARE * eligible_count:
                yield Problem(ProblemCode.FILTERED_OUT, name, count=dropped_count, total=eligible_count)


def check_settings(first: Group, second: Group, allowed: Collection[str]) -> Iterator[Problem]:
    """Yield a problem for each setting, other than those in `allowed`, that confounds a comparison of the groups."""
    for name, values in find_setting_confounds(first, second, allowed).items():
        yield Problem(ProblemCode.CONFOUND, first.name, setting=name, groups=[first, second], conflicts={name: values})


def check_training_overlap(operand: GroupMetric, allowed: Collection[str]) -> Iterator[Problem]:
    """Yield a problem if the condition or the judge of `operand` was trained on any of the evaluation questions."""
    group = operand.group
    for judge in () if SEEN_IN_TRAINING in allowed else (None, operand.metric.judge):
        if count := group.count_seen_questions(judge):
            condition, total = None if judge else group.name, group.question_count
            yield Problem(ProblemCode.CONFOUND, condition, None, judge, SEEN_IN_TRAINING, count=count, total=total)


def check_shared_questions(operands: Sequence[GroupMetric]) -> Iterator[Problem]:
    """Yield a problem if `operands` have too few scored questions in common for a paired comparison."""
    scored = [operand.aggregates.select(operand.aggregates.counts > 0) for operand in operands]
    count, total = len(find_shared_questions(scored)), max(len(aggregates.question_ids) for aggregates in scored)
    if count < MIN_SHARED_SHARE * total:
        groups = [operand.group for operand in operands]
        yield Problem(ProblemCode.FEW_SHARED_QUESTIONS, groups=groups, count=count, total=total)


def check_threshold(criterion: Criterion, constant: float, scales: Sequence[tuple[float, Scale]]) -> Iterator[Problem]:
    """Yield a problem if `criterion` has the same outcome for all possible scores.

    Its margin is `constant` plus a weighted sum of means. `scales` holds each mean's (weight, score range).
    """
    can_pass, always_passes = (
        Margin(criterion, constant + sum(weight * scale[side * weight > 0] for weight, scale in scales)).is_satisfied()
        for side in (1, -1)
    )
    if scales and (always_passes or not can_pass):
        scale = scales[0][1]
        yield Problem(ProblemCode.THRESHOLD_OUT_OF_RANGE, expression=criterion.text, scale=scale, passes=always_passes)


def _iter_row_masks(group: Group) -> Iterator[tuple[str, Mask]]:
    """Yield the name and row mask of the entire group, and then of each replicate if there are several."""
    yield group.name, np.full(len(group.rows), True)
    has_unique_names = len(group.conditions) == len(group.replicates)
    for index, replicate in enumerate(group.replicates if len(group.replicates) > 1 else ()):
        suffix = "" if has_unique_names else f" at seed {replicate.seed}"
        yield replicate.condition + suffix, group.replicate_indices == index
