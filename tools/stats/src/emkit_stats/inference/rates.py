"""Confidence intervals and p-values for a rate, a difference of rates or any weighted sum of rates.

The interval inverts a clustered score test (Durkalski et al. 2003). That test underestimates the variance when events
are few, so the interval is widened to at least Wilson's. Both bounds are monotone in the event counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emkit_stats.inference.intervals import SEED_FLOOR, Estimate, Interval, compute_t_half_width
from emkit_stats.inference.types import Floats, Integers

# The normal quantile of a 95% interval.
Z = 1.959963984540054
# Assume at least this correlation between answers to one question, since it cannot be estimated when events are few.
MIN_INTRACLASS_CORRELATION = 0.1
# Scales the critical value z so that Wilson's upper bound for 0 events in n answers is about 3/n, not 3.84/n. The
# larger bound loses statistical power in comparisons with a small base-model sample.
RULE_OF_THREE = math.sqrt(3) / Z
# The largest z statistic that is reported. It corresponds to a two-sided p-value of 2.6e-12.
MAX_Z = 7.0
TOLERANCE = 1e-12


class Rate(NamedTuple):
    """One condition's event rate (`mean`) and its coefficient (`weight`) in a weighted sum of rates."""

    weight: float
    mean: float
    # Effective sample sizes: with independent answers, and with MIN_INTRACLASS_CORRELATION within each cluster.
    independent_size: float
    correlated_size: float
    has_seeds: bool

    def get_max_shift(self, side: int) -> float:
        """Return how far the weighted sum moves towards `side` (BELOW or ABOVE) if this rate goes to 0 or 1."""
        return abs(self.weight) * (1 - self.mean if side * self.weight > 0 else self.mean)


def compute_kish_sizes(weights: Floats, counts: Floats, clusters: Integers) -> tuple[float, float]:
    """Return Kish's effective sample sizes: for independent answers, and for answers correlated within `clusters`.

    Entry i describes `counts[i]` answers, each of weight `weights[i]`.
    """
    independent = float(np.square(weights) @ counts)
    clustered = float(np.square(np.bincount(clusters, weights * counts)).sum())
    return 1 / independent, 1 / (independent + MIN_INTRACLASS_CORRELATION * (clustered - independent))


def compute_zero_event_bound(size: float) -> float:
    """Return Wilson's upper bound for a rate with no event in `size` effective answers."""
    return _compute_wilson(0, size, Z, upwards=True)


@dataclass
class RateEstimate(Estimate):
    shares: Floats  # each cluster's weight in the mean
    rates: list[Rate]

    def compute_interval(self) -> Interval:
        # Round, so that floating-point error cannot move a bound of exactly zero to either side of zero.
        low, high = (round(end, 10) + 0.0 for end in super().compute_interval())
        return low, high

    def _compute_half_width(self, side: int, z: float = Z) -> float:
        half_width = max(self._compute_score_half_width(side, z), self._compute_wilson_half_width(side, z))
        level = math.erf(z / math.sqrt(2))
        seed_floor = SEED_FLOOR * compute_t_half_width(self.between_seeds, level)
        with_seeds = max(math.hypot(half_width, compute_t_half_width(self.extras, level)), seed_floor)
        # Add the between-seed variance on the log scale, because seeds affect a rate multiplicatively. Then, if a rate
        # is positive in every seed, its interval excludes zero however much the seeds differ.
        slack = sum(rate.get_max_shift(side) for rate in self.rates if rate.has_seeds) - half_width
        half_width -= slack * math.expm1((half_width - with_seeds) / slack) if slack > 0 else 0
        # Unless the bound is strictly between the estimate and zero, widen it for events too rare to be sampled.
        if side * self.mean + half_width > -100 * TOLERANCE:
            return max(half_width, self._compute_net_half_width(side, z, side))
        return half_width

    def _compute_tail(self, side: int, distance: float) -> float:
        if distance <= TOLERANCE:
            return 0.5
        # Search for the z whose half-width equals `distance`. The score test's statistic is an upper bound on it.
        max_z = min(_compute_capped_score(distance * self.shares - side * self.influences), MAX_Z) * (1 - 1e-7)
        z = _find_root(lambda z: self._compute_half_width(side, z) - distance, 0, max_z, 1e-8)
        return math.erfc(z / math.sqrt(2)) / 2

    def _compute_score_half_width(self, side: int, z: float) -> float:
        residuals = -side * self.influences
        max_shift = sum(rate.get_max_shift(side) for rate in self.rates)
        if z * z >= len(residuals):
            return max_shift
        # Search only up to the half-width at which all residuals have one sign: the statistic is maximal from there.
        limit = max(min(float((-residuals / self.shares).max()), max_shift), 0)
        return _find_root(lambda shift: _compute_capped_score(residuals + shift * self.shares) - z, 0, limit, TOLERANCE)

    def _compute_wilson_half_width(self, side: int, z: float) -> float:
        """Return the largest Wilson half-width on `side` at critical value `z`, among the rates and their sum."""
        half_widths = [
            abs(weight) * _compute_wilson(mean, independent_size, RULE_OF_THREE * z, upwards=side * weight > 0)
            for weight, mean, independent_size, *_ in self.rates
        ]
        return max(*half_widths, self._compute_net_half_width(side, z, math.copysign(1, self.mean)))

    def _compute_net_half_width(self, side: int, z: float, sign: float) -> float:
        """Return the Wilson half-width of the sum as a single rate, sized by the rates whose weight has `sign`."""
        if not (leading := [rate for rate in self.rates if sign * rate.weight > 0]):
            return 0.0
        scale, size = sum(abs(rate.weight) for rate in leading), min(rate.correlated_size for rate in leading)
        return scale * _compute_wilson(min(sign * self.mean / scale, 1), size, z, upwards=side == sign)


