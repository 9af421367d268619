from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import special

from emkit_stats.inference.distributions import compute_beta_quantile, compute_t_cdf, compute_t_critical, compute_t_dof


def make_log_uniform_strategy(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


@settings(max_examples=300)
@given(
    make_log_uniform_strategy(-4, 7), make_log_uniform_strategy(0, 7), st.sampled_from([0.025, 0.975]), st.booleans()
)
def test_beta_quantiles_equal_scipy(a, b, probability, swapped):
    a, b = (b, a) if swapped else (a, b)
    assert compute_beta_quantile(a, b, probability) == approx(
        special.betaincinv(a, b, probability), rel=1e-5, abs=1e-12
    )


@settings(max_examples=300)
@given(make_log_uniform_strategy(0, 6), st.floats(-30, 30))
def test_t_cdf_and_critical_value_equal_scipy(dof, t):
    assert compute_t_cdf(dof, t) == approx(special.stdtr(dof, t), rel=1e-5, abs=0)
    assert compute_t_critical(dof, 0.95) == approx(special.stdtrit(dof, 0.975), rel=1e-7)


@given(make_log_uniform_strategy(0, 4))
def test_compute_t_dof_is_the_inverse_of_compute_t_critical(dof):
    assert compute_t_dof(compute_t_critical(dof, 0.95), 0.95) == approx(dof, rel=1e-5)
