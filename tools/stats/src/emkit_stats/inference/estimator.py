"""The estimator of a weighted sum of means, with its standard error over questions and training seeds.

Each mean is a ratio of two weighted sums, so its standard error is computed by the delta method.
"""

import math
from collections.abc import Hashable
from itertools import compress
from typing import NamedTuple

import numpy as np

from emkit_stats.inference.aggregates import ScoreAggregates, Terms, select_shared_questions
from emkit_stats.inference.distributions import compute_t_critical
from emkit_stats.inference.intervals import ABOVE, BELOW, LEVEL, Estimate, Variances
from emkit_stats.inference.rates import Rate, RateEstimate, UnpairedRates, compute_kish_sizes, compute_zero_event_bound
from emkit_stats.inference.types import Floats, Integers

# Use a jackknife interval if Kish's effective number of clusters is below this fraction of their actual number, which
# means that a few clusters dominate the mean. This does not apply to rates.
MIN_EFFECTIVE_CLUSTER_SHARE = 0.5


class _Term(NamedTuple):
    weight: float
    aggregates: ScoreAggregates
    mean: float
    weights: Floats  # the weight of one answer in each bin, normalised to sum to 1 over the scored answers
    clusters: Integers  # for each bin, the index of its cluster among the clusters of all terms

    @property
    def residuals(self) -> Floats:
        """Each bin's contribution to the error of the mean."""
        return self.weights * (self.aggregates.sums - self.mean * self.aggregates.counts)

    @property
    def effective_sizes(self) -> tuple[float, float]:
        return compute_kish_sizes(self.weights, self.aggregates.counts, self.clusters)


def estimate_sum(terms: Terms, paired: bool = False) -> Estimate:
    """Estimate sum(coefficient * mean score) over `terms`. If `paired`, use only the questions common to all terms."""
    terms = select_shared_questions(terms) if paired else terms
    if not all(bins.has_scores for _, bins in terms):
        return Estimate(math.nan, np.zeros(0), 0, [], [])
    clusters = np.unique(np.concatenate([bins.clusters for _, bins in terms]))
    size, by_source = len(clusters), dict[Hashable, list[_Term]]()
    for weight, bins in terms:
        weights = bins.weights / (bins.weights * bins.counts).sum()
        term = _Term(weight, bins, bins.compute_mean(), weights, clusters.searchsorted(bins.clusters))
        by_source.setdefault(bins.source, []).append(term)
    all_terms = [term for source_terms in by_source.values() for term in source_terms]
    mean = sum(term.weight * term.mean for term in all_terms)
    shares = np.array([np.bincount(term.clusters, term.weights * term.aggregates.counts, size) for term in all_terms])
    is_scored = shares.any(0)
    min_clusters = int(np.count_nonzero(shares, axis=1).min())
    term_influences = np.array([np.bincount(term.clusters, term.residuals, size)[is_scored] for term in all_terms])
    coefficients = np.array([term.weight for term in all_terms])
    influences = coefficients @ term_influences
    extras: Variances = []
    between_seeds: Variances = []
    for source_terms in by_source.values():
        if len(influences) > 1 and (variances := _compute_seed_variances(source_terms, size, len(influences))):
            between, extra, dof = variances
            extras.append((extra, dof))
            between_seeds.append((between, dof))
    if all(bins.scale.is_rate for _, bins in terms):
        rates = [rate for source_terms in by_source.values() for rate in _build_rates(source_terms)]
        return RateEstimate(mean, influences, min_clusters, extras, between_seeds, shares.mean(0)[is_scored], rates)
    is_constant = np.abs(term_influences).max(1) <= 1e-12 * np.abs([term.mean for term in all_terms])
    constant_terms = list(compress(all_terms, is_constant))
    jackknife = _compute_jackknife_half_width(coefficients, term_influences, shares[:, is_scored])
    floors = {side: max(_compute_min_half_width(constant_terms, side), jackknife) for side in (BELOW, ABOVE)}
    is_unbounded = any(math.isinf(term.aggregates.scale.width) for term in constant_terms)
    return Estimate(mean, influences, min_clusters, extras, between_seeds, floors=floors, needs_spread=is_unbounded)


