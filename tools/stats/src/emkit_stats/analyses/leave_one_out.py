"""`stats loo`: the change in each mean when one question, judge, seed or panel is left out."""

import math
from collections.abc import Sequence
from itertools import combinations, product
from statistics import fmean

import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.gate.evaluation import Gate
from emkit_stats.gate.margins import find_influential_units
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric, count_answers
from emkit_stats.groups.jackknife import JackknifeSums, compute_jackknife_sums
from emkit_stats.inference.aggregates import compute_point_estimate
from emkit_stats.inference.types import Scale
from emkit_stats.query.metrics import Metric
from emkit_stats.table.formatting import format_value


def compute_leave_one_out(groups: Sequence[Group], metrics: Sequence[Metric], by: str, gate: Gate | None) -> list[Row]:
    if by not in ("question", "judge", "seed"):
        groups[0].table.require_column(by)
    rows = _drop_judges(groups, metrics) if by == "judge" else _drop_units(groups, metrics, by)
    if gate is None:
        return rows
    outcomes = {}
    for group in groups:
        verdict = gate.get_verdict(group)
        flipped_by = find_influential_units(gate.get_margins(group), by) if verdict in ("pass", "fail") else None
        outcomes[group.name] = {"verdict": verdict, "flipped_by": flipped_by, "spec_hash": gate.spec.sha256}
    return [row | outcomes[row["condition"]] for row in rows]


def _drop_units(groups: Sequence[Group], metrics: Sequence[Metric], by: str) -> list[Row]:
    rows = []
    for group, metric in product(groups, metrics):
        if not (group_metric := GroupMetric(group, metric)).is_absent:
            jackknife = compute_jackknife_sums([(1, group_metric)], False, by, training_seeds=len(group.replicates) > 1)
            rows.append(_build_row([group_metric], metric.name, by, group_metric.mean, jackknife))
    return rows


def _drop_judges(groups: Sequence[Group], metrics: Sequence[Metric]) -> list[Row]:
    by_score: dict[tuple[str, Scale], list[Metric]] = {}
    for metric in metrics:
        by_score.setdefault((metric.score, metric.scale), []).append(metric)
    comparable = [score_metrics for score_metrics in by_score.values() if len(score_metrics) > 1]
    if not comparable:
        raise UserError("No score has two judges on one scale. Run `judge` with several, as in --judges sonnet,opus.")
    return [row for score_metrics in comparable for row in _build_judge_rows(groups, score_metrics)]


def _build_judge_rows(groups: Sequence[Group], metrics: list[Metric]) -> list[Row]:
    """Return a row per group on how its mean over judges changes without each judge. `metrics` has one per judge."""
    judges, rows = [metric.judge for metric in metrics], []
    operands = {group: [GroupMetric(group, metric) for metric in metrics] for group in groups}
    means = {group: [operand.mean for operand in operands[group]] for group in groups}
    swaps = _find_rank_swaps({group: operands[group] for group in groups if not math.isnan(sum(means[group]))})
    is_order_stable = not any(swaps.values()) if len(swaps) > 1 else None
    for group in groups:
        units = judges if group in swaps else []
        jackknife = units, np.array([np.delete(means[group], index).mean() for index in range(len(units))])
        row = _build_row(operands[group], metrics[0].score, "judge", fmean(means[group]), jackknife)
        judge_means = dict(zip(judges, means[group], strict=True))
        rows.append(row | {"judges": judge_means, "order_survives": is_order_stable, "swaps": swaps.get(group, {})})
    return rows


def _find_rank_swaps(operands: dict[Group, list[GroupMetric]]) -> dict[Group, dict[str, list[str]]]:
    """Return `swaps[group][judge]`: the conditions that swap rank with `group` when `judge` is left out."""
    swaps: dict[Group, dict[str, list[str]]] = {group: {} for group in operands}
    for first, second in combinations(operands, 2):
        gaps = {
            left.metric.judge: compute_point_estimate([(1, left.aggregates), (-1, right.aggregates)], paired=True)
            for left, right in zip(operands[first], operands[second], strict=True)
        }
        for judge, gap in gaps.items():
            if _get_sign(sum(gaps.values()) - gap) != _get_sign(sum(gaps.values())):
                swaps[first].setdefault(judge, []).append(second.name)
                swaps[second].setdefault(judge, []).append(first.name)
    return swaps


def _get_sign(difference: float) -> int:
    return (difference > 1e-9) - (difference < -1e-9)


def _build_row(operands: list[GroupMetric], metric: str, by: str, mean: float, jackknife: JackknifeSums) -> Row:
    group, (labels, values) = operands[0].group, jackknife
    distances = np.abs(values - mean).round(10)
    farthest = np.flatnonzero(distances == distances.max(initial=0)).tolist()
    index = min(farthest, key=lambda index: index if by == "judge" else format_value(labels[index]), default=None)
    return {
        **group.get_heading(),
        "metric": metric,
        "mean": mean,
        "min": float(values.min()) if labels else None,
        "max": float(values.max()) if labels else None,
        "most_influential": None if index is None else labels[index],
        "shift": math.nan if index is None else float(values[index]) - mean,
        "by": by,
        "n_units": len(labels),
        "answers": count_answers(operands),
        "incomplete": group.incomplete_reason,
    }
