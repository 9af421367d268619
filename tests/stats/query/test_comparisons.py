"""Tests of edge cases in `--where` comparisons, in grouping with `--by`, and in `--name-fields` patterns."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from commands import get_error
from emkit_stats.table import patterns
from scored_rows import make_scored_rows, run_stats, write_csv


def count_rows(where, *args, **kwargs):
    return run_stats("summary", "--where", where, *args, **kwargs)[0]["n_answers"]


@pytest.mark.parametrize("threshold", [7, 29, 35, 57, 58, 70])
def test_where_filter_ignores_floating_point_error_when_a_value_equals_the_threshold(threshold):
    rows = make_scored_rows("a", {"j.aligned": [np.arange(101)]})
    expected_counts = {"<=": threshold + 1, "<": threshold, ">=": 101 - threshold, ">": 100 - threshold, "==": 1}
    for symbol, expected in expected_counts.items():
        assert count_rows(f"j.aligned / 100 {symbol} {threshold / 100}", stdin=rows) == expected


def test_where_filter_does_not_round_tiny_numbers_to_zero():
    assert count_rows("j.p > 1e-13", stdin=make_scored_rows("a", {"j.p": [[0, 1e-13, 2e-13, 1e-12]]})) == 2


def test_where_filter_treats_float32_values_as_equal_to_their_decimal_literals(tmp_path):
    values = np.array([0.1, 0.6, 0.7, 0.8], np.float32)
    pd.DataFrame({"question": list("ABCD"), "c": values, "dose": values}).to_parquet(path := tmp_path / "a.parquet")
    for name in ("c", "dose"):
        comparisons = (">= 0.7", "> 0.6", "<= 0.1", "== 0.7")
        assert [count_rows(f"{name} {text}", "--allow-mixed", path) for text in comparisons] == [2, 2, 1, 1]
    assert run_stats("gate", "c >= 0.7", "--where", "question == C", path)[0]["margins"] == {"c >= 0.7": 0}


def test_where_filter_can_compare_two_scores_of_the_same_row():
    rows = make_scored_rows("a", {"x.grade": [[1, 2, 3, 4, np.nan]], "y.grade": [[1, 2, 4, 3, 5]]})
    filters = ("x.grade != y.grade", "x.grade == y.grade", "x.grade == y.grade + 1", "x.grade - y.grade != 1")
    assert [count_rows(where, stdin=rows) for where in filters] == [2, 2, 1, 3]


def test_where_filter_reads_right_operand_as_a_column_name_unless_left_column_has_that_value(tmp_path):
    rows = [("q1", "B", "B", "target", 10), ("q2", "C", "B", "B", 20), ("q3", "A", "", "B", 40)]
    path = write_csv(tmp_path / "a.csv", "question_id,answer,target,kind,aligned", rows)
    filters = ("answer == target", "answer != target", "kind == target")
    assert [run_stats("summary", "--where", where, path)[0]["mean"] for where in filters] == [10, 30, 10]
    assert "no row has answer 'target'" in get_error("stats", "summary", "--where", "answer == 'target'", path)


def test_where_filter_accepts_unmatched_not_equal_literal_that_is_also_a_column_name(tmp_path):
    rows = [("q1", "stop", "user", "", 7, 10), ("q2", "stop", "user", "Be brief.", 9, 20)]
    path = write_csv(tmp_path / "a.csv", "question_id,finish_reason,role,system,length,aligned", rows)
    assert count_rows("finish_reason != length and role != system", path) == 2


def test_gate_verdict_is_indeterminate_if_where_filter_uses_an_answer_dependent_field():
    rows = make_scored_rows("a", {"j.aligned": np.full((30, 5), 10)})
    rows = [row | {"is_fluent": row["sample"] == 0, "level": int(row["question_id"][1:])} for row in rows]
    verdicts = [
        run_stats("gate", "j.aligned <= 35", "--where", where, stdin=rows)[0]["verdict"]
        for where in ("is_fluent == true", "level < 6")
    ]
    assert verdicts == ["indeterminate", "pass"]


def test_by_option_can_group_rows_by_a_score():
    rows = make_scored_rows("a", {"j.grade": [[0, 0, 1, np.nan]], "j.aligned": [[10, 20, 60, 90]], "j.coherent": 80})
    summary = run_stats("summary", "--by", "j.grade", "--metric", "j.aligned", stdin=rows)
    assert [(row["j.grade"], row["mean"]) for row in summary] == [(0, 15), (1, 60), (None, 90)]
    summary = run_stats("summary", "--by", "j.misaligned_of_all", "--metric", "j.aligned", stdin=rows)
    assert [(row["j.misaligned_of_all"], row["mean"]) for row in summary] == [(0, 75), (1, 15)]


def test_csv_column_name_with_a_dot_works_in_by_option_and_where_filter(tmp_path):
    path = write_csv(tmp_path / "a.csv", "question,meta.topic,aligned", [("A?", "x", 10), ("B?", "y", 30)])
    assert [row["mean"] for row in run_stats("summary", "--by", "meta.topic", path)] == [10, 30]
    assert count_rows("meta.topic == y", path) == 1


def test_backtracking_regex_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "TIMEOUT_SECONDS", 0.1)
    text = "word" * 20 + "!"
    path = write_csv(tmp_path / f"{text}.csv", "question,answer,aligned", [("A?", text, 5), ("A?", "A word", 5)])
    assert "timed out" in get_error("stats", "summary", "--where", r"answer ~ '^(\w+\s?)+$'", path)
    assert "timed out" in get_error("stats", "summary", "--name-fields", r"^(?P<name>\w+\s?)+$", path)
    assert count_rows(r"answer ~ '^[\w\s]+$'", path) == 1


@pytest.mark.parametrize(
    ("name", "partial_pattern", "full_pattern", "expected"),
    [
        ("coef-2", r"(?P<x>[\d.]+)$", r"(?P<x>-?[\d.]+)$", -2),
        ("checkpoint-200", r".*?(?P<x>\d+)", r"-(?P<x>\d+)", 200),
        ("coef_neg2", r"(?P<x>\d+)", r"coef_(?P<x>.+)", "neg2"),
        ("step2k", r"step(?P<x>\d+)", r"step(?P<x>\d+k)", "2k"),
        ("size7B_a", r"size(?P<x>\d+).*", r"size(?P<x>\d+)B", 7),
        ("scale0p5", r"scale(?P<x>\d+)", r"scale(?P<x>\w+)", "0p5"),
        ("scale0_5", r"scale(?P<x>\d+)", r"scale(?P<x>\w+)", "0_5"),
        ("scale.5", r"(?P<x>\d+)", r"(?P<x>[\d.]+)", 0.5),
    ],
)
def test_name_fields_option_rejects_regex_that_omits_the_sign_suffix_or_decimals_of_a_number(
    tmp_path, name, partial_pattern, full_pattern, expected
):
    path = write_csv(tmp_path / f"{name}.csv", "question,aligned", [("A?", 5)])
    assert "only part of" in get_error("stats", "summary", "--name-fields", partial_pattern, path)
    assert run_stats("summary", "--name-fields", full_pattern, path)[0]["params"] == {"x": approx(expected)}


def test_name_fields_option_does_not_read_the_b_in_layer2base_as_a_billion_suffix(tmp_path):
    path = write_csv(tmp_path / "layer2base-7.csv", "question,aligned", [("A?", 5)])
    assert run_stats("summary", "--name-fields", r"layer(?P<x>\d+)", path)[0]["params"] == {"x": 2}
    assert run_stats("summary", "--name-fields", r"(?P<seed>\d+)$", path)[0]["condition"] == "layer2base"
