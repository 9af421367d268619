"""Leave-one-out estimates: recomputing a weighted sum of means without each question, seed or panel in turn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.inference.aggregates import ScoreAggregates, compute_point_estimate, select_shared_questions
from emkit_stats.inference.types import Floats
from emkit_stats.table.formatting import format_value

# The result of a leave-one-out analysis: the omitted units (questions, seeds or panels), and the estimate without each
# unit. A unit is skipped if it holds all of the scores or none of them.
JackknifeSums = tuple[list[Any], Floats]
WeightedMetrics = Sequence[tuple[float, GroupMetric]]


def compute_jackknife_sums(terms: WeightedMetrics, paired: bool, by: str, training_seeds: bool) -> JackknifeSums:
    """Return each value of the field `by`, and the weighted sum of the means in `terms` without that value's rows.

    `by="question"` omits clusters. `by="seed"` omits training seeds if `training_seeds`, else sampling seeds. If
    `paired`, only the questions that all `terms` share are used.
    """
    if by == "seed" and training_seeds:
        return _drop_training_seeds(terms, paired)
    group = terms[0][1].group
    column = group.cluster_column if by == "question" else group.table.get_column(by)
    bin_terms = [(weight, item.aggregates if by == "question" else item.aggregate_by(by)) for weight, item in terms]
    bin_terms = list(select_shared_questions(bin_terms)) if paired else bin_terms
    units = np.unique(np.concatenate([bins.clusters[bins.counts > 0] for _, bins in bin_terms]))
    sums, is_removable = np.zeros(len(units)), np.zeros(len(units), bool)
    for weight, bins in bin_terms:
        is_scored = bins.counts > 0
        indices = units.searchsorted(bins.clusters[is_scored])
        totals, counts = (
            np.bincount(indices, (bins.weights * values)[is_scored], len(units)) for values in (bins.sums, bins.counts)
        )
        if np.count_nonzero(counts) > 1:
            sums += weight * (totals.sum() - totals) / (counts.sum() - counts)
            is_removable |= counts > 0
        else:
            sums += weight * bins.compute_mean()
    return [column.values[code] for code in units[is_removable].tolist()], sums[is_removable]


def _drop_training_seeds(terms: WeightedMetrics, paired: bool) -> JackknifeSums:
    """Return the training seeds, and the estimate without each. Omitting a seed may change the shared questions."""
    seeds = {
        format_value(seed := metric.group.replicates[index].seed): seed
        for _, metric in terms
        if len(metric.aggregates.scored_seeds) > 1
        for index in metric.aggregates.scored_seeds
    }
    sums = {
        name: compute_point_estimate([(weight, _drop_seed(metric, name)) for weight, metric in terms], paired)
        for name in seeds
    }
    names = [name for name in seeds if not math.isnan(sums[name])]
    return [seeds[name] for name in names], np.array([sums[name] for name in names])


def _drop_seed(metric: GroupMetric, seed_name: str) -> ScoreAggregates:
    is_other = np.array([format_value(replicate.seed) != seed_name for replicate in metric.group.replicates])
    remaining = metric.aggregates.select(is_other[metric.aggregates.seeds])
    return remaining if remaining.has_scores else metric.aggregates
