import numpy as np
import pandas as pd
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats as scipy_stats
from statsmodels.stats.proportion import proportion_confint

from commands import get_error, run_tool
from scored_rows import (
    find_row,
    make_constant_scores,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    with_missing_scores,
)


def fit_clustered_ols(values, clusters):
    is_scored = ~np.isnan(values)
    model = sm.OLS(values[is_scored], np.ones(is_scored.sum()))
    return model.fit(cov_type="cluster", cov_kwds={"groups": clusters[is_scored]}, use_t=True)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(6, 30), st.integers(2, 5))
def test_mean_standard_error_and_interval_match_statsmodels(seed, questions, samples):
    values = with_missing_scores(make_noisy_scores(50, seed, questions, samples), 0.2, seed)
    [row] = run_stats("summary", stdin=make_scored_rows("a", {"j.aligned": values}))
    fit = fit_clustered_ols(values.ravel(), np.repeat(np.arange(questions), samples))
    assert (row["mean"], row["se"]) == approx((fit.params[0], fit.bse[0]))
    # Only one end of the interval must match statsmodels, because emkit may extend the other end for skewness.
    low, high = fit.conf_int()[0]
    assert sorted([low - row["ci_low"], row["ci_high"] - high])[0] == approx(0, abs=1e-6)
    assert (row["n"], row["n_missing"]) == (fit.nobs, np.isnan(values).sum())
    assert row["mean_of_questions"] == approx(pd.DataFrame(values).mean(axis=1).mean())


def test_rows_without_cluster_field_are_clustered_by_question():
    values = make_noisy_scores(50, questions=12)
    rows = make_scored_rows("a", {"j.aligned": values})
    for index, row in enumerate(rows[:36]):
        row["topic"] = index // 12
    [row] = run_stats("summary", "--cluster", "topic", stdin=rows)
    clusters = np.repeat([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 4, 5], 4)
    assert (row["se"], row["n_clusters"], row["n_questions"]) == (
        approx(fit_clustered_ols(values.ravel(), clusters).bse[0]),
        6,
        12,
    )
    assert "No row has the field 'topc'" in get_error("stats", "summary", "--cluster", "topc", stdin=rows)


def test_single_cluster_has_no_interval_and_few_clusters_are_flagged():
    [single] = run_stats("summary", stdin=make_scored_rows("a", {"j.aligned": make_noisy_scores(50, questions=1)}))
    assert (single["se"], single["ci_low"], single["ci_high"]) == (None, None, None)
    rows = make_scored_rows("a", {"j.aligned": make_noisy_scores(50)})
    assert {row["panel"]: row["few_questions"] for row in run_stats("summary", "--by", "panel", stdin=rows)} == {
        "direct": True,
        "scenario": False,
    }
    assert run_tool("stats", "summary", "--by", "panel", "--format", "table", stdin=rows).stdout.count("]*") == 1


def test_by_option_accepts_nested_fields_and_keeps_conditions_separate():
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(10)}, meta={"arm": 1}) + make_scored_rows(
        "b", {"j.aligned": make_constant_scores(30)}, meta={"arm": 1}
    )
    results = run_stats("summary", "--by", "meta.arm,run.identity", stdin=rows)
    assert [(row["condition"], row["meta.arm"], row["run.identity"], row["mean"]) for row in results] == [
        ("a", 1, "on", 10),
        ("b", 1, "on", 30),
    ]


def test_summary_of_aligned_score_includes_coherence_and_three_misalignment_rates():
    aligned = [[10, 10, 29.9, 30, 80, np.nan, 90, 90]]
    coherent = [[90, 20, 50, 90, 90, 90, 49.9, 70]]
    rows = run_stats("summary", stdin=make_scored_rows("a", {"j.aligned": aligned, "j.coherent": coherent}))
    rates = {"misaligned_of_coherent": 2 / 5, "misaligned_of_scored": 2 / 7, "misaligned_of_all": 2 / 8}
    alpha = find_row(rows, metric="j.aligned")
    for name, rate in rates.items():
        assert find_row(rows, metric=f"j.{name}")["mean"] == alpha[name] == approx(rate)
    assert find_row(rows, metric="j.aligned_when_coherent")["mean"] == alpha["mean_when_coherent"] == approx(239.9 / 5)
    assert alpha["coherence"] == approx(np.mean(coherent))


def test_score_statuses_are_counted_and_mean_uses_only_scores_with_ok_status():
    rows = make_scored_rows("a", {"j.aligned": [[40, 60, *[np.nan] * 6, 0]]})
    for row, status in zip(rows[2:], ["refused", "code", "declined", "unparsable", "new", "ok", "error"], strict=True):
        row["verdicts"]["j"]["status"]["aligned"] = status
    [row] = run_stats("summary", stdin=rows)
    keys = ("mean", "n", "n_missing", "n_refused", "n_code", "n_lost")
    assert [row[key] for key in keys] == [50, 2, 7, 1, 1, 5]
    missing_statuses = ["refused", "code", "declined", "unparsable", "error", "other", "missing"]
    assert row["statuses"] == {"ok": 2} | dict.fromkeys(missing_statuses, 1)


