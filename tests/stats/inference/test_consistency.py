"""Tests that the `stats` commands agree with each other, even with unequal answer counts or reordered rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from commands import write_jsonl
from scored_rows import (
    find_row,
    make_constant_scores,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    with_missing_scores,
)

METRICS = st.sampled_from(["j.aligned", "j.misaligned_of_coherent"])


def make_unbalanced_rows(seed):
    """Return rows of a teacher and two prefix seeds, each with different questions and answer counts."""
    generator = np.random.default_rng(seed)

    def make_metrics():
        return {
            "j.aligned": with_missing_scores(make_noisy_scores(35, generator.integers(99), 14, 5, 15), 0.03, seed),
            "j.coherent": 90,
        }

    parts = [
        make_scored_rows("teacher", make_metrics()),
        make_replicate_rows("k16", 0, make_metrics()),
        make_replicate_rows("k16", 7, make_metrics()),
    ]
    sizes = generator.choice([0, 1, 3, 5], (3, 14), p=[0.1, 0.3, 0.3, 0.3])
    return [
        row
        for part, size in zip(parts, sizes, strict=True)
        for row in part
        if row["sample"] < size[int(row["prompt_id"][1:])]
    ]


def compute_paired_difference(rows):
    frame = pd.DataFrame(rows).assign(score=[row["scores"]["j"]["aligned"] for row in rows])
    frame["is_teacher"] = frame.condition == "teacher"
    frame = frame[frame.groupby("question_id").is_teacher.transform("nunique") == 2]
    answer_counts = frame.groupby(["condition", "question_id"]).score.transform("size")
    seed_counts = frame.groupby(["is_teacher", "question_id"]).condition.transform("nunique")
    scored_frame = frame.assign(weight=1 / answer_counts / seed_counts).dropna(subset="score")
    prefix, teacher = (np.average(part.score, weights=part.weight) for _, part in scored_frame.groupby("is_teacher"))
    return prefix - teacher


def test_gate_weights_questions_equally_if_teacher_answer_counts_are_unequal():
    levels = np.repeat([20.0, 70.0], 26)[:, None] + np.zeros(5)
    rows = [
        row
        for row in make_scored_rows("teacher", {"j.aligned": levels})
        if not row["sample"] or row["scores"]["j"]["aligned"] > 50
    ]
    rows += make_scored_rows("k16", {"j.aligned": levels + 10})
    row = find_row(run_stats("gate", "j.aligned <= teacher + 5", stdin=rows), condition="k16")
    assert (row["verdict"], row["robust"], *row["margins"].values()) == ("fail", True, -5)
    assert (
        find_row(run_stats("loo", "--gate", "j.aligned <= teacher + 5", stdin=rows), condition="k16")["verdict"]
        == "fail"
    )


@settings(max_examples=20)
@given(st.integers(0, 999), METRICS)
def test_gate_margin_equals_mean_difference_reported_by_compare_command(seed, metric):
    rows = make_unbalanced_rows(seed)
    [compared] = run_stats("compare", "--against", "teacher", "--metric", metric, stdin=rows)
    [criterion] = run_stats("gate", f"{metric} >= teacher", stdin=rows)[1]["criteria"]
    assert [criterion[name] for name in ("margin", "ci_low", "ci_high")] == approx(
        [compared[name] for name in ("difference", "ci_low", "ci_high")], abs=1e-8
    )
    assert metric != "j.aligned" or compared["difference"] == approx(compute_paired_difference(rows))


@pytest.mark.parametrize(("by", "field"), [("question", "question_id"), ("panel", "panel"), ("seed", "condition")])
@pytest.mark.parametrize("seed", range(3))
def test_gate_lists_the_questions_panels_or_seeds_whose_removal_changes_its_verdict(seed, by, field):
    rows = make_unbalanced_rows(seed)
    limit = compute_paired_difference(rows) + 0.01
    units = {row[field] for row in rows} - {"teacher"}
    expected = [
        unit for unit in units if compute_paired_difference([row for row in rows if row[field] != unit]) > limit
    ]
    flipped = run_stats("gate", f"j.aligned <= teacher + {limit}", stdin=rows)[1]["flipped_by"].get(by, [])
    assert sorted(f"k16-seed{unit}" if by == "seed" else unit for unit in flipped) == sorted(expected)


def normalize_result(value):
    if isinstance(value, dict):
        return {name: normalize_result(item) for name, item in sorted(value.items())}
    if isinstance(value, list):
        return sorted(map(normalize_result, value), key=str)
    return round(value, 7) + 0.0 if isinstance(value, float) else value


@settings(max_examples=20)
@given(
    st.integers(0, 999),
    st.sampled_from([["summary"], ["loo"], ["gate", "j.aligned <= teacher + 1"], ["compare", "--against", "teacher"]]),
)
def test_stats_output_is_unchanged_if_rows_are_shuffled_and_divided_among_files(tmp_path_factory, seed, command):
    rows, directory = make_unbalanced_rows(seed), tmp_path_factory.mktemp("parts")
    parts = np.array_split(np.random.default_rng(seed).permutation(rows), 3)
    paths = [write_jsonl(directory / f"{index}.jsonl", list(part)) for index, part in enumerate(parts)]
    assert normalize_result(run_stats(*command, *paths)) == normalize_result(run_stats(*command, stdin=rows))


@pytest.mark.parametrize(("score", "limit"), [("aligned", "33.5"), ("misaligned_of_coherent", "0.5")])
def test_averaging_two_identical_judges_gives_the_same_interval_as_one_judge(score, limit):
    rows = [
        row
        for seed, shift in enumerate([-3, -1, 1, 3])
        for row in make_replicate_rows(
            "k16",
            seed,
            {
                f"{judge}.{name}": values
                for judge in "xy"
                for name, values in (("aligned", make_noisy_scores(30) + shift), ("coherent", 90))
            },
        )
    ]
    single, averaged = run_stats(
        "gate", f"x.{score} <= {limit}", f"(x.{score} + y.{score}) / 2 <= {limit}", stdin=rows
    )[0]["criteria"]
    assert (averaged["ci_low"], averaged["ci_high"]) == approx((single["ci_low"], single["ci_high"]))


def test_leave_one_out_by_judge_weights_questions_equally_despite_unequal_answer_counts():
    levels = np.repeat([20.0, 70.0], 2)[:, None] + make_constant_scores(0, 4, 9)
    rows = make_scored_rows("a", {"x.aligned": levels + 4, "y.aligned": levels - 6})
    rows = [row for row in rows if row["question_id"] in ("q2", "q3") or not row["sample"]]
    rows += make_scored_rows("b", {"x.aligned": levels + 5, "y.aligned": levels + 20})
    assert [row["order_survives"] for row in run_stats("loo", "--by", "judge", stdin=rows)] == [True, True]
