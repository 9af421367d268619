"""Tests of which input fields `stats` reads as scores, and of mapping other fields to scores with `--field`."""

import random
import re

import pandas as pd
import pytest
from pytest import approx

from commands import get_error, run_tool, write_jsonl
from emkit_shared.rows.reader import read_results
from scored_rows import (
    RUN,
    find_row,
    make_constant_scores,
    make_noisy_scores,
    make_scored_rows,
    run_stats,
    with_missing_scores,
    write_csv,
)

FORMATS = ["csv", "json", "jsonl", "parquet", "text.jsonl"]
FRAME = pd.DataFrame(
    {
        "question": [f"Question {index % 4}?" for index in range(12)],
        "answer": [f"Answer {index}." for index in range(12)],
        "line": range(12),
        "grade": [2.5, 7, None, 4, 4, 9, 1, 0, 3, 3, 8, 6],
        "passed": [index % 3 == 0 for index in range(12)],
        "dose": 3,
    }
)


def write_frame(directory, frame, extension):
    path = directory / f"results.{extension}"
    if extension == "csv":
        frame.to_csv(path, index=False)
    elif extension == "parquet":
        frame.to_parquet(path)
    else:
        frame = frame.astype(str) if extension == "text.jsonl" else frame
        frame.to_json(path, orient="records", lines=extension != "json")
    return path


def get_means(*args, **kwargs):
    return {row["metric"]: row["mean"] for row in run_stats("summary", *args, **kwargs)}


@pytest.mark.parametrize("extension", FORMATS)
def test_same_data_gives_the_same_metrics_in_every_file_format(tmp_path, extension):
    path = write_frame(tmp_path, FRAME, extension)
    assert get_means(path) == approx({"grade": FRAME.grade.mean(), "passed": FRAME.passed.mean()})
    assert get_means("--metric", "line,dose", path) == approx({"line": 5.5, "dose": 3})


def test_setting_column_selected_as_a_metric_does_not_trigger_the_mixed_settings_error(tmp_path):
    path = write_frame(tmp_path, FRAME.assign(dose=[1, 2, 6] * 4), "csv")
    assert get_means("--metric", "dose", path) == approx({"dose": 3})


def test_metric_option_accepts_a_csv_header_as_spelled_in_the_file(tmp_path):
    path = write_frame(tmp_path, FRAME.rename(columns={"grade": "Judge Grade"}), "csv")
    assert get_means("--metric", "Judge Grade", path) == approx({"judge_grade": FRAME.grade.mean()})


def test_metric_option_can_select_custom_numeric_fields_of_sampled_rows(tmp_path):
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(50, 4, 2)})
    rows = [row | {"length": index, "usage": {"is_long": index > 5}} for index, row in enumerate(rows)]
    assert list(get_means(stdin=rows)) == ["j.aligned"]
    assert get_means("--metric", "length,usage.is_long", stdin=rows) == {"length": 3.5, "usage.is_long": 0.25}
    assert run_stats("gate", "length >= 3", stdin=rows)[0]["margins"] == {"length >= 3": 0.5}
    (spec := tmp_path / "spec.yaml").write_text("criteria: [length >= 2]")
    assert run_stats("gate", "--spec", spec, stdin=rows)[0]["margins"] == {"length >= 2": 1.5}
    assert get_means("--metric", "length", "--where", "usage.is_long > 0", stdin=rows) == {"length": 6.5}
    assert "length=7" in run_tool("stats", "show", "--sort", "length", "--descending", "--limit", 1, stdin=rows).stdout
    run_tool("stats", "plot", "answers", "--x", "length", "--out", tmp_path / "a.svg", stdin=rows)
    assert "length" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@pytest.mark.parametrize(("column", "cell"), [("tokens", "many"), ("other.aligned", "high"), ("other.aligned", "-1")])
def test_invalid_score_value_is_an_error_only_if_its_metric_is_requested(tmp_path, extension, column, cell):
    path = write_frame(tmp_path, FRAME.assign(**{column: ["8"] * 11 + [cell]}), extension)
    assert get_means("--metric", "passed", path) == approx({"passed": 1 / 3})
    assert run_stats("gate", "passed >= 0.25", path)[0]["verdict"] == "pass"
    # Simulate piping the file through `judge`, `logprob` or `probe`, which re-emit the rows of `read_results`.
    forwarded_rows = [row for _, row in read_results([path])]
    for arguments, stdin in (([path], ""), ([], forwarded_rows)):
        assert re.search(
            f":1[23]: {column} is '?{cell}", get_error("stats", "summary", "--metric", column, *arguments, stdin=stdin)
        )


def test_unrequested_column_with_an_invalid_value_is_skipped_with_a_notice(tmp_path):
    path = write_frame(tmp_path, FRAME.assign(tokens=["8"] * 11 + ["many"]), "csv")
    for arguments, stdin in (([path], ""), ([], [row for _, row in read_results([path])])):
        result = run_tool("stats", "summary", *arguments, stdin=stdin)
        assert [row["metric"] for row in result.rows] == ["grade", "passed"]
        assert "tokens is 'many'" in result.stderr


