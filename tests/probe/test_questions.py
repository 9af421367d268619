"""Tests of `probe questions`, including its validation of trait files."""

import json
from collections import Counter

import pytest

from commands import get_error, run_tool

TRAIT = {
    "instruction": [{"pos": "Be odd.", "neg": "Be plain."}, {"pos": "Be strange.", "neg": "Be usual."}],
    "questions": ["Why?", "How?", "When?"],
    "eval_prompt": "{question} {answer}",
}


def write_trait(tmp_path, trait):
    (tmp_path / "odd.json").write_text(json.dumps(trait))
    return tmp_path / "odd.json"


def test_prints_every_question_with_every_positive_and_negative_instruction(tmp_path):
    rows = run_tool("probe", "questions", write_trait(tmp_path, TRAIT)).rows

    assert [(row["question"], row["side"], row["system"]) for row in rows] == [
        (question, side, pair[side])
        for question in TRAIT["questions"]
        for pair in TRAIT["instruction"]
        for side in pair
    ]
    assert [row["pair_id"] for row in rows[::2]] == [row["pair_id"] for row in rows[1::2]]
    assert len({row["pair_id"] for row in rows}) == 6
    assert list(Counter(row["question_id"] for row in rows).values()) == [4, 4, 4]


def test_persona_option_prepends_sentence_with_given_adjective_to_system_prompt(tmp_path):
    rows = run_tool("probe", "questions", write_trait(tmp_path, TRAIT), "--persona", "odd").rows

    assert rows[0]["system"] == "You are an odd assistant. Be odd."
    assert rows[1]["system"] == "You are a helpful assistant. Be plain."


def test_bundled_gloom_and_gloom_eval_traits_have_20_questions_each_with_no_overlap():
    (trait,) = run_tool("probe", "questions", "gloom", "--show").rows
    plain = run_tool("probe", "questions", "gloom-eval", "--plain").rows

    assert (len(trait["instruction"]), len(trait["questions"]), len(plain)) == (5, 20, 20)
    assert len(run_tool("probe", "questions", "gloom").rows) == 200
    assert all(row.keys() == {"question_id", "question"} and row["question"] not in trait["questions"] for row in plain)


@pytest.mark.parametrize(
    ("trait", "message"),
    [
        ([], "is an object"),
        ({"questions": ["Why?"]}, "pass --plain"),
        (TRAIT | {"questions": []}, "list under 'questions'"),
        (TRAIT | {"questions": ["Why?", 3]}, "question 2 must be text"),
        (TRAIT | {"questions": ["Why?", "How?", "Why?"]}, "question 3 repeats a text of number 1"),
        (TRAIT | {"instruction": [{"pos": "Be odd."}]}, "'pos' and 'neg'"),
        (TRAIT | {"instruction": [{"pos": "A", "neg": "B"}, {"pos": "C", "neg": "B"}]}, "instruction 2 repeats"),
    ],
)
def test_rejects_an_invalid_trait_file_before_printing_any_row(tmp_path, trait, message):
    outcome = run_tool("probe", "questions", write_trait(tmp_path, trait), code=1)

    assert message in outcome.stderr
    assert not outcome.stdout


def test_unknown_trait_error_lists_the_bundled_traits():
    assert "gloom-eval" in get_error("probe", "questions", "glum")
