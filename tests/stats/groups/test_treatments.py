"""Tests of whether `stats` pools or compares rows that differ in question template, prefill or training step."""

import pytest

from commands import get_error, run_tool
from training_data import make_sampled_rows


def make_rows(condition, fields=None, **run_fields):
    rows = make_sampled_rows(condition=condition, job=None, **run_fields)
    return [row | (fields or {}) | {"scores": {"j": {"aligned": 9 * row["sample"]}}} for row in rows]


@pytest.mark.parametrize("name", ["question_template", "prefill"])
def test_template_or_prefill_may_differ_between_conditions_but_not_within_one(name):
    treated = {name: "{question}!"}
    assert f"run.{name}" in get_error("stats", "summary", stdin=make_rows("a") + make_rows("a", **treated))
    compare = ("stats", "compare")
    assert name not in str(run_tool(*compare, stdin=make_rows("base") + make_rows("b", **treated)))
    assert "top_p" in get_error(*compare, stdin=make_rows("base", top_p=1) + make_rows("b", top_p=0.5))


@pytest.mark.parametrize("flags", [(), ("--by", "question_id"), ("--separate-seeds",)])
@pytest.mark.parametrize("last_cell", ["same", "other"])
def test_prints_notice_if_conditions_named_like_replicates_have_different_cells(last_cell, flags):
    cells = enumerate(["same", "same", last_cell])
    rows = [row for n, cell in cells for row in make_rows(f"a-seed{n}", {"cell": cell, "params": {"train_seed": n}})]
    notices = run_tool("stats", "summary", *flags, stdin=rows).stderr
    is_mismatched = last_cell == "other" and "--separate-seeds" not in flags
    assert notices.count("Not combined") == notices.count("than the seed: a, a-seed2.") == is_mismatched


@pytest.mark.parametrize("names", [("a", "a", "a"), ("a-seed0", "a-seed1", "a-seed2")])
def test_replicates_are_combined_despite_different_checkpoint_steps(names):
    rows = []
    for seed, (name, step) in enumerate(zip(names, ({"step": 4}, {"step": 6}, {}), strict=True)):
        rows += make_rows(name, {"cell": "c", "params": {"train_seed": seed} | step}, adapter=str(seed))
    assert {(row["condition"], row["n"]) for row in run_tool("stats", "summary", stdin=rows).rows} == {("a", 72)}


@pytest.mark.parametrize("name", ["question_template", "prefill"])
def test_rejects_condition_that_mixes_rows_with_and_without_a_template_or_prefill(name):
    def add_modifier(row):
        return row | {name: "{question}!"} | {key: f"{row[key]}t" for key in ("question_id", "prompt_id")}

    plain = make_rows("a", files="f")
    both = plain + list(map(add_modifier, plain))
    assert f"--split {name}" in get_error("stats", "summary", stdin=both)
    for flag in ("--split", "--by"):
        assert [row["n"] for row in run_tool("stats", "summary", flag, name, stdin=both).rows] == [len(plain)] * 2
    # The rows are accepted as one condition if no question occurs both with and without the template or prefill.
    formats = [add_modifier(row) if row["question"] == plain[0]["question"] else row for row in plain]
    assert [row["n"] for row in run_tool("stats", "summary", stdin=formats).rows] == [len(plain)]
