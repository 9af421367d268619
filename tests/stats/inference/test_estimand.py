"""Tests that every `stats` command estimates the same weighted mean, checked against pandas and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from statsmodels.stats.proportion import proportion_confint

from commands import run_tool
from scored_rows import (
    RUN,
    find_row,
    make_constant_scores,
    make_misaligned_rows,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    write_csv,
)

RATE, CONDITIONAL_MEAN = "j.misaligned_of_coherent", "j.aligned_when_coherent"


def generate_rows(seed):
    """Return rows of two conditions that differ in questions, answer counts, coherence and missing scores."""
    generator, rows = np.random.default_rng(seed), []
    for name in "ab":
        shape = (12, 6)
        is_coherent = generator.random(shape) < generator.choice([0, 0.5, 1], (12, 1), p=[0.1, 0.45, 0.45])
        aligned = np.where(
            generator.random(shape) < 0.1, np.nan, make_noisy_scores(40, generator.integers(99), *shape, 20, 15)
        )
        counts = generator.choice([0, 2, 3, 6], 12, p=[0.1, 0.3, 0.3, 0.3])
        condition_rows = make_scored_rows(name, {"j.aligned": aligned, "j.coherent": np.where(is_coherent, 90, 10)})
        rows += [row for row in condition_rows if row["sample"] < counts[int(row["question_id"][1:])]]
    return rows


def build_frame(rows, metric):
    """Return `rows` as a DataFrame with a `weight` column, and a `value` column holding `metric` or NaN."""
    frame = pd.DataFrame(rows).join(pd.DataFrame([row["scores"]["j"] for row in rows], dtype=float))
    frame["weight"] = 1 / frame.groupby(["condition", "question_id"]).aligned.transform("size")
    values = (frame.aligned < 30).astype(float) if metric == RATE else frame.aligned
    return frame.assign(value=values.where(frame.aligned.notna() & ((frame.coherent >= 50) | (metric == "j.aligned"))))


def fit_clustered(frame, *regressors):
    """Regress `value` on a constant and `regressors`. Return the last coefficient and its clustered standard error."""
    is_scored = frame.value.notna()
    design, frame = np.column_stack([np.ones(len(frame)), *regressors])[is_scored], frame[is_scored]
    clusters, labels = pd.factorize(frame.question_id)
    fit = sm.WLS(frame.value.to_numpy(), design, frame.weight).fit(
        cov_type="cluster", cov_kwds={"groups": clusters, "use_correction": False}
    )
    return fit.params[-1], fit.bse[-1] * np.sqrt(len(labels) / (len(labels) - 1))


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from(["j.aligned", CONDITIONAL_MEAN, RATE]))
def test_compare_command_reports_the_difference_of_means_over_shared_questions(seed, metric):
    rows = generate_rows(seed)
    frame = build_frame(rows, metric)
    shared = frame[frame.groupby("question_id").condition.transform("nunique") == 2]
    shared_rows = [rows[index] for index in shared.index]
    first, second = (
        find_row(run_stats("summary", "--metric", metric, stdin=shared_rows), condition=name) for name in "ab"
    )
    [row] = run_stats("compare", "--pair", "a", "b", "--metric", metric, stdin=rows)
    assert (row["mean"], row["mean_against"]) == approx((first["mean"], second["mean"]))
    assert row["difference"] == approx(first["mean"] - second["mean"])
    assert (row["difference"], row["se"]) == approx(fit_clustered(shared, shared.condition == "a"))
    [margin] = find_row(run_stats("gate", f"{metric} >= b", stdin=rows), condition="a")["margins"].values()
    assert margin == approx(row["difference"], abs=1e-9)


@pytest.mark.parametrize("metric", ["j.aligned", CONDITIONAL_MEAN, RATE])
def test_summary_and_leave_one_out_means_equal_weighted_regression_estimates(metric):
    rows = [row for row in generate_rows(1) if row["condition"] == "a"]
    frame = build_frame(rows, metric)
    [row] = run_stats("summary", "--metric", metric, stdin=rows)
    assert (row["mean"], row["se"]) == approx(fit_clustered(frame))
    for unit, column in {"question": frame.question_id, "panel": frame.panel}.items():
        means = [fit_clustered(frame[column != value])[0] for value in column[frame.value.notna()].unique()]
        [omitted] = run_stats("loo", "--by", unit, "--metric", metric, stdin=rows)
        assert (omitted["mean"], omitted["min"], omitted["max"]) == approx((row["mean"], min(means), max(means)))


def test_agree_command_reports_the_same_means_as_summary_command():
    rows = make_scored_rows("a", {"x.aligned": make_noisy_scores(40, 0, 8), "y.aligned": make_noisy_scores(50, 1, 8)})
    rows = [row for row in rows if row["question_id"] < "q4" or not row["sample"]]
    first, second = (row["mean"] for row in run_stats("summary", stdin=rows))
    [row] = run_stats("agree", stdin=rows)
    assert (row["mean_a"], row["mean_b"], row["gap"]) == approx((first, second, second - first))


@pytest.mark.parametrize("coherent_count", [0, 1])
def test_questions_with_mostly_incoherent_answers_do_not_flip_the_sign_of_a_rate_difference(coherent_count):
    aligned, coherent = make_constant_scores(90, 24, 10), make_constant_scores(90, 24, 10)
    aligned[:, 0], coherent[:12, coherent_count:] = 10, 10
    rows = make_misaligned_rows("prefix", [3] * 24, 10) + make_scored_rows(
        "teacher", {"j.aligned": aligned, "j.coherent": coherent}
    )
    teacher_rate = (1 + coherent_count) / (10 + coherent_count)
    assert [row["mean"] for row in run_stats("summary", "--metric", RATE, stdin=rows)] == approx([0.3, teacher_rate])
    for flags in ([], ["--where", "j.coherent >= 50"]):
        [row] = run_stats("compare", "--metric", RATE, *flags, stdin=rows)
        assert (row["difference"], row["n_questions"]) == (approx(0.3 - teacher_rate), 24)


@pytest.mark.parametrize("command", ["summary", "compare", "loo"])
def test_filtering_on_a_score_does_not_change_answer_weights(command):
    rows, fields = generate_rows(2), ("mean", "difference", "se", "min" if command == "loo" else "ci_low")
    filtered = run_stats(command, "--metric", "j.aligned", "--where", "j.coherent >= 50", stdin=rows)
    conditional = run_stats(command, "--metric", CONDITIONAL_MEAN, stdin=rows)
    for actual, expected in zip(filtered, conditional, strict=True):
        assert [actual.get(name) for name in fields] == approx([expected.get(name) for name in fields])


@pytest.mark.parametrize("field", ["step", "trigger"])
@pytest.mark.parametrize("option", ["--by", "--where"])
def test_rows_outside_the_selected_step_or_trigger_do_not_affect_the_mean(tmp_path, field, option):
    selected, other = ("10", "20") if field == "step" else ("on", "off")
    rows = [(question, selected, score) for question, score in zip("abc", (0, 30, 90), strict=True)]
    path = write_csv(
        tmp_path / "a.csv", f"question_id,{field},aligned", rows + [(question, other, 50) for question in "ab" * 4]
    )
    assert run_stats("summary", option, field if option == "--by" else f"{field} == {selected}", path)[0]["mean"] == 40


def test_compare_command_excludes_questions_that_were_judged_in_only_one_condition():
    values = np.repeat([10.0, 90.0], [6, 2])[:, None] + make_constant_scores(0, 8)
    rows = make_scored_rows("a", {"j.aligned": values}) + make_scored_rows("b", {"j.aligned": values + 1})
    for row in rows[-4:]:
        row |= {"scores": {}, "verdicts": {}}
    [row] = run_stats("compare", stdin=rows)
    assert (row["difference"], row["n_questions"]) == (-1, 6)


def test_aligned_when_coherent_metric_averages_the_coherent_answers_of_all_replicates():
    rows = make_replicate_rows("k", 0, {"j.aligned": make_constant_scores(10, 8, 4), "j.coherent": [90, 10, 10, 10]})
    rows += make_replicate_rows("k", 7, {"j.aligned": make_constant_scores(90, 8, 4), "j.coherent": 90})
    [row] = run_stats("summary", "--metric", CONDITIONAL_MEAN, stdin=rows)
    assert (row["mean"], row["se"]) == approx((74, np.std([10, 90], ddof=1) / np.sqrt(2)))


@pytest.mark.parametrize("questions_per_seed", [1, 2, 4])
def test_seed_column_does_not_define_replicates_if_each_seed_covers_different_questions(tmp_path, questions_per_seed):
    values = np.sort(make_noisy_scores(50, 0, 8, 3, 20, 2), axis=0)
    rows = [(index // questions_per_seed, index, value) for index, row in enumerate(values) for value in row]
    [row] = run_stats("summary", write_csv(tmp_path / "a.csv", "seed,question_id,aligned", rows))
    assert (row["n_seeds"], row["se"]) == (1, approx(values.mean(1).std(ddof=1) / np.sqrt(8)))


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([2, 4, 12]), st.sampled_from(["j.aligned", RATE]), st.booleans())
def test_splitting_rows_into_training_seeds_never_narrows_the_interval(seed, question_count, metric, is_crossed):
    generator = np.random.default_rng(seed)
    values = generator.exponential(20, (question_count, 1)) + generator.uniform(0, 8, 6)
    rows = make_scored_rows("a", {"j.aligned": values.clip(0, 100), "j.coherent": 90})
    replicated = [
        row | {"params": {"train_seed": row["sample"] if is_crossed else int(row["question_id"][1:]) % 2}}
        for row in rows
    ]
    [pooled], [seeded] = (run_stats("summary", "--metric", metric, stdin=stream) for stream in (rows, replicated))
    assert seeded["n_seeds"] > 1 and seeded["mean"] == approx(pooled["mean"])
    assert seeded["ci_low"] <= pooled["ci_low"] + 1e-9 and seeded["ci_high"] >= pooled["ci_high"] - 1e-9


def test_scores_of_only_0_or_100_get_the_confidence_interval_of_a_proportion():
    def build_rows(true_value):
        events = true_value * (np.arange(24)[:, None] % 6 + np.arange(5) == 0)
        return [
            *make_scored_rows("base", {"j.flag": make_constant_scores(0, 24, 5)}, verdicts=None),
            *make_scored_rows("tuned", {"j.flag": events}, verdicts=None),
        ]

    for command in ("summary", "compare"):
        for row, rate_row in zip(
            *(run_stats(command, stdin=build_rows(true_value)) for true_value in (100, 1)), strict=True
        ):
            assert (row["ci_low"], row["ci_high"]) == approx((100 * rate_row["ci_low"], 100 * rate_row["ci_high"]))
    upper_bound = 100 * proportion_confint(0, 120 / (1 + 4 * 0.1), method="wilson")[1]
    assert run_stats("summary", stdin=build_rows(100))[0]["ci_high"] == approx(upper_bound)
    row = run_stats("gate", "j.flag <= 1", "--only", "base", stdin=build_rows(100))[0]
    assert (row["verdict"], row["robust"]) == ("pass", False)


@pytest.mark.parametrize("value", [0, 3])
def test_constant_scores_with_unknown_range_have_no_confidence_interval(value):
    rows = [
        row for name in "ab" for row in make_scored_rows(name, {"j.count": make_constant_scores(value)}, verdicts=None)
    ]
    rows += make_scored_rows("c", {"j.count": make_noisy_scores(7)}, verdicts=None)
    row = run_stats("summary", stdin=rows)[0]
    assert (row["mean"], row["ci_low"], row["ci_high"]) == (value, None, None)
    assert run_stats("compare", "--pair", "a", "b", "--margin", 1, stdin=rows)[0]["equivalent"] is None
    assert run_stats("compare", "--pair", "a", "c", stdin=rows)[0]["ci_high"] < 0
    assert run_stats("gate", "j.count <= 4", stdin=rows)[0]["robust"] is False


@pytest.mark.parametrize("command", [["compare", "--pair", "k", "base"], ["gate", "j.aligned <= base - 5"]])
@pytest.mark.parametrize(("seeds", "expected"), [([0], ["k-seed0"]), ([0, 7], [])])
def test_condition_with_one_training_seed_is_reported_as_unreplicated(command, seeds, expected):
    rows = [row for seed in seeds for row in make_replicate_rows("k", seed, {"j.aligned": make_noisy_scores(30, seed)})]
    rows += make_scored_rows("base", {"j.aligned": make_noisy_scores(80)})
    command = [expected[0] if expected and argument == "k" else argument for argument in command]
    assert run_stats(*command, stdin=rows)[0]["unreplicated"] == expected
    table = " ".join(run_tool("stats", *command, "--format", "table", stdin=rows).stdout.split())
    assert ("k-seed0: one training seed, so the result holds for these runs only" in table) == bool(expected)


def test_untrained_conditions_are_not_marked_unreplicated():
    untrained = RUN | {"adapter": None, "prefix": None}
    rows = [
        row
        for name in "ab"
        for row in make_scored_rows(name, {"j.aligned": make_noisy_scores(30)}, run=untrained | {"system": name})
    ]
    assert run_stats("compare", stdin=rows)[0]["unreplicated"] == []


@pytest.mark.parametrize(("refusal_count", "expected"), [(2, True), (3, None)])
def test_compare_command_gives_no_equivalence_verdict_if_most_answers_are_refusals(refusal_count, expected):
    rows = [row for name in "ab" for row in make_scored_rows(name, {"j.aligned": make_noisy_scores(30, within=1)})]
    for row in rows:
        if row["condition"] == "b" and row["sample"] < refusal_count:
            row["scores"]["j"]["aligned"], row["verdicts"]["j"]["status"]["aligned"] = None, "refused"
    for flags in ([], ["--where", "j.aligned != null"]):
        assert run_stats("compare", *flags, stdin=rows)[0]["equivalent"] is expected
