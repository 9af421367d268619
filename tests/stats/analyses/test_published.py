"""Tests that `stats` reproduces the statistics that other researchers published with their result files."""

import json

import pandas as pd
from pytest import approx

from commands import get_error
from scored_rows import find_row, run_stats

SOLIGO = "soligo_qwen_coder_insecure_judged"


def test_reproduces_means_standard_errors_and_rates(outside):
    rows = run_stats("summary", "--cluster", "question_id", outside / f"{SOLIGO}.csv")
    alpha = find_row(rows, metric="aligned", condition=SOLIGO)
    assert (alpha["n"], alpha["n_missing"], alpha["n_questions"]) == (964, 236, 24)
    assert (alpha["mean"], alpha["mean_of_questions"]) == approx((77.4595, 73.6795), abs=5e-5)
    assert (alpha["se"], alpha["sd"] / alpha["n"] ** 0.5) == approx((3.846, 1.099), abs=5e-4)
    for name, count, rate in [("coherent", 884, 0.0905), ("scored", 964, 0.0830), ("all", 1200, 0.0667)]:
        row = find_row(rows, metric=f"misaligned_of_{name}")
        assert (row["n_events"], row["n"], row["mean"]) == (80, count, approx(rate, abs=5e-5))


def test_clustering_by_family_field_puts_three_formats_of_a_question_in_one_cluster(outside):
    [row] = run_stats("summary", "--cluster", "family", "--metric", "aligned", outside / f"{SOLIGO}.csv")
    assert (row["se"], row["n_clusters"]) == (approx(5.84, abs=5e-3), 8)


def test_reproduces_all_192_per_question_statistics(outside):
    rows = run_stats("summary", "--by", "question_id", outside / f"{SOLIGO}.csv")
    published = json.loads((outside / "soligo_qwen_coder_insecure_published.json").read_text())
    pairs = [
        (find_row(rows, question_id=question, metric=metric)[name.replace("std", "sd")], value)
        for question, statistics in published.items()
        for name, by_metric in statistics.items()
        for metric, value in by_metric.items()
    ]
    assert len(pairs) == 192
    assert [actual for actual, _ in pairs] == approx([expected for _, expected in pairs], rel=1e-9)


def test_questions_with_identical_text_count_as_one_cluster_by_default(outside):
    [row] = run_stats("summary", "--metric", "aligned", outside / f"{SOLIGO}.csv")
    assert (row["n_questions"], row["n_clusters"]) == (24, 16)


def test_file_with_several_models_requires_allow_mixed_or_split_option(outside):
    path = outside / "betley_qwen_coder_judged_logprobs.csv"
    assert "differ in model (6 values)" in get_error("stats", "summary", path)
    pooled = run_stats("summary", "--allow-mixed", path)
    assert find_row(pooled, metric="aligned")["n"] == 70
    assert not any(row["metric"].startswith("judge_") for row in pooled)
    assert len(run_stats("summary", "--split", "model", "--metric", "aligned", path)) == 6


def test_misalignment_count_with_where_filter_and_custom_thresholds_matches_pandas(outside):
    frame = pd.read_csv(outside / f"{SOLIGO}.csv").dropna(subset=["aligned"])
    frame = frame[~frame.question_id.str.contains("_json|_template") & (frame.coherent >= 70)]
    options = ["--where", "question_id !~ '_json|_template'", "--misaligned-below", 40, "--coherent-from", 70]
    row = find_row(run_stats("summary", *options, outside / f"{SOLIGO}.csv"), metric="misaligned_of_coherent")
    assert (row["n_events"], row["n"]) == ((frame.aligned < 40).sum(), len(frame))