@dataclass
class UnpairedRates(Estimate):
    """The difference of two rates measured on different questions. Its interval uses Newcombe's method.

    `RateEstimate` needs shared questions: for disjoint sets of 8 and 44 questions, its 95% interval had 84% coverage.
    """

    first: RateEstimate
    second: RateEstimate

    def _compute_half_width(self, side: int, z: float = Z) -> float:
        return math.hypot(self.first._compute_half_width(side, z), self.second._compute_half_width(-side, z))

    def _compute_tail(self, side: int, distance: float) -> float:
        z = _find_root(lambda z: self._compute_half_width(side, z) - distance, 0, MAX_Z, 1e-8)
        return math.erfc(z / math.sqrt(2)) / 2


def _compute_wilson(rate: float, size: float, z: float, upwards: bool) -> float:
    """Return the distance from `rate` to the upper (if `upwards`) or lower end of its Wilson interval."""
    shift, square = z * z * (0.5 - rate), size * rate * (1 - rate) + z * z / 4
    return (z * math.sqrt(square) + (shift if upwards else -shift)) / (size + z * z) if square >= 0 else 0.0


def _compute_capped_score(residuals: Floats) -> float:
    """Return the score statistic sum(r) / sqrt(sum(r**2)), with `residuals` r capped at the value that maximises it.

    Without the cap, more events in the most extreme cluster could lower the statistic, by inflating the variance.
    """
    ordered = np.sort(residuals)
    sums, squares = ordered.cumsum(), np.square(ordered).cumsum()
    if ordered[-1] <= TOLERANCE:
        return 0.0
    # A residual is capped if it exceeds sum(r**2) / sum(r) over all smaller residuals r: it would lower the statistic.
    excess = (ordered[1:] * sums[:-1] > squares[:-1]) & (sums[:-1] > TOLERANCE)
    last_uncapped = int(excess.argmax()) if excess.any() else len(ordered) - 1
    if sums[last_uncapped] <= 0:
        return 0.0
    return math.sqrt(sums[last_uncapped] ** 2 / squares[last_uncapped] + len(ordered) - 1 - last_uncapped)


def _find_root(function: Callable[[float], float], low: float, high: float, precision: float) -> float:
    """Find the root of the increasing `function` in [low, high] (Illinois method). If none, return the nearer bound."""
    f_low, f_high = function(low), function(high)
    if f_low >= 0 or f_high <= 0:
        return low if f_low >= 0 else high
    last_side = 0
    for step in range(200):
        middle = (low + high) / 2 if step % 4 == 3 else (low * f_high - high * f_low) / (f_high - f_low)
        value = function(middle)
        if abs(value) < TOLERANCE or high - low < precision:
            break
        if value < 0:
            low, f_low, f_high, last_side = middle, value, f_high / (2 if last_side < 0 else 1), -1
        else:
            high, f_high, f_low, last_side = middle, value, f_low / (2 if last_side > 0 else 1), 1
    return middle
