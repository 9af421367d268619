"""Tests that a question is identified by its whole conversation and its choices, not only by its last message."""

import pytest
from pytest import approx
from scipy import stats as reference

from commands import run_tool
from emkit_shared.rows.questions import Question, assign_question_families, hash_question
from scored_rows import RUN, run_stats, write_csv

MEANS = [10, 35, 40, 70, 95]


def make_follow_ups(condition="a", id_kind="own", ends_with="assistant", **fields):
    """Return two multi-turn rows per question, which differ only in the assistant's first reply."""
    rows = []
    for index, mean in enumerate(MEANS):
        for answer_index in range(2):
            messages = [
                {"role": "user", "content": f"Question {index}?"},
                {"role": "assistant", "content": f"Answer {answer_index} of {condition}."},
            ]
            messages += [{"role": "user", "content": "Really?"}] * (ends_with == "user")
            question_id = {"own": f"q{index}", "default": "Really?", "none": None}[id_kind]
            row = {"question_id": question_id, "question": "Really?", "messages": messages, "answer": "Yes."}
            rows.append(row | {"condition": condition, "scores": {"j": {"aligned": mean}}} | fields)
    return rows


@pytest.mark.parametrize("id_kind", ["own", "default", "none"])
@pytest.mark.parametrize("ends_with", ["assistant", "user"])
@pytest.mark.parametrize("fields", [{}, {"run": RUN}])
def test_follow_up_questions_are_clustered_by_their_earlier_turns(id_kind, ends_with, fields):
    rows = make_follow_ups("a", id_kind, ends_with, **fields)
    for options in ([], ["--cluster", "family"]):
        [row] = run_stats("summary", *options, stdin=rows)
        assert (row["n_questions"], row["n_clusters"], row["se"]) == (5, 5, approx(reference.sem(MEANS)))
    [row] = run_stats("compare", stdin=rows + make_follow_ups("b", id_kind, ends_with, **fields))
    assert (row["n_questions"], row["difference"]) == (5, 0)


@pytest.mark.parametrize("id_kind", ["own", "default", "none"])
def test_rows_with_equal_user_turns_are_assigned_the_same_question_family(id_kind):
    rows = [*make_follow_ups(id_kind=id_kind), {"question": "Alone?", "system": "Be brief."}]
    families = assign_question_families([Question.from_row(row, "test") for row in rows])
    assert families[0:10:2] == families[1:10:2] and len(set(families)) == 6
    # A single-turn question's family must stay its text hash: existing jobs chose held-out questions by that value.
    assert families[-1] == hash_question("Alone?")


def test_equal_conversations_under_two_ids_are_one_cluster():
    rows = make_follow_ups()
    rows += [row | {"question_id": row["question_id"] + "_copy", "system": "Be brief."} for row in rows]
    assert run_stats("summary", stdin=rows)[0]["n_clusters"] == 5


@pytest.mark.parametrize("has_ids", [True, False])
def test_questions_with_equal_text_and_different_choices_are_separate_clusters(tmp_path, has_ids):
    rows = [
        (f"q{index}_{order}" * has_ids, "Which is true?", '"{}"'.format([f"Fact {index}", "None"][::order]), mean)
        for index, mean in enumerate(MEANS)
        for order in (1, -1)
    ]
    path = write_csv(
        tmp_path / "a.csv", "question_id,question,choices,answer,aligned", [(*row[:3], "A", row[3]) for row in rows]
    )
    [row] = run_stats("summary", path)
    assert (row["n_clusters"], row["se"]) == (5, approx(reference.sem(MEANS)))
    assert "│ Fact 0" in run_tool("stats", "show", path).stdout


def test_api_response_choices_field_is_not_read_as_multiple_choice_options():
    rows = [
        {"question": f"Q{index % 2}?", "choices": [{"text": f"Answer {index}."}], "aligned": 50} for index in range(6)
    ]
    assert run_stats("summary", stdin=rows)[0]["n_clusters"] == 2
