"""The t interval and p-values of an estimate, with corrections for few training seeds and for skew."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from emkit_stats.inference.distributions import compute_t_cdf, compute_t_critical, compute_t_dof
from emkit_stats.inference.types import Floats

LEVEL = 0.95
# With fewer clusters than this, a 95% interval of skewed scores has less than 93% coverage.
FEW_CLUSTERS = 24
# An interval is at least this fraction as wide as the t interval computed from the per-seed means. The fraction is
# below 1 because always taking the wider of two 95% intervals would exceed 95% coverage and lose power.
SEED_FLOOR = 0.9
BELOW, ABOVE = -1, 1

Interval = tuple[float, float]
# The (variance, degrees of freedom) pairs of independent variance components.
Variances = list[tuple[float, float]]


@dataclass
class Estimate:
    mean: float
    influences: Floats  # each cluster's contribution to the error of the mean
    n_clusters: int  # the number of clusters with a score; if several means are summed, the smallest such number
    extras: Variances  # the between-seed variance that the clustered standard error does not already include
    # The variance of the mean, computed from the per-seed means alone.
    between_seeds: Variances
    # The interval's minimum half-width BELOW and ABOVE the mean, for constant scores or a few dominant clusters.
    floors: dict[int, float] = field(default_factory=dict, kw_only=True)
    # If true, a standard error of 0 becomes NaN (no interval). Set for constant scores that have no known range.
    needs_spread: bool = field(default=False, kw_only=True)

    @cached_property
    def se(self) -> float:
        if self.n_clusters < 2:
            return math.nan
        count = len(self.influences)
        clustered = count / (count - 1) * float(np.square(self.influences).sum())
        se = math.sqrt(max(clustered + sum_variances(self.extras), sum_variances(self.between_seeds)))
        return se if se > self._tolerance else math.nan if self.needs_spread else 0.0

    @property
    def has_few_clusters(self) -> bool:
        return self.n_clusters < FEW_CLUSTERS

    def compute_interval(self) -> Interval:
        if math.isnan(self.se):
            return math.nan, math.nan
        return self.mean - self._compute_half_width(BELOW), self.mean + self._compute_half_width(ABOVE)

    def compute_p_above(self, value: float) -> float:
        """Return the one-sided p-value, where the alternative hypothesis is that the true mean exceeds `value`."""
        return self._compute_p_value(BELOW, self.mean - value)

    def compute_p_below(self, value: float) -> float:
        return self._compute_p_value(ABOVE, value - self.mean)

    def _compute_p_value(self, side: int, distance: float) -> float:
        if math.isnan(distance + self.se):
            return math.nan
        return self._compute_tail(side, distance) if distance >= 0 else 1 - self._compute_tail(-side, -distance)

    def _compute_tail(self, side: int, distance: float) -> float:
        """Return the one-sided p-value of a null hypothesis `distance` from the mean, on `side` (BELOW or ABOVE)."""
        effective_se = max(self._compute_half_width(side) / self._critical, self._tolerance)
        return compute_t_cdf(self._dof, -distance / effective_se)

    def _compute_half_width(self, side: int) -> float:
        """Return the interval's half-width on `side` (BELOW or ABOVE): the larger with or without seed variance."""
        estimates = [self, replace(self, extras=[], between_seeds=[], needs_spread=False)] if self.extras else [self]
        return max(self.floors.get(side, 0.0), *(estimate._compute_skewed_half_width(side) for estimate in estimates))

    def _compute_skewed_half_width(self, side: int) -> float:
        """Return the t interval's half-width on `side`, plus a Cornish-Fisher term if scores skew to that side."""
        half_width, count = self.se * self._critical, len(self.influences)
        skew = side * float(((self.influences / self.se) ** 3).sum()) if self.se else 0
        # Ignore a skew that is within sampling noise: one standard error, assuming normally distributed scores.
        if skew <= math.sqrt(6) / count:
            return half_width
        unbiased = skew * count**2 / ((count - 1) * (count - 2))
        return half_width + self.se * unbiased * (2 * compute_t_critical(count - 1, LEVEL) ** 2 + 1) / 6

    @property
    def _tolerance(self) -> float:
        """The largest standard error that is treated as floating-point noise in constant scores."""
        return 1e-12 * (1 + abs(self.mean))

    @cached_property
    def _critical(self) -> float:
        """The t critical value: a weighted mean of those for the clusters and for the seeds (Cochran and Cox).

        Satterthwaite's approximation is not used here, because its coverage is as low as 88% with three seeds.
        """
        critical = compute_t_critical(self.n_clusters - 1, LEVEL)
        if not self.se:
            return critical
        if (extra := sum_variances(self.extras)) > 0:
            share = min(extra / self.se / self.se, 1)
            critical = (1 - share) * critical + share * compute_t_half_width(self.extras) / math.sqrt(extra)
        # Widen to SEED_FLOOR times the t interval of the per-seed means, since a few seeds can agree by chance.
        return max(critical, SEED_FLOOR * compute_t_half_width(self.between_seeds) / self.se)

    @cached_property
    def _dof(self) -> float:
        """The degrees of freedom for p-values, chosen so that p < 0.05 agrees with the 95% confidence interval."""
        return compute_t_dof(self._critical, LEVEL) if self.extras else self.n_clusters - 1


def sum_variances(variances: Variances) -> float:
    return sum(variance for variance, _ in variances)


def compute_t_half_width(variances: Variances, level: float = LEVEL) -> float:
    """Return the half-width of the t interval for the sum of `variances`, with Satterthwaite's degrees of freedom."""
    if not (total := sum_variances(variances)) > 0:
        return 0.0
    pooled_dof = 1 / sum((variance / total) ** 2 / dof for variance, dof in variances)
    return compute_t_critical(pooled_dof, level) * math.sqrt(total)
