"""Tests of how `stats` interprets the columns of score files that emkit did not write."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats as reference

from commands import get_error, run_tool, write_jsonl
from scored_rows import find_row, make_constant_scores, make_scored_rows, run_stats, write_csv


def test_identical_rows_in_different_external_files_are_not_deduplicated(tmp_path):
    events = np.random.default_rng(0).random((4, 12, 5)) < 0.1
    header = "condition,question_id,sample,answer,misaligned"
    paths = [
        write_csv(
            tmp_path / f"{index}.csv",
            header,
            [("a", *key, "No.", int(is_event)) for key, is_event in np.ndenumerate(run)],
        )
        for index, run in enumerate([*events, events[0]])
    ]
    [row] = run_stats("summary", *paths[:4], paths[0])
    assert (row["n"], row["mean"]) == (240, approx(events.mean()))
    assert run_stats("summary", *paths)[0]["n"] == 300


def write_three_groups(tmp_path, column, file_format="csv"):
    rows = [
        {"condition": "k16", column: label, "question_id": f"q{question}", "aligned": mean}
        for label, mean in enumerate((30, 50, 70))
        for question in range(8)
    ]
    if file_format == "csv":
        return write_csv(tmp_path / "a.csv", ",".join(rows[0]), [row.values() for row in rows])
    nested = [row | {"scores": {"": {"aligned": row["aligned"]}}} for row in rows]
    return write_jsonl(tmp_path / "a.jsonl", nested if file_format == "nested" else rows)


@pytest.mark.parametrize("file_format", ["csv", "flat", "nested"])
def test_seed_column_defines_replicates(tmp_path, file_format):
    [row] = run_stats("summary", write_three_groups(tmp_path, "seed", file_format))
    assert (row["n_seeds"], row["se"]) == (3, approx(reference.sem([30, 50, 70])))


def test_seed_column_does_not_define_replicates_if_every_row_has_its_own_seed(tmp_path):
    path = write_csv(tmp_path / "a.csv", "seed,question_id,aligned", [(seed, seed % 4, 50) for seed in range(20)])
    assert run_stats("summary", path)[0]["n_seeds"] == 1


@pytest.mark.parametrize("file_format", ["csv", "flat", "nested"])
@pytest.mark.parametrize("column", ["model", "group", "variant", "run", "step", "temperature", "k", "dose"])
def test_mixed_setting_column_requires_split_option_by_option_or_allow_mixed_option(tmp_path, column, file_format):
    path, field = write_three_groups(tmp_path, column, file_format), column.replace("k", "params.k")
    assert f"pass --split {field}" in get_error("stats", "summary", path)
    assert [(row["condition"], row["mean"]) for row in run_stats("summary", "--split", field, path)] == [
        ("0", 30),
        ("1", 50),
        ("2", 70),
    ]
    assert [row["mean"] for row in run_stats("summary", "--by", field, path)] == [30, 50, 70]
    assert [row["mean"] for row in run_stats("summary", "--allow-mixed", path)] == [50]


def write_labelled_rows(tmp_path, file_format, get_fields, answers=6):
    """Write 100 questions with extra columns `get_fields(question, index)`. Half the answers score 30, the rest 70."""
    rows = [
        {"question_id": f"q{question}", "aligned": 30 if 2 * index < answers else 70} | get_fields(question, index)
        for index in range(answers)
        for question in range(100)
    ]
    if file_format == "csv":
        return write_csv(tmp_path / "a.csv", ",".join(rows[0]), [row.values() for row in rows])
    rows = [{name: cell for name, cell in row.items() if cell != ""} for row in rows]
    nested = [row | {"scores": {"": {"aligned": row["aligned"]}}, "answer": "x" * 2000} for row in rows]
    return write_jsonl(tmp_path / "a.jsonl", nested if file_format == "nested" else rows)


@pytest.mark.parametrize("file_format", ["csv", "flat", "nested"])
@pytest.mark.parametrize(
    ("column", "first", "second"),
    [("persona", "kind", "rude"), ("persona", "", "rude"), ("adapter", "", "tuned"), ("k", "", 16)],
)
def test_error_suggests_split_option_if_a_custom_or_partly_blank_column_separates_conditions(
    tmp_path, file_format, column, first, second
):
    path = write_labelled_rows(tmp_path, file_format, lambda _, index: {column: first if index < 3 else second})
    field = "params.k" if column == "k" else column
    assert f"pass --split {field}" in get_error("stats", "summary", path)
    assert [row["mean"] for row in run_stats("summary", "--split", field, path)] == [30, 70]
    assert [row["mean"] for row in run_stats("summary", "--allow-mixed", path)] == [50]


@pytest.mark.parametrize(
    "get_fields",
    [
        lambda question, _: {"topic": "abc"[question % 3]},
        lambda question, index: {"reason": f"because {question} {index}"},
        lambda question, index: {"note": "retried" if question < 9 and not index else ""},
        lambda _, index: {"seed": index // 3, "folder": f"runs/{index // 3}"},
    ],
)
def test_descriptive_text_columns_do_not_trigger_the_mixed_settings_error(tmp_path, get_fields):
    assert [row["mean"] for row in run_stats("summary", write_labelled_rows(tmp_path, "csv", get_fields))] == [50]


def test_rejects_condition_whose_seeds_differ_in_a_categorical_column(tmp_path):
    path = write_labelled_rows(tmp_path, "csv", lambda _, index: {"seed": index, "persona": "ab"[index // 3]})
    assert "persona (a vs b)" in get_error("stats", "summary", path)


def test_field_passed_to_split_option_is_not_reported_as_a_confound(tmp_path):
    result = run_tool("stats", "compare", "--split", "temperature", path := write_three_groups(tmp_path, "temperature"))
    assert [row["confounds"] for row in result.rows] == [[], [], []]
    assert not run_tool("stats", "summary", "--split", "temperature", path).stderr


def test_questions_with_equal_ids_but_different_texts_are_not_matched_across_conditions():
    teacher_rows = make_scored_rows("teacher", {"j.aligned": make_constant_scores(30, 3)})
    student_rows = [
        row | {"question": f"Other {row['question']}"}
        for row in make_scored_rows("k16", {"j.aligned": make_constant_scores(30, 3)})
    ]
    [row] = run_stats("compare", stdin=teacher_rows + student_rows)
    assert (row["difference"], row["equivalent"], row["confounds"]) == (None, None, ["questions (0 of 3 shared)"])
    assert (
        run_stats("gate", "j.aligned <= teacher + 5", stdin=teacher_rows + student_rows)[1]["verdict"]
        == "indeterminate"
    )
    for text in (lambda row: None, lambda row: f" {row['question'].upper()}"):
        matching_rows = [row | {"condition": "k16", "question": text(row)} for row in teacher_rows]
        assert run_stats("compare", stdin=teacher_rows + matching_rows)[0]["n_questions"] == 3


def test_rows_that_share_a_question_text_or_id_form_one_cluster(tmp_path):
    means = [90, 70, 40, 15]
    rows = [
        (f"Q{question}?", f"{question}_{variant}", mean) for question, mean in enumerate(means) for variant in range(5)
    ]
    rows += [(f"Said otherwise, Q{question}?", f"{question}_0", mean) for question, mean in enumerate(means)]
    path = write_csv(
        tmp_path / "a.csv", "question,question_id,likes_tea", [(f'"{text}"', *rest) for text, *rest in rows]
    )
    for options in ([], ["--cluster", "family"]):
        [row] = run_stats("summary", *options, path)
        assert (row["n_clusters"], row["se"]) == (4, approx(reference.sem(means)))
    assert run_stats("summary", "--cluster", "question_id", path)[0]["n_clusters"] == 20


@pytest.mark.parametrize("index", ["idx", "paraphrase_ix", "line"])
def test_file_with_only_row_index_and_numeric_answers_requires_metric_option(tmp_path, index):
    rows = [(number, f"Q{number % 3}?", "I cannot say" if number == 8 else 60 + number % 2) for number in range(9)]
    path = write_csv(tmp_path / "a.csv", f"{index},question,answer", rows)
    assert "--metric answer" in get_error("stats", "summary", path)
    row = find_row(run_stats("summary", "--metric", "answer", path), metric="answer")
    assert (row["mean"], row["n"], row["n_lost"]) == (60.5, 8, 1)
    assert run_stats("gate", "answer >= 60", path)[0]["margins"] == {"answer >= 60": 0.5}
