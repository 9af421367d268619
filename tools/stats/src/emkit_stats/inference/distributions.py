"""The beta and t distributions, implemented here because importing scipy.special would nearly double the run time."""

import math
from functools import cache

PRECISION = 1e-13
TINY = 1e-300


def _compute_beta_prefactor(a: float, b: float, x: float) -> float:
    """Return the Beta(a, b) density at `x`, multiplied by x(1 - x)."""
    return math.exp(math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x))


def compute_beta_cdf(a: float, b: float, x: float) -> float:
    """Return the Beta(a, b) CDF at `x`, by evaluating its continued fraction (DLMF 8.17.22) with Lentz's method."""
    if not 0 < x < 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2) and 1 - x < (b + 1) / (a + b + 2):
        return 1 - compute_beta_cdf(b, a, 1 - x)
    fraction, upper, lower, m = 1.0, 1.0, 0.0, 0
    while True:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        m += 1
        for term in (odd, m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))):
            lower, upper = 1 / (1 + term * lower or TINY), 1 + term / upper or TINY
            fraction *= upper * lower
            if not abs(upper * lower - 1) > PRECISION / 100:
                return _compute_beta_prefactor(a, b, x) / (a * fraction)


def compute_beta_quantile(a: float, b: float, probability: float) -> float:
    """Return the Beta(a, b) quantile at `probability` by Newton's method, with bisection if a step overshoots."""
    low, high, x = 0.0, 1.0, a / (a + b)
    for _ in range(200):
        if not 0 < x < 1:
            break
        excess = compute_beta_cdf(a, b, x) - probability
        low, high = (low, x) if excess > 0 else (x, high)
        step = excess * x * (1 - x) / (_compute_beta_prefactor(a, b, x) or TINY)
        if abs(step) <= PRECISION * x:
            break
        x = x - step if low < x - step < high else (low + high) / 2
    return x


def compute_t_cdf(dof: float, t: float) -> float:
    tail = compute_beta_cdf(dof / 2, 0.5, dof / (dof + t * t)) / 2
    return tail if t < 0 else 1 - tail


@cache
def compute_t_critical(dof: float, level: float) -> float:
    """Return the two-sided critical value of the t distribution with `dof` degrees of freedom at confidence `level`."""
    x = compute_beta_quantile(0.5, dof / 2, level)
    return math.sqrt(dof * x / (1 - x))


def compute_t_dof(critical: float, level: float) -> float:
    """Return the degrees of freedom (at least 1) at which `compute_t_critical` equals `critical`."""
    low, high = 0.0, 1.0  # bisect on the reciprocal of the degrees of freedom
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if 1 - 2 * compute_t_cdf(1 / middle, -critical) > level else (low, middle)
    return 1 / high