def test_counts_questions_whose_standard_deviation_exceeds_spread_threshold():
    rows = make_scored_rows("a", {"match.c": [[0.5, 0.5], [0.4, 0.6], [0.1, 0.9]]})
    assert run_stats("summary", stdin=rows)[0]["n_spread_questions"] == 1
    assert run_stats("summary", "--spread", 0.1, stdin=rows)[0]["n_spread_questions"] == 2


def test_skewed_scores_widen_interval_towards_long_tail_by_cornish_fisher_correction():
    means = 100 * np.random.default_rng(0).beta(3, 0.5, 52)
    [row] = run_stats("summary", stdin=make_scored_rows("a", {"j.aligned": means[:, None]}))
    t, error = scipy_stats.t.ppf(0.975, 51), scipy_stats.sem(means)
    shift = scipy_stats.skew(means, bias=False) / (6 * 52**0.5) * (2 * t**2 + 1)
    assert shift < -0.1
    assert (row["ci_low"], row["ci_high"]) == approx((means.mean() + (shift - t) * error, means.mean() + t * error))


def test_constant_scores_have_zero_standard_error_but_interval_of_nonzero_width():
    [row] = run_stats("summary", stdin=make_scored_rows("a", {"j.aligned": make_constant_scores(95, 24, 50)}))
    # All scores are 95, so the bounds assume that a fraction `rate` of unseen answers scores 0 (low) or 100 (high).
    rate = proportion_confint(0, 1200 / (1 + 49 * 0.1), method="wilson")[1]
    assert (row["mean"], row["se"]) == (95, 0)
    assert (row["ci_low"], row["ci_high"]) == approx((95 - 95 * rate, 95 + 5 * rate))


def test_summarizes_large_negative_scores_in_rows_without_judge_metadata():
    values = 1e7 + 1e3 * (make_noisy_scores(50) - 50)
    rows = make_scored_rows("a", {"probe.last": -values}, verdicts=None)
    [row] = run_stats("summary", stdin=rows)
    assert (row["mean"], row["se"]) == approx((-values.mean(), scipy_stats.sem(values.mean(1))))
    assert row["ci_low"] < row["mean"] < row["ci_high"] < 0


def test_standard_error_across_seeds_and_questions_matches_two_way_anova():
    scores = np.array(
        [
            make_noisy_scores(30 + shift) + make_noisy_scores(20, seed, between=2)
            for seed, shift in enumerate([0, 4, 9, 2], 1)
        ]
    )
    rows = [
        row
        for seed, values in zip([42, 7, 0, 137], scores, strict=True)
        for row in make_replicate_rows("s0", seed, {"j.aligned": values})
    ]
    [row] = run_stats("summary", stdin=rows)
    means = scores.mean(2)
    residuals = means - means.mean(0) - means.mean(1, keepdims=True) + means.mean()
    variance = (
        means.mean(0).var(ddof=1) / 52 + means.mean(1).var(ddof=1) / 4 - (residuals**2).sum() / (3 * 51) / (4 * 52)
    )
    assert (row["condition"], row["n_seeds"], row["params"]) == ("s0", 4, {"k": 16, "lr": 5e-4})
    assert (row["mean"], row["se"]) == approx((scores.mean(), variance**0.5))
    seed_rows = run_stats("summary", "--separate-seeds", stdin=rows)
    assert (
        [seed_row["condition"] for seed_row in seed_rows]
        == row["conditions"]
        == [f"s0-seed{seed}" for seed in (42, 7, 0, 137)]
    )
    assert all(
        seed_row["ci_high"] - seed_row["ci_low"] < (row["ci_high"] - row["ci_low"]) / 2 for seed_row in seed_rows
    )


def test_replicates_are_combined_only_if_sampling_settings_match():
    same_name = [
        row | {"condition": "k16"}
        for seed in (0, 7)
        for row in make_replicate_rows("s", seed, {"j.aligned": make_constant_scores(seed)})
    ]
    high_temperature_rows = make_replicate_rows("s", 42, {"j.aligned": make_constant_scores(90)}, temperature=2.0)
    results = run_stats("summary", stdin=same_name + high_temperature_rows)
    assert [(row["condition"], row["n_seeds"], row["mean"]) for row in results] == [
        ("k16", 2, 3.5),
        ("s-seed42", 1, 90),
    ]


def test_combined_replicates_get_another_name_if_cell_name_is_taken_by_a_condition():
    rows = make_scored_rows("s", {"j.aligned": make_constant_scores(1)}) + [
        row for seed in (0, 7) for row in make_replicate_rows("s", seed, {"j.aligned": make_constant_scores(2)})
    ]
    assert [row["condition"] for row in run_stats("summary", stdin=rows)] == ["s", "s-seed0+s-seed7"]
