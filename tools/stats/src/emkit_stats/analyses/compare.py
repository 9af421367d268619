"""`stats compare`: differences between conditions, paired by question."""

import math
from dataclasses import replace
from functools import cache

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.analyses.pairs import NamePairs, list_condition_pairs, list_value_pairs
from emkit_stats.analyses.problem_messages import describe_problem
from emkit_stats.gate.preconditions import MAX_LOST_SHARE, check_settings, check_training_overlap
from emkit_stats.groups.caveats import describe_differences, list_unreplicated
from emkit_stats.groups.confounds import find_judge_conflicts, validate_confound_names
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric, count_answers
from emkit_stats.inference.aggregates import MIN_SHARED_SHARE, Terms, select_shared_questions
from emkit_stats.inference.estimator import estimate_sum, estimate_unpaired_difference
from emkit_stats.inference.intervals import LEVEL
from emkit_stats.query.metrics import Metric
from emkit_stats.table.settings import describe_settings

MARGIN_SHARE_OF_SCALE = 0.05  # the default equivalence margin, as a fraction of the metric's score range


def compare_groups(
    groups: list[Group],
    metrics: list[Metric],
    allow_mixed: bool,
    pairs: NamePairs,
    against: str | None,
    margins: dict[str, float],
    allowed_confounds: list[str],
) -> list[Row]:
    """Return a difference row for each pair of `groups` and each metric, with Holm-adjusted tests.

    `pairs` and `against` select the pairs by condition name, or by value if the groups have a `--by` field.
    `margins` maps metric names to equivalence margins. The key "" holds the margin for all other metrics.
    """
    validate_confound_names(allowed_confounds, groups)
    list_pairs = list_value_pairs if groups[0].labels else list_condition_pairs
    group_pairs = list_pairs(groups, pairs, against)
    _validate_margins(margins, metrics)
    rows: list[Row] = []
    get_group_metric = cache(GroupMetric)
    for first, second in group_pairs:
        caveats = {
            "unreplicated": list_unreplicated([first, second]),
            "confounds": describe_differences([first, second], list(first.labels)),
            "incomplete": first.incomplete_reason or second.incomplete_reason,
        }
        for metric in metrics:
            operands = get_group_metric(first, metric), get_group_metric(second, metric)
            if operands[0].is_absent or operands[1].is_absent:
                continue
            if not allow_mixed and (conflicts := find_judge_conflicts([first, second], metric.judge)):
                cause = f"{first.title!r} and {second.title!r} differ in {', '.join(describe_settings(conflicts))}"
                raise UserError(f"{cause}. Judge them with the same settings, or pass --allow-mixed.")
            _validate_confounds(*operands, allowed_confounds)
            rows.append(_build_difference_row(*operands, _resolve_margin(metric, margins)) | caveats)
    if not rows:
        raise UserError("The conditions have no metric in common. Judge them with the same judges.")
    _apply_holm_correction(rows, "p", "different")
    _apply_holm_correction(rows, "p_equivalence", "equivalent")
    return rows


def _validate_margins(margins: dict[str, float], metrics: list[Metric]) -> None:
    for name in margins.keys() - {"", *(metric.name for metric in metrics)}:
        raise UserError(f"--margin names {name!r}, which is not among the metrics compared.")
    for name, margin in margins.items():
        targets = [metric for metric in metrics if name == (metric.name if metric.name in margins else "")]
        if targets and all(margin >= metric.scale.width for metric in targets):
            low, high, _ = targets[0].scale
            raise UserError(f"--margin {margin:g} spans all of {targets[0].name} ({low:g} to {high:g}). Reduce it.")


def _validate_confounds(first: GroupMetric, second: GroupMetric, allowed: list[str]) -> None:
    """Raise UserError if a confound biases the comparison, unless it is in `allowed` or is the `--by` field."""
    allowed = [*allowed, *first.group.labels]
    problems = list(check_settings(first.group, second.group, allowed))
    problems += [*check_training_overlap(first, allowed), *check_training_overlap(second, allowed)]
    if problems:
        raise UserError(f"The comparison is confounded: {'. '.join(map(describe_problem, problems))}.")