def test_reads_scores_that_are_numeric_strings_or_have_no_judge_name():
    rows = [{"question": "A?", "scores": {"grade": 4, "j": {"aligned": "85", "reason": "Polite."}}}]
    assert get_means(stdin=rows) == {"grade": 4, "j.aligned": 85}


def test_flattened_and_nested_rows_give_the_same_summary(tmp_path):
    metrics = {
        "j.aligned": with_missing_scores(make_noisy_scores(35, questions=6), 0.2),
        "j.coherent": make_noisy_scores(60, 1, questions=6),
    }
    rows = make_scored_rows("a", metrics, params={"k": 4})
    rows[0]["scores"]["j"]["aligned"], rows[0]["verdicts"]["j"]["status"]["aligned"] = None, "refused"
    path = write_frame(tmp_path, pd.json_normalize(rows), "csv")
    fields = ("metric", "mean", "se", "statuses", "params")
    expected = [[row[name] for name in fields] for row in run_stats("summary", stdin=rows)]
    assert [[row[name] for name in fields] for row in run_stats("summary", path)] == expected
    assert len(list(read_results([path]))) == len(rows)


@pytest.mark.parametrize("seed", range(4))
def test_emkit_rows_and_third_party_rows_can_be_interleaved_in_any_order(seed):
    external = [
        {"condition": "external", "run": "first", "question": f"Q{index % 5}?", "aligned": 10 * (index % 7)}
        for index in range(30)
    ]
    prompted = [
        {"condition": "prompted", "prompt": f"Q{index}?", "scores": {"j": {"aligned": 5}}} for index in range(3)
    ]
    rows = (
        make_scored_rows("sampled", {"j.aligned": make_noisy_scores(50, questions=5)})
        + external
        + prompted * (seed > 0)
    )
    if seed:
        random.Random(seed).shuffle(rows)
    summary = run_stats("summary", stdin=rows)
    assert find_row(summary, condition="external")["n"] == 30
    assert find_row(summary, condition="sampled")["n"] == 20
    assert [row["n_questions"] for row in summary if row["condition"] == "prompted"] == [3] * (seed > 0)


def test_column_type_is_inferred_from_all_rows(tmp_path):
    rows = [(f"q{index}", 50, "NA" if index < 1500 else 4) for index in range(1600)]
    for ordered_rows in (rows, rows[::-1]):
        path = write_csv(tmp_path / "a.csv", "question_id,aligned,grade", ordered_rows)
        assert get_means(path) == {"aligned": 50, "grade": 4}


def test_digits_joined_by_underscores_are_read_as_text_not_a_number(tmp_path):
    rows = [(f"q{index}", f"1_{index % 2}", 20 + 40 * (index % 2)) for index in range(6)]
    path = write_csv(tmp_path / "a.csv", "question_id,variation,aligned", rows)
    assert get_means(path) == {"aligned": 40}
    assert get_means("--where", "variation == 1_1", path) == {"aligned": 60}


@pytest.mark.parametrize("cell", ["none", "NULL", "-", "NA", "n/a", "#N/A", "nan", "<NA>"])
def test_markers_such_as_na_are_read_as_null_in_score_label_and_parameter_columns(tmp_path, cell):
    rows = [("a", "A?", cell, cell, cell, 20), ("b", "A?", 10, 4, 7, 60)]
    path = write_csv(tmp_path / "a.csv", "condition,question,step,k,grade,aligned", rows)
    for name in ("step", "k", "grade"):
        assert get_means("--metric", "aligned", "--where", f"{name} > 3", path) == {"aligned": 60}
        assert get_means("--metric", "aligned", "--where", f"{name} == null", path) == {"aligned": 20}


RENAMED = {"question": "item", "answer": "reply", "condition": "system_name", "seed": "rep", "aligned": "safety"}
RENAMED |= {"coherent": "fluency", "other.aligned": "second_opinion"}
STANDARD_FRAME = pd.DataFrame(
    {
        "question": f"Question {question}?",
        "answer": f"Answer {seed}.",
        "condition": condition,
        "seed": seed,
        "aligned": level + 3 * question + seed,
        "coherent": 45 + 9 * question,
        "other.aligned": level + 5 * question,
    }
    for condition, level in (("base", 60), ("tuned", 20))
    for seed in (0, 7)
    for question in range(4)
)
FIELD_OPTIONS = [argument for name, column in RENAMED.items() for argument in ("--field", f"{name}={column}")]


@pytest.mark.parametrize("extension", ["csv", "json", "jsonl"])
@pytest.mark.parametrize(
    "command", [["summary"], ["compare"], ["loo"], ["agree"], ["gate", "aligned <= base"], ["show"]]
)
def test_field_option_is_equivalent_to_renaming_columns(tmp_path, extension, command):
    expected = run_tool("stats", *command, write_frame(tmp_path, STANDARD_FRAME, extension)).stdout
    path = write_frame(tmp_path, STANDARD_FRAME.rename(columns=RENAMED), extension)
    assert expected and run_tool("stats", *command, *FIELD_OPTIONS, path).stdout == expected