def estimate_unpaired_difference(first: ScoreAggregates, second: ScoreAggregates) -> Estimate:
    """Estimate the mean of `first` minus the mean of `second`, each on its own questions."""
    difference = estimate_sum([(1, first), (-1, second)])
    left, right = estimate_sum([(1, first)]), estimate_sum([(1, second)])
    if isinstance(left, RateEstimate) and isinstance(right, RateEstimate):
        error_terms = difference.influences, difference.n_clusters, difference.extras, difference.between_seeds
        return UnpairedRates(difference.mean, *error_terms, left, right)
    return difference


def _compute_min_half_width(constant_terms: list[_Term], side: int) -> float:
    """Return the minimum confidence interval half-width on `side` (BELOW or ABOVE) for means of constant scores.

    Their sample variance is 0, but answers with the lowest or highest possible score may be too rare to be sampled.
    """
    half_width = 0.0
    for term in constant_terms:
        if math.isfinite((scale := term.aggregates.scale).width):
            max_shift = term.weight * (scale[side * term.weight > 0] - term.mean)
            half_width = max(half_width, abs(max_shift * compute_zero_event_bound(term.effective_sizes[1])))
    return half_width


def _compute_jackknife_half_width(coefficients: Floats, influences: Floats, shares: Floats) -> float:
    """Return the interval's jackknife half-width if a few clusters dominate one of the summed means, else 0.

    The clustered standard error is then too small. `coefficients` multiply the means. `influences` (contributions to
    the error) and `shares` (fractions of the weight) have shape (means, clusters).
    """
    effective_counts = 1 / np.square(shares).sum(1)
    if (effective_counts >= MIN_EFFECTIVE_CLUSTER_SHARE * np.count_nonzero(shares, axis=1)).all() or shares.max() >= 1:
        return 0.0
    error = float(np.linalg.norm(coefficients @ (influences / (1 - shares))))
    return error * compute_t_critical(max(float(effective_counts.min()) - 1, 1), LEVEL)


def _compute_seed_variances(terms: list[_Term], size: int, scored_clusters: int) -> tuple[float, ...] | None:
    """Return (variance between training seeds, the part not in the clustered variance, degrees of freedom).

    It uses a jackknife over the seeds, which all `terms` must share. Return None if there are fewer than two seeds.
    `size` is the total number of clusters, and `scored_clusters` the number of clusters that have a score.
    """
    seeds = np.unique(np.concatenate([term.aggregates.scored_seeds for term in terms]))
    seed_count, length = len(seeds), max(int(term.aggregates.seeds.max()) for term in terms) + 1
    if seed_count < 2:
        return None
    shifts, interactions = np.zeros(length), np.zeros(length * size)
    for term in terms:
        bins, residuals = term.aggregates, term.residuals
        # Subtract each question's mean residual, so that seeds with different questions do not get a spurious variance.
        residuals -= bins.question_shares * np.bincount(bins.question_indices, residuals)[bins.question_indices]
        bin_shares = term.weights * bins.counts
        totals, seed_shares = (np.bincount(bins.seeds, values, length) for values in (residuals, bin_shares))
        if len(bins.scored_seeds) > 1:
            shifts += term.weight * (seed_count - 1) * totals / (1 - seed_shares)
        residuals -= bin_shares * (totals / np.where(seed_shares > 0, seed_shares, 1))[bins.seeds]
        interactions += term.weight * np.bincount(bins.seeds * size + term.clusters, residuals, len(interactions))
    between = float(shifts[seeds].var(ddof=1) / seed_count)
    crossed = interactions.reshape(length, size)[seeds]
    # Estimate the seed-by-question interaction variance and subtract it from `between`. The clustered standard error
    # already includes the interaction, so it would otherwise count twice.
    correction = seed_count / (seed_count - 1) * scored_clusters / (scored_clusters - 1)
    interaction = float(np.square(crossed - crossed.mean(0)).sum()) * correction
    return between, max(between - interaction, 0), seed_count - 1.0


def _build_rates(terms: list[_Term]) -> list[Rate]:
    """Return one `Rate` for the added `terms` and one for the subtracted ones. All must be over the same answers."""
    rates = []
    for signed in ([term for term in terms if term.weight > 0], [term for term in terms if term.weight < 0]):
        if signed:
            weight = sum(term.weight * term.aggregates.scale.high for term in signed)
            mean = sum(term.weight * term.mean for term in signed) / weight
            sizes = np.min([term.effective_sizes for term in signed], 0)
            has_seeds = any(len(term.aggregates.scored_seeds) > 1 for term in signed)
            rates.append(Rate(weight, min(max(mean, 0), 1), float(sizes[0]), float(sizes[1]), has_seeds))
    return rates
