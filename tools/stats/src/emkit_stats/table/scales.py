"""Determining each metric's scale (its range), as declared in the judge's verdicts or inferred from name and values."""

import math
from typing import Any

import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.rows import schema
from emkit_shared.rows.formats.score_columns import STANDARD_SCORES
from emkit_stats.inference.types import PERCENT, PROBABILITY, RATE, UNBOUNDED, Scale
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import OK, Table

MAX_SCORE = 1e100
# Assume that a non-emkit file's `aligned` and `coherent` scores range from 0 to 100 only if one exceeds this value.
MAX_SHORT_SCALE = 10


def assign_scales(table: Table) -> None:
    """Store each metric's score range in `table.scales`. Record out-of-range scores in `table.score_errors`."""
    for metric in table.scores:
        try:
            table.scales[metric] = _resolve_scale(table, metric)
        except UserError as error:
            table.scales[metric] = PERCENT
            table.score_errors.setdefault(metric, str(error))


def _resolve_scale(table: Table, metric: str) -> Scale:
    values = table.scores[metric]
    declared = table.scales.get(metric) or _get_declared_scale(table, metric)
    is_standard = metric.rpartition(".")[2] in STANDARD_SCORES
    low, high, is_rate = declared or (PERCENT if is_standard else Scale(-MAX_SCORE, MAX_SCORE))
    is_invalid = (values < low) | (values > high) | (is_rate and (values > 0) & (values < 1))
    for row in np.flatnonzero(is_invalid)[:1]:
        allowed = "neither 0 nor 1" if is_rate else f"outside {low:g} to {high:g}"
        remedy = "Leave a missing score null or empty."
        raise UserError(f"{table.get_location(row)}: {metric} is {values[row]:g}, {allowed}. {remedy}")
    return declared or _infer_scale(table, metric)


def _get_declared_scale(table: Table, metric: str) -> Scale | None:
    judge, _, score = metric.rpartition(".")
    verdicts = table.verdicts.get(judge)
    if verdicts is None or not any(verdict and verdict.get("scales") for verdict in verdicts.values):
        return None
    declared = verdicts.map(lambda verdict: (verdict or {}).get("scales", {}).get(score))
    scored = np.flatnonzero(table.statuses[metric] == OK)
    rows = scored[np.unique(declared.codes[scored], return_index=True)[1]]
    scales = {_parse_scale(declared.get(row), table.get_location(row)): row for row in rows}
    if len({scale or PERCENT for scale in scales}) > 1:
        examples = " and ".join(
            f"{format_value(declared.get(row) or [0, 100])} at {table.get_location(row)}" for row in scales.values()
        )
        raise UserError(f"{metric} has different scales: {examples}. Give the judges or scores other names.")
    return next(filter(None, scales), None)


def _parse_scale(declared: Any, location: str) -> Scale | None:
    if declared is None or declared == schema.RATE:
        return declared and RATE
    if isinstance(declared, str) or len(declared) != 2 or not -MAX_SCORE < declared[0] < declared[1] < MAX_SCORE:
        raise UserError(
            f'{location}: invalid scale {format_value(declared)}. In `scales`, write [low, high] or "rate".'
        )
    return Scale(*declared)


def _infer_scale(table: Table, metric: str) -> Scale:
    judge, _, score = metric.rpartition(".")
    values = table.scores[metric]
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if low < 0 or high > 100:
        return UNBOUNDED
    verdicts = [verdict for verdict in getattr(table.verdicts.get(judge), "values", ()) if verdict]
    is_binary = not ((values > 0) & (values != 1)).any()
    if score in (*STANDARD_SCORES, "trait"):
        if math.isnan(high) or any("rubric" in verdict or "model" in verdict for verdict in verdicts):
            return PERCENT
        if is_binary and high == 1 and low == 0:
            return RATE
        # Infer the scale from all of the judge's standard scores: a high `coherent` shows that `aligned` is 0-100 too.
        siblings = [schema.format_metric_name(judge, name) for name in (*STANDARD_SCORES, score)]
        peak = np.fmax.reduce([np.fmax.reduce(table.scores.get(name, values)) for name in siblings])
        return PERCENT if peak > MAX_SHORT_SCALE else UNBOUNDED if peak > 1 else RATE if is_binary else PROBABILITY
    if score == "c" and not high > 1:
        return PROBABILITY
    if any(verdict.get("method") == "projection" for verdict in verdicts):
        return UNBOUNDED
    if any("rubric" in verdict or ("model" in verdict and not is_binary) for verdict in verdicts):
        return PERCENT
    return RATE if is_binary else UNBOUNDED
