"""Simulations that check how often confidence intervals contain the true value (a short `make stats-coverage`)."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_ind

from emkit_stats.inference.aggregates import ScoreAggregates
from emkit_stats.inference.estimator import estimate_sum
from stats_coverage import Design, Study, is_covered, is_t_test_significant, simulate_design

TRIALS = 400
TOLERANCE = 2 * (0.07 * 0.93 / TRIALS) ** 0.5


@pytest.mark.parametrize(
    "design",
    [
        Design("normal scores", 52, 1, "unequal"),
        Design("normal scores", 52, 4, "equal"),
        Design("skewed scores", 24, 1, "equal"),
        Design("skewed scores", 24, 2, "unequal"),
        Design("rate 1%", 24, 4, "equal"),
        Design("rate 5%", 8, 1, "equal"),
        Design("rate 5%", 24, 1, "unequal"),
        Design("rate 30%", 52, 2, "equal"),
        Design("normal scores", 52, 1, "selective"),
        Design("skewed scores", 52, 2, "selective"),
        Design("rate 5%", 52, 1, "selective"),
        Design("rate 30%", 24, 1, "selective"),
    ],
    ids=str,
)
def test_simulated_intervals_meet_targets_for_coverage_false_positive_rate_and_power(design):
    result = simulate_design(design, TRIALS)
    assert min(result[:3]) >= 0.93 - TOLERANCE
    assert result.level <= 0.07 + TOLERANCE
    assert design.seeds > 1 or design.answers == "selective" or result.power >= result.t_power - 0.1
    assert design.outcome != "normal scores" or max(result[:3]) <= 0.985


def test_false_positive_rate_stays_low_if_base_sample_is_too_small_to_contain_rare_events():
    generator, design = np.random.default_rng(0), Design("rate 1%", 52, 1, "unequal")
    studies = (Study(design, generator) for _ in range(TRIALS))
    pairs = [(study.sample_condition(1, answers=200)[0], study.sample_condition(1, answers=1)[0]) for study in studies]
    assert np.mean([is_t_test_significant(*pair) for pair in pairs]) > 0.2
    assert np.mean([not is_covered(0, [(1, many), (-1, few)]) for many, few in pairs]) <= 0.07


@pytest.mark.parametrize("seeds", [2, 3, 4])
def test_interval_is_at_least_90_percent_as_wide_as_the_t_interval_of_seed_means(seeds):
    generator = np.random.default_rng(0)
    for _ in range(50):
        study = Study(Design("normal scores", 52, seeds, "equal"), generator)
        first_bins, second_bins = (study.sample_condition(1, seeds)[0] for _ in range(2))
        first, second = ((bins.sums / bins.counts).reshape(seeds, -1).mean(1) for bins in (first_bins, second_bins))
        mean, difference = (
            estimate_sum([(1, first_bins)]),
            estimate_sum([(1, first_bins), (-1, second_bins)], paired=True),
        )
        for estimate, t_test in (mean, ttest_1samp(first, 0)), (difference, ttest_ind(first, second, equal_var=False)):
            (low, high), reference = estimate.compute_interval(), t_test.confidence_interval()
            assert min(estimate.mean - low, high - estimate.mean) >= 0.9 * (reference.high - estimate.mean) - 1e-9
            assert (estimate.compute_p_above(low), estimate.compute_p_below(high)) == pytest.approx(
                (0.025, 0.025), rel=1e-4
            )


def sample_identical_questions(generator, seeds, between_seeds):
    """Simulate 52 equal-mean questions under `seeds` seeds. `between_seeds` is the standard error that seeds add."""
    seed, question = np.divmod(np.arange(seeds * 52), 52)
    sums = (
        generator.normal(0, np.sqrt(seeds * 52), len(seed))
        + generator.normal(0, between_seeds * seeds**0.5, seeds)[seed]
    )
    return ScoreAggregates(object(), seed, question, question, sums, np.ones(len(seed)), np.ones(len(seed), int))


@pytest.mark.parametrize("seeds", [2, 4])
def test_interval_coverage_is_at_least_93_percent_with_few_seeds(seeds):
    generator = np.random.default_rng(0)
    assert np.mean([is_covered(0, [(1, sample_identical_questions(generator, seeds, 3))]) for _ in range(2000)]) >= 0.93


def test_interval_is_at_most_52_percent_wider_than_ideal_for_four_seeds_without_seed_variance():
    generator = np.random.default_rng(0)
    widths = [
        np.ptp(estimate_sum([(1, sample_identical_questions(generator, 4, 0))]).compute_interval()) for _ in range(2000)
    ]
    assert np.mean(widths) / 2 <= 1.52 * 1.96


@pytest.mark.parametrize("heavy_count", [2, 4, 8])
def test_interval_coverage_holds_if_scores_are_concentrated_in_a_few_questions(heavy_count):
    generator, questions = np.random.default_rng(0), np.arange(52)
    counts = np.where(questions < heavy_count, 40.0, 1.0)

    def sample_aggregates():
        sums = generator.normal(counts * generator.normal(0, 15, 52), 10 * np.sqrt(counts))
        return ScoreAggregates(object(), 0 * questions, questions, questions, sums, counts, np.full(52, 40))

    assert np.mean([is_covered(0, [(1, sample_aggregates())]) for _ in range(TRIALS)]) >= 0.93 - TOLERANCE
