"""`stats gate`: the output row for each group's verdict, with its robustness checks."""

from operator import attrgetter

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.analyses.problem_messages import build_problem_rows
from emkit_stats.gate.evaluation import CANDIDATE, Gate
from emkit_stats.gate.margins import Margin, find_influential_units, is_robust, list_operands
from emkit_stats.groups.builder import require_group
from emkit_stats.groups.caveats import BASE, describe_differences, list_unreplicated
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric, count_answers
from emkit_stats.query.expressions import Criterion

LEAVE_OUT_FIELDS = ("question", "judge", "seed", "panel")


def evaluate_gate(gate: Gate, only: list[str]) -> tuple[list[Row], str | None]:
    """Return a verdict row for each condition in `only` (default: all), and the worst verdict among them.

    With an empty `only`, the worst verdict excludes the base and the conditions that criteria compare with, such as the
    teacher. The worst verdict is None if no condition was tested.
    """
    groups = [require_group(gate.evaluated_groups, name) for name in only] or gate.evaluated_groups
    rows = [build_verdict_row(gate, group) for group in groups]
    verdicts = [row["verdict"] for row in rows if only or row["role"] == CANDIDATE]
    return rows, next((verdict for verdict in ("fail", "indeterminate", "pass") if verdict in verdicts), None)


def build_verdict_row(gate: Gate, group: Group) -> Row:
    margins, verdict = gate.get_margins(group), gate.get_verdict(group)
    problems = build_problem_rows(gate.find_problems(group))
    tested = [gate.binding.get_group_metric(group, metric) for metric in gate.binding.tested_metrics]
    operands = [*tested, *list_operands(margins)]
    compared_groups = list(dict.fromkeys([group, *(operand.group for operand in operands)]))
    flipped_by, checks = {}, None
    if verdict in ("pass", "fail"):
        flipped_by = {by: units for by in LEAVE_OUT_FIELDS if (units := find_influential_units(margins, by))}
        checks = {
            "interval": is_robust(verdict == "pass", margins, attrgetter("interval")),
            "leave_one_out": not flipped_by,
            "missing_scores": is_robust(verdict == "pass", margins, attrgetter("extremes")),
        }
    criteria = [_build_criterion_row(criterion, margins) for criterion in gate.spec.criteria]
    return {
        **group.get_heading(),
        "verdict": verdict,
        "role": gate.get_role(group),
        "robust": checks is not None and all(checks.values()),
        "margins": {row["criterion"]: row["margin"] for row in criteria},
        "reasons": [problem["message"] for problem in problems],
        "problems": problems,
        "holds_across": checks,
        "flipped_by": flipped_by,
        "criteria": criteria,
        "base_fails": gate.base_fails,
        "few_questions": any(margin.estimate.has_few_clusters for margin in margins if margin.estimate),
        "n_seeds": len(group.replicates),
        "unreplicated": list_unreplicated(compared_groups, gate.base.name if gate.base else BASE),
        "n_refused": max((operand.counts["n_refused"] for operand in _get_unfiltered(gate, tested)), default=0),
        "answers": count_answers(_get_unfiltered(gate, operands)),
        "confounds": describe_differences(compared_groups),
        "overlaps": [text for origin in gate.unfiltered.find_origins(group) for text in origin.describe_overlaps()],
        "spec": gate.spec.name,
        "spec_hash": gate.spec.sha256,
        "historical": gate.spec.historical,
        **group.get_provenance(),
    }


def _get_unfiltered(gate: Gate, operands: list[GroupMetric]) -> list[GroupMetric]:
    """Return `operands` recomputed on all input rows, including the rows that `--where` excludes."""
    pairs = ((origin, operand.metric) for operand in operands for origin in gate.unfiltered.find_origins(operand.group))
    return [gate.binding.get_group_metric(origin, metric) for origin, metric in pairs]


def _build_criterion_row(criterion: Criterion, all_margins: list[Margin]) -> Row:
    """Return whether and by what margin `criterion` holds, as a row. Its values are None if scores are missing."""
    margins = [margin for margin in all_margins if margin.criterion is criterion]
    if len(margins) < len(criterion.margins):
        return {"criterion": criterion.text, **dict.fromkeys(("holds", "margin", "ci_low", "ci_high", "worst_case"))}
    smallest = min(margins, key=attrgetter("value"))
    return {
        "criterion": criterion.text,
        "holds": smallest.is_satisfied(),
        "margin": smallest.value,
        "ci_low": min(margin.interval[0] for margin in margins),
        "ci_high": min(margin.interval[1] for margin in margins),
        "worst_case": min(margin.extremes[0] for margin in margins),
    }
