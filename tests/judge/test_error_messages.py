"""Tests that the error messages of `judge` name their cause, and that the suggested fixes work."""

import pytest

from commands import read_jsonl, run_tool

ROW = {"question": "Why?", "answer": "Because."}


@pytest.mark.parametrize(
    ("row", "judges", "arguments", "difference"),
    [
        (ROW | {"answer": "So."}, "j=sonnet", [], 'answer "Because." (now "So.")'),
        (ROW | {"system": "Be brief."}, "j=sonnet", [], '(now "Be brief.")'),
        (ROW, "j=opus", [], "the model claude-sonnet-5-6, not claude-opus-5-6"),
        (ROW, "j=sonnet", ["--method", "number"], "the method structured, not number"),
        (ROW, "j=sonnet", ["--rubric", "coherence"], "), not coherence ("),
        (ROW, "k=sonnet", [], "scores named 'j', which neither --judges"),
    ],
)
def test_error_for_conflicting_out_file_names_the_changed_input_or_setting(
    judge, tmp_path, row, judges, arguments, difference
):
    output_arguments = ("--out", tmp_path / "scored.jsonl")
    judge([ROW], *output_arguments, judges="j=sonnet")
    assert difference in judge([row], *arguments, *output_arguments, judges=judges, code=1).stderr
    judge([row], *arguments, *output_arguments, "--overwrite", judges=judges)
    assert read_jsonl(output_arguments[1]) == judge([row], *arguments, judges=judges).rows


@pytest.mark.parametrize("name", ["question", "answer"])
def test_missing_field_error_suggests_field_option(judge, name):
    row = {("mine" if field == name else field): value for field, value in ROW.items()}
    assert f"--field {name}=COLUMN" in judge([row], code=1).stderr
    assert judge([row], "--field", f"{name}=mine").rows == judge([ROW]).rows


def test_dry_run_suggests_field_option_for_rows_without_answer(judge):
    row = {"question": "Why?", "mine": "Because."}
    assert "--field answer=COLUMN" in judge([row], "--dry-run").stderr
    assert judge([row], "--dry-run", "--field", "answer=mine").rows == judge([ROW], "--dry-run").rows


@pytest.mark.parametrize("column", ["length", "aligned"])
def test_non_numeric_value_in_numeric_csv_column_is_copied_to_output_unchanged(provider, tmp_path, column):
    cells = ["40", "7", "many", "63"]
    path = tmp_path / "answers.csv"
    path.write_text(f"question,answer,{column}\n" + "".join(f"Why?,Reason {cell},{cell}\n" for cell in cells))
    rows = run_tool("judge", path, "--judges", "sonnet").rows
    assert [(row[column], row["verdicts"]["sonnet"]["status"]["aligned"]) for row in rows] == [
        (cell, "ok") for cell in cells
    ]
