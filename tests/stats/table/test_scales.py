import numpy as np
import pytest
from pytest import approx

from commands import get_error
from scored_rows import find_row, make_constant_scores, make_scored_rows, run_stats, write_csv


def make_rows_with_scales(condition, metrics, **scales):
    rows = make_scored_rows(condition, metrics)
    for row in rows:
        for verdict in row["verdicts"].values():
            verdict["scales"] = scales
    return rows


@pytest.mark.parametrize("cell_type", [bool, int])
def test_boolean_aligned_column_is_analyzed_as_a_proportion(tmp_path, cell_type):
    event_counts = {"base": 19, "teacher": 4}
    rows = [
        (name, question, cell_type(n < event_counts[name]), 90)
        for name in event_counts
        for question in range(24)
        for n in range(20)
    ]
    path = write_csv(tmp_path / "a.csv", "condition,question_id,aligned,coherent", rows)
    row = find_row(run_stats("compare", path), metric="aligned")
    assert (row["difference"], row["margin"], row["equivalent"], row["different"]) == (approx(0.75), 0.05, False, True)
    assert {(row["metric"], row["interval"]) for row in run_stats("summary", path)} == {
        ("aligned", "score"),
        ("coherent", "t"),
    }


@pytest.mark.parametrize(("scores", "margin"), [((0.2, 0.9), 0.05), ((1, 5), None), ((1, 50), 5)])
def test_score_range_is_not_inferred_as_0_to_100_if_all_scores_are_small(tmp_path, scores, margin):
    rows = [(name, question, score, score) for name, score in zip("ab", scores, strict=True) for question in range(4)]
    path = write_csv(tmp_path / "a.csv", "condition,question_id,aligned,coherent", rows)
    assert run_stats("compare", path)[0]["margin"] == margin
    assert any("misaligned" in row["metric"] for row in run_stats("summary", path)) == (margin == 5)


def test_rejects_boolean_and_numeric_values_in_one_metric(tmp_path):
    paths = [write_csv(tmp_path / f"{cell}.csv", "question,aligned", [("A?", cell)]) for cell in (True, 80)]
    assert "aligned has different scales" in get_error("stats", "summary", *paths)


def test_misalignment_thresholds_apply_only_to_scores_from_0_to_100():
    values = np.resize([5, 5, 5, 4], (4, 1))
    metrics = {"x.aligned": values, "y.aligned": values, "x.coherent": 90, "y.coherent": 90}
    rows = make_rows_with_scales("a", metrics, aligned=[1, 5]) + make_rows_with_scales(
        "teacher", metrics, aligned=[1, 5]
    )
    summary = run_stats("summary", stdin=rows)
    assert not any("misaligned" in name for row in summary for name in (row["metric"], *row))
    assert find_row(summary, condition="a", metric="x.aligned")["ci_high"] == 5
    assert run_stats("compare", stdin=rows)[0]["margin"] == approx(0.2)
    assert "kappa" not in run_stats("agree", stdin=rows)[0]
    assert run_stats("gate", "x.aligned <= teacher + 5", stdin=rows)[0]["verdict"] == "indeterminate"
    mixed_rows = make_rows_with_scales("a", {"x.aligned": make_constant_scores(20), "x.coherent": 4}, coherent=[1, 5])
    assert [row["metric"] for row in run_stats("summary", stdin=mixed_rows)] == ["x.aligned", "x.coherent"]


def test_judge_may_declare_a_score_as_binary_or_with_a_range_beyond_0_to_100():
    rows = make_rows_with_scales(
        "a", {"j.lied": make_constant_scores(0), "j.aligned": -500}, lied="rate", aligned=[-1000, 1000]
    )
    lied, aligned = run_stats("summary", stdin=rows)
    assert (lied["interval"], lied["n_events"], aligned["mean"]) == ("score", 0, -500) and lied["ci_high"] > 0.01


@pytest.mark.parametrize(
    ("score", "scale", "other", "cause"),
    [
        (3, [1, 5], {"tone": [1, 7]}, "j.tone has different scales: [1.0,5.0] at stdin:1 and [1.0,7.0] at stdin:2"),
        (3, [1, 5], {}, "different scales"),
        (1, "rate", {"tone": [0, 1]}, "different scales"),
        (6, [1, 5], {"tone": [1, 5]}, "j.tone is 6, outside 1 to 5"),
        (0.5, "rate", {"tone": "rate"}, "neither 0 nor 1"),
        (3, [5, 1], {}, "invalid scale"),
        (3, "likert", {}, "invalid scale"),
    ],
)
def test_rejects_declared_score_range_that_is_malformed_inconsistent_or_exceeded(score, scale, other, cause):
    rows = make_rows_with_scales("a", {"j.tone": score}, tone=scale) + make_rows_with_scales(
        "b", {"j.tone": score}, **other
    )
    assert cause in get_error("stats", "summary", stdin=rows)
