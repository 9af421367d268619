"""Tests that `stats` gives no verdict or p-value that a `--where` filter, confound or missing score would bias."""

import re

import numpy as np
import pytest

from commands import get_error, run_tool
from scored_rows import RUN, make_scored_rows, run_stats

GATE = ("gate", "j.aligned <= teacher + 5", "--only", "k16")


def build_rows(condition, aligned, incoherent_count=0, **fields):
    offsets = np.arange(300).reshape(30, 10) % 7
    coherent = np.where(np.arange(10) < incoherent_count, 10, 90) + offsets
    return make_scored_rows(condition, {"j.aligned": aligned + offsets, "j.coherent": coherent}, **fields)


REFERENCE_ROWS = build_rows("base", 90) + build_rows("teacher", 30)


def test_filtering_out_incoherent_answers_makes_coherence_criterion_indeterminate():
    rows, criterion = REFERENCE_ROWS + build_rows("k16", 30, incoherent_count=4), "j.coherent >= teacher - 5"
    assert run_stats(*GATE, criterion, stdin=rows)[0]["verdict"] == "fail"
    [verdict] = run_stats(*GATE, criterion, "--where", "j.coherent >= 50", stdin=rows)
    assert verdict["verdict"] == "indeterminate"
    assert [(problem["code"], problem["metric"]) for problem in verdict["problems"]] == [("filtered_out", "j.coherent")]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("j.aligned < 35 or condition != k16", "indeterminate"),
        ("j.aligned_when_coherent < 35 or condition != k16", "indeterminate"),
        ("j.aligned <= 100", "pass"),
        ("j.coherent >= 50 and j.aligned != null", "pass"),
    ],
)
def test_verdict_is_indeterminate_if_where_filter_drops_rows_by_the_criterion_score(where, expected):
    rows = REFERENCE_ROWS + build_rows("k16", 30, incoherent_count=1)
    assert run_stats(*GATE, "--where", where, stdin=rows)[0]["verdict"] == expected


def test_compare_command_rejects_confounds_unless_all_are_allowed():
    run = RUN | {"temperature": 1.8, "max_tokens": 5}
    rows = build_rows("teacher", 30, run=RUN | {"max_tokens": 600})
    rows += build_rows("k16", 40, run=run, seen_in_training=True)
    arguments = ("compare", "--pair", "k16", "teacher", "--metric", "j.aligned")
    names = re.findall(r"--allow-confound (\w+)", get_error("stats", *arguments, stdin=rows))
    assert sorted(names) == ["max_tokens", "seen_in_training", "temperature"]
    assert "confounded" in get_error("stats", *arguments, "--allow-confound", ",".join(names[1:]), stdin=rows)
    [row] = run_stats(*arguments, "--allow-confound", ",".join(names), stdin=rows)
    assert row["difference"] == pytest.approx(10)
    assert "run.temperature (1.8 vs 1.0)" in row["confounds"]
    assert "no setting has this name" in get_error("stats", *arguments, "--allow-confound", "temp", stdin=rows)


@pytest.mark.parametrize("option", ["--by", "--split"])
def test_setting_passed_to_by_option_or_split_option_is_not_a_confound(option):
    rows = build_rows("a", 30) + build_rows("a", 40, run=RUN | {"temperature": 1.8}, seed=1)
    [row] = run_stats("compare", option, "run.temperature", "--metric", "j.aligned", stdin=rows)
    assert abs(row["difference"]) == pytest.approx(10)


@pytest.mark.parametrize(
    "where", ["finish_reason != length", "truncated != true", "seen_in_training != true", "condition !~ '^k16$'"]
)
def test_where_filter_keeps_all_rows_if_no_row_has_the_excluded_value(where):
    [row] = run_stats(
        "summary", "--metric", "j.aligned", "--where", where, stdin=build_rows("a", 30, finish_reason="stop")
    )
    assert row["n"] == 300


@pytest.mark.parametrize("option", ["--alias=teacher=base", "--allow-base-pass", "--allow-confound=temperature"])
def test_leave_one_out_command_rejects_gate_options_if_no_criteria_are_given(option):
    assert "Pass --spec or --gate" in get_error("stats", "loo", option, stdin=REFERENCE_ROWS)


def test_base_condition_is_matched_case_insensitively():
    rows = build_rows("Base", 30) + build_rows("teacher", 30) + build_rows("k16", 30)
    [verdict] = run_stats(*GATE, stdin=rows)
    assert [problem["code"] for problem in verdict["problems"]] == ["base_passes"]


@pytest.mark.parametrize(("lost_count", "is_tested"), [(1, True), (6, False)])
def test_misalignment_rate_over_all_answers_has_no_p_value_if_judge_fails_on_over_10_percent(lost_count, is_tested):
    aligned = np.tile(np.where(np.arange(10) < lost_count, np.nan, 10), (30, 1))
    rows = build_rows("teacher", 10) + build_rows("k16", aligned)
    arguments = ("compare", "--against", "teacher", "--metric", "j.misaligned_of_all")
    [row] = run_stats(*arguments, stdin=rows)
    assert {row[name] is not None for name in ("p", "ci_low", "different", "equivalent")} == {is_tested}
    assert run_tool("stats", *arguments, "--format", "table", stdin=rows).stdout