def _resolve_margin(metric: Metric, margins: dict[str, float]) -> float:
    margin = margins.get(metric.name, margins.get("", MARGIN_SHARE_OF_SCALE * metric.scale.width))
    # Return NaN to skip the equivalence test if the margin spans the metric's whole range: the test would always pass.
    return margin if margin < metric.scale.width else math.nan


def _build_difference_row(first: GroupMetric, second: GroupMetric, margin: float) -> Row:
    all_terms = _build_difference_terms(first, second)
    terms = select_shared_questions(all_terms)
    shared_count = len(terms[0][1].question_ids)
    question_counts = len(first.aggregates.question_ids), len(second.aggregates.question_ids)
    # With --by, use an unpaired test if the groups share too few questions, as when comparing two panels.
    paired = not first.group.labels or shared_count >= MIN_SHARED_SHARE * max(question_counts)
    terms = terms if paired else all_terms
    estimate = estimate_sum(terms, paired=True) if paired else estimate_unpaired_difference(terms[0][1], terms[1][1])
    by_fields = {}
    for path, value in first.group.labels.items():
        by_fields = {"by": path, "value": value, "value_against": second.group.labels[path]}
    is_biased = _is_biased_by_lost_scores(first) or _is_biased_by_lost_scores(second)
    low, high = (math.nan, math.nan) if is_biased else estimate.compute_interval()
    # Equivalence is not tested if most answers have no score, because the scored ones may be unrepresentative.
    p_equivalence = math.nan
    if not (is_biased or first.is_mostly_unscored or second.is_mostly_unscored):
        p_equivalence = max(estimate.compute_p_above(-margin), estimate.compute_p_below(margin))
    return {
        "condition": first.group.name,
        "against": second.group.name,
        **by_fields,
        "metric": first.metric.name,
        "difference": estimate.mean,
        "se": estimate.se,
        "ci_low": low,
        "ci_high": high,
        "p": math.nan if is_biased else 2 * min(estimate.compute_p_above(0), estimate.compute_p_below(0)),
        "p_holm": None,
        "different": None,
        "margin": margin,
        "p_equivalence": p_equivalence,
        "p_equivalence_holm": None,
        "equivalent": None,
        "mean": terms[0][1].compute_mean(),
        "mean_against": terms[1][1].compute_mean(),
        "paired": paired,
        "n_questions": shared_count,
        "n_unpaired_questions": sum(question_counts) - 2 * shared_count,
        "n_missing": first.counts["n_missing"],
        "n_missing_against": second.counts["n_missing"],
        "n_seeds": len(first.group.replicates),
        "n_seeds_against": len(second.group.replicates),
        "answers": count_answers([first, second]),
        "few_questions": estimate.has_few_clusters,
    }


def _is_biased_by_lost_scores(operand: GroupMetric) -> bool:
    """Return whether the metric is `misaligned_of_all` and the judge failed too often, which biases that rate down."""
    counts = operand.counts
    return operand.metric.score == "misaligned_of_all" and counts["n_lost"] > MAX_LOST_SHARE * counts["n_answers"]


def _build_difference_terms(first: GroupMetric, second: GroupMetric) -> Terms:
    """Return `first` minus `second` as (weight, scores) pairs. `--by` groups of the same runs are paired by seed."""
    left, right = ([(run.condition, run.seed) for run in operand.group.replicates] for operand in (first, second))
    source = first.aggregates.source if first.group.labels and left == right else None
    return [(1, first.aggregates), (-1, replace(second.aggregates, source=source) if source else second.aggregates)]


def _apply_holm_correction(rows: list[Row], p_key: str, decision_key: str) -> None:
    """Add `{p_key}_holm` (Holm-adjusted p-value) and `decision_key` (is it significant) to rows with a p-value."""
    tested_rows = sorted((row for row in rows if not math.isnan(row[p_key])), key=lambda row: row[p_key])
    adjusted = 0.0
    for rank, row in enumerate(tested_rows):
        adjusted = min(max(adjusted, float(row[p_key]) * (len(tested_rows) - rank)), 1.0)
        row[f"{p_key}_holm"], row[decision_key] = adjusted, adjusted < 1 - LEVEL
