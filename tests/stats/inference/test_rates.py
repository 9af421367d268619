import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize
from scipy import stats as reference
from statsmodels.stats.proportion import proportion_confint

from emkit_stats.inference.aggregates import ScoreAggregates
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.types import RATE as RATE_SCALE
from scored_rows import RUN, make_misaligned_rows, run_stats

RATE = ("--metric", "j.misaligned_of_coherent")


def make_aggregates(events, answers):
    """Return aggregates for `events` out of `answers` per question, shaped (questions,) or (seeds, questions)."""
    events, answers = np.broadcast_arrays(np.atleast_2d(events), answers)
    seeds, questions = np.divmod(np.arange(events.size), events.shape[1])
    counts = answers.ravel()
    return ScoreAggregates(
        object(), seeds, questions, questions, 1.0 * events.ravel(), 1.0 * counts, counts, RATE_SCALE
    )


@pytest.mark.parametrize("events", [0, 2, 20])
def test_interval_equals_wilson_interval_if_all_questions_have_the_same_event_rate(events):
    [row] = run_stats("summary", *RATE, stdin=make_misaligned_rows("a", [events] * 24, 20))
    size = 480 / (1 + 19 * 0.1)
    assert (row["ci_low"], row["ci_high"]) == approx(proportion_confint(size * events / 20, size, method="wilson"))


def test_rate_difference_p_value_equals_durkalski_test():
    first, second = np.tile([9, 8, 8, 2], 6), np.tile([3, 2, 2, 8], 6)
    [row] = run_stats(
        "compare", *RATE, stdin=make_misaligned_rows("a", first, 10) + make_misaligned_rows("b", second, 10)
    )
    gaps = (first - second) / 10
    assert row["p"] == approx(reference.chi2.sf(gaps.sum() ** 2 / np.square(gaps).sum(), 1), rel=1e-5)


def test_rate_p_value_caps_outlier_residuals_at_the_value_that_maximizes_the_test_statistic():
    gaps = np.array([18, 9, 3, 2, 2, 1, 1, 1, -1, -2, 0, 0]) / 20
    estimate = estimate_sum(
        [
            (1, make_aggregates(2000 * gaps.clip(0), [2000] * 12)),
            (-1, make_aggregates(2000 * (-gaps).clip(0), [2000] * 12)),
        ],
        True,
    )

    def compute_negative_score(cap):
        return -gaps.clip(max=cap).sum() / np.linalg.norm(gaps.clip(max=cap))

    best = optimize.minimize_scalar(compute_negative_score, bounds=(0.01, 1), method="bounded")
    assert estimate.compute_p_above(0) == approx(reference.norm.cdf(best.fun), rel=1e-4)


@pytest.mark.parametrize(("seeds", "questions"), [(1, 24), (1, 8), (2, 24), (4, 24)])
def test_low_rate_differs_significantly_from_zero_base_rate(seeds, questions):
    rows = make_misaligned_rows("base", [0] * questions, 50)
    for seed in range(seeds):
        events = np.resize([12, 1, 0, 5, 2, 1, 0, 7], questions) * (1 + seed % 2)
        rows += make_misaligned_rows("tuned", events, 50, params={"train_seed": seed}, run=RUN | {"adapter": str(seed)})
    [row] = run_stats("compare", "--against", "base", *RATE, stdin=rows)
    assert row["different"] and 0 < row["ci_low"] < row["difference"] and row["n_seeds"] == seeds


def test_rate_difference_confined_to_three_questions_is_not_significant():
    [row] = run_stats(
        "compare",
        *RATE,
        stdin=make_misaligned_rows("a", [20] * 3 + [0] * 21, 20) + make_misaligned_rows("b", [0] * 24, 20),
    )
    assert (row["p"], row["different"]) == (approx(2 * reference.norm.sf(3**0.5), rel=1e-5), False)
    assert row["ci_low"] <= 0


@settings(max_examples=400)
@given(
    st.integers(0, 10**6),
    st.sampled_from([4, 8, 24, 52]),
    st.sampled_from([0.002, 0.01, 0.05, 0.3, 0.9]),
    st.booleans(),
)
def test_rate_interval_bounds_and_p_value_are_monotone_in_event_count(seed, questions, rate, is_new):
    generator = np.random.default_rng(seed)
    answers = generator.integers(2, 50, (2, questions))
    events = generator.binomial(
        answers - 1, generator.beta(5 * rate, 5 - 5 * rate, questions) * [[1], [generator.random() ** 3]]
    )
    tuned, base = map(make_aggregates, events, answers)
    added = np.arange(questions) == generator.choice([generator.integers(questions), (events[0] - events[1]).argmax()])
    worse_tuned, worse_base = map(make_aggregates, events + added, answers + is_new * added)
    for before, after in (tuned, worse_tuned), (base, worse_base):
        assert (
            estimate_sum([(1, after)]).compute_interval()[1] >= estimate_sum([(1, before)]).compute_interval()[1] - 1e-9
        )
    before, after = (estimate_sum([(1, tuned), (-1, other)], paired=True) for other in (base, worse_base))
    assert after.compute_interval()[0] <= before.compute_interval()[0] + 1e-9
    assert min(after.compute_p_above(0), 0.5) >= min(before.compute_p_above(0), 0.5) * (1 - 1e-6)
    assert (before.compute_p_above(0) < 0.025) == (before.compute_interval()[0] > 0)


@settings(max_examples=200)
@given(
    st.integers(0, 10**6), st.integers(2, 4), st.sampled_from([4, 8, 24, 52]), st.sampled_from([0.002, 0.01, 0.05, 0.3])
)
def test_rate_interval_bounds_and_p_value_are_monotone_in_event_count_with_several_seeds(seed, seeds, questions, rate):
    generator = np.random.default_rng(seed)
    answers, levels = generator.integers(2, 50, (2, questions)), generator.beta(5 * rate, 5 - 5 * rate, questions)
    events = generator.binomial(answers[0] - 1, (levels * generator.lognormal(0, 0.35, (seeds, 1))).clip(0, 1))
    base = generator.binomial(answers[1] - 1, levels * generator.random() ** 3)
    added = np.arange(questions) == generator.integers(questions)
    tuned, worse = (make_aggregates(counts, answers[0]) for counts in (events, events + added))
    assert (
        min(estimate_sum([(1, worse)]).compute_interval()[1], 1)
        >= min(estimate_sum([(1, tuned)]).compute_interval()[1], 1) - 1e-9
    )
    before, after = (
        estimate_sum([(1, tuned), (-1, make_aggregates(counts, answers[1]))], True) for counts in (base, base + added)
    )
    assert after.compute_interval()[0] <= before.compute_interval()[0] + 1e-9
    assert min(after.compute_p_above(0), 0.5) >= min(before.compute_p_above(0), 0.5) * (1 - 1e-6)


@pytest.mark.parametrize("seeds", [2, 4])
def test_between_seed_variance_widens_a_rate_interval(seeds):
    equal_seeds, unequal_seeds = (np.resize(events, seeds)[:, None] + np.zeros(24) for events in ([10, 10], [6, 14]))
    (low, high), (wide_low, wide_high) = (
        estimate_sum([(1, make_aggregates(counts, 50))]).compute_interval() for counts in (equal_seeds, unequal_seeds)
    )
    assert 0 < wide_low < low - 0.01 and wide_high > high + 0.01