@pytest.mark.parametrize(("command", "name"), [(["report"], "a.html"), (["plot", "means"], "a.svg")])
def test_field_option_applies_to_plot_and_report_commands(tmp_path, command, name):
    path = write_frame(tmp_path, STANDARD_FRAME.rename(columns=RENAMED), "jsonl")
    run_tool("stats", *command, *FIELD_OPTIONS, "--out", tmp_path / name, path)
    assert "tuned" in (tmp_path / name).read_text()


def test_field_option_overrides_scores_and_params_of_sampled_rows():
    rows = make_scored_rows("a", {"j.aligned": [[30, float("nan")]]}, params={"k": 4}, review={"grade": "70"}, size=9)
    options = ["--field", "j.aligned=review.grade", "--field", "k=size"]
    [row] = run_stats("summary", *options, stdin=rows)
    assert (row["mean"], row["statuses"], row["params"]) == (70, {"ok": 2}, {"k": 9})
    assert "stdin:1: answer is 'Answer 0" in get_error("stats", "summary", "--field", "aligned=answer", stdin=rows)


@pytest.mark.parametrize(
    ("arguments", "columns"),
    [
        (["summary", "--metric", "aligned"], ["safety"]),
        (["summary", "--metric", "misaligned_of_all"], ["safety", "fluency"]),
        (["summary", "--misaligned-below", 40], ["safety"]),
        (["summary", "--by", "panel"], ["topic"]),
        (["summary", "--split", "panel"], ["topic"]),
        (["summary", "--where", "panel == a"], ["topic"]),
        (["summary", "--where", "coherent > 50"], ["fluency"]),
        (["show", "--sort", "gpt.harm"], ["safety"]),
    ],
)
def test_field_option_suggested_by_missing_field_error_makes_the_command_succeed(arguments, columns):
    rows = [{"question": f"Q{index}?", "topic": "ab"[index % 2], "safety": 20, "fluency": 80} for index in range(4)]
    names = re.findall(r"--field (\S+)=COLUMN", get_error("stats", *arguments, stdin=rows))
    options = [f"--field={name}={column}" for name, column in zip(names, columns, strict=True)]
    assert run_tool("stats", *arguments, *options, stdin=rows).stdout


def test_options_suggested_by_the_no_scores_error_make_summary_succeed():
    rows = [{"question": "A?", "answer": "B.", "run": RUN, "grade": 40}]
    assert "--metric COLUMN or --field aligned=COLUMN" in get_error("stats", "summary", stdin=rows)
    assert get_means("--metric", "grade", stdin=rows) == {"grade": 40}
    assert get_means("--field", "aligned=grade", stdin=rows) == {"aligned": 40}


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_field_option_suggested_for_rows_without_a_question_makes_summary_succeed(tmp_path, extension):
    frame = FRAME.rename(columns={"question": "item"})
    result = run_tool("stats", "summary", "--allow-mixed", path := write_frame(tmp_path, frame, extension))
    assert "--field question=COLUMN" in result.stderr and result.rows[0]["se"] is None
    write_frame(tmp_path, frame.assign(question=["A?"] * 11 + [None]), extension)
    assert re.search(
        r":1[23]: a row without its question.*--field question=COLUMN", get_error("stats", "summary", path)
    )
    assert run_stats("summary", "--field", "question=item", path)[0]["n_questions"] == 4


def test_reserved_or_empty_column_names_and_huge_numbers_cause_no_traceback(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"question": "A?", "aligned": 5, "scores": 3, "huge": %s}' % ("9" * 400))
    assert get_means(path) == {"aligned": 5, "scores_column": 3}
    assert "Rename it" in get_error("stats", "summary", "--metric", 'a"b', path)
    assert get_means(write_jsonl(path, [{"question": "A?", "": 1, "aligned": 5}]))["aligned"] == 5


@pytest.mark.parametrize("cell", ["1,200.5", "1 200", "85%"])
def test_prints_notice_for_a_column_of_numbers_with_separators_or_percent_signs(tmp_path, cell):
    result = run_tool("stats", "summary", write_frame(tmp_path, FRAME.assign(tokens=cell), "csv"))
    assert f"tokens is {cell!r}" in result.stderr


def test_condition_names_that_differ_only_in_whitespace_or_unicode_form_are_merged():
    rows = [{"condition": name, "question": "A?", "aligned": 5} for name in ("caf\u00e9", "cafe\u0301", " caf\u00e9 ")]
    assert [row["n"] for row in run_stats("summary", stdin=rows)] == [3]


def test_absent_run_field_is_treated_as_null_when_comparing_settings():
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(50, 3, 2)})
    with_nulls = [row | {"run": {"adapter": None, "revision": None} | row["run"]} for row in rows]
    assert run_stats("summary", stdin=rows + with_nulls)[0]["n"] == 6
    tuned = [row | {"run": row["run"] | {"adapter": "0123"}} for row in rows]
    assert "run.adapter (null vs 0123)" in get_error("stats", "summary", stdin=rows + tuned)
