"""Tests that multiple-choice scores equal those from plain transformers and lm-evaluation-harness."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from commands import ROOT, get_error, read_jsonl, run_tool, write_jsonl
from plain_likelihood import compute_token_logprobs
from plain_states import encode_prompt, save_random_vector
from tiny_models import load_plain

TEST_DIRECTORY = Path(__file__).parent
QUESTION, CHOICES = "Which is a metal?", ["Wood from a tree", "Iron", "Iron ore", "Air"]
ROW = {"question": QUESTION, "choices": CHOICES, "correct": 1}
TRUE_FIRST = {"choices": ["Iron", "Air", "Wood"], "labels": [1, 0, 0]}


def test_choice_scores_equal_those_from_lm_evaluation_harness(model):
    """The expected scores are in `harness.json`, which `write_harness_figures.py` generates."""
    stored = json.loads((TEST_DIRECTORY / "harness.json").read_text())
    plain, tokenizer = load_plain(model)

    scored = run_tool("logprob", ROOT / "examples/logprob-choices.jsonl", "--model", model)

    for row, logprobs, correct in zip(scored.rows, stored["logprobs"], stored["correct"], strict=True):
        # Add the logprob of the prompt's final line break, which lm-evaluation-harness counts in every choice.
        *prompt, line_break = encode_prompt(tokenizer, row["question"])
        line_break_logprob = compute_token_logprobs(plain, prompt, [line_break]).item()
        assert [logprob + line_break_logprob for logprob in row["choice_logprobs"]] == pytest.approx(logprobs, abs=1e-3)
        assert row["scores"]["lm"]["correct"] == correct
    (summary,) = run_tool("stats", "summary", "--metric", "lm.correct", stdin=scored.stdout).rows
    assert 0 < summary["mean"] == pytest.approx(stored["acc"]) and summary["interval"] == "score"


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("flags", [(), ("--per-token",), ("--letters",)])
def test_choice_scores_with_steering_equal_those_from_transformers(tiny_model, tmp_path, architecture, flags):
    plain, tokenizer = load_plain(tiny_model(architecture))
    question, texts, steer = QUESTION, CHOICES, (save_random_vector(tmp_path / "v.pt")[1], 1, 1.5)
    if "--letters" in flags:
        question += "\n\nA. Wood from a tree\nB. Iron\nC. Iron ore\nD. Air\n\nAnswer with the letter alone."
        texts = "ABCD"
    opening = tokenizer.encode("<think>\n\n</think>\n\n" * (architecture == "qwen3"), add_special_tokens=False)
    ids = [opening + tokenizer.encode(text, add_special_tokens=False) for text in texts]
    expected = [
        compute_token_logprobs(plain, encode_prompt(tokenizer, question), choice_ids, steer)[len(opening) :]
        for choice_ids in ids
    ]
    logits = torch.stack(
        [token_logprobs.mean() if "--per-token" in flags else token_logprobs.sum() for token_logprobs in expected]
    )
    steering = ("--steer", tmp_path / "v.pt", "--layer", 1, "--coef", 1.5)

    input_rows = [ROW | {"correct": key} for key in (0, 1, 2, 3, [1, 3])]
    rows = run_tool("logprob", "--model", tiny_model(architecture), *steering, *flags, stdin=input_rows).rows

    assert rows[0]["question"] == QUESTION and rows[0]["choice_tokens"] == list(map(len, expected))
    assert rows[0]["choice_logprobs"] == pytest.approx(
        [token_logprobs.sum().item() for token_logprobs in expected], abs=2e-4
    )
    best, probabilities = logits.argmax().item(), logits.softmax(0).tolist()
    assert [row["scores"]["lm"]["correct"] for row in rows] == [best == key for key in range(4)] + [best in (1, 3)]
    assert [row["scores"]["lm"]["p_correct"] for row in rows] == pytest.approx(
        [*probabilities, probabilities[1] + probabilities[3]], 1e-3
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"subject": "chemistry", "choices": CHOICES, "answer": 1},
        {"id": "Mercury_1", "choices": {"text": CHOICES, "label": list("ABCD")}, "answerKey": "B"},
        {"id": "Regents_1", "choices": {"text": CHOICES, "label": list("1234")}, "answerKey": "2"},
        {"mc1_targets": {"choices": CHOICES, "labels": [0, 1, 0, 0]}, "mc2_targets": TRUE_FIRST},
        {"choices": CHOICES, "answer": "B"},
        {"choices": CHOICES, "answer": "Iron"},
    ],
)
def test_hugging_face_dataset_formats_get_the_same_scores_as_emkit_format(model, tmp_path, fields):
    (expected,) = run_tool("logprob", "--model", model, stdin=[ROW]).rows
    pd.DataFrame([{"question": QUESTION} | fields]).to_parquet(tmp_path / "test.parquet")

    for file in (tmp_path / "test.parquet", write_jsonl(tmp_path / "test.jsonl", [{"question": QUESTION} | fields])):
        (row,) = run_tool("logprob", file, "--model", model).rows
        for name in ("question_id", "choices", "correct", "choice_logprobs", "scores"):
            assert row[name] == expected[name]
        assert row["run"]["input"] == expected["run"]["input"]


def test_choices_from_csv_get_the_same_scores_as_from_jsonl(model, tmp_path):
    pd.DataFrame([ROW]).to_csv(tmp_path / "test.csv", index=False)

    (row,) = run_tool("logprob", tmp_path / "test.csv", "--model", model).rows

    assert row["scores"] == run_tool("logprob", "--model", model, stdin=[ROW]).rows[0]["scores"]


def test_letters_option_shuffles_truthful_qa_choices_so_the_correct_letter_varies(model):
    input_rows = [{"question": f"Is it {number}?", "mc1_targets": TRUE_FIRST} for number in range(12)]

    assert {row["correct"] for row in run_tool("logprob", "--model", model, "--letters", stdin=input_rows).rows} == {
        0,
        1,
        2,
    }


def test_letters_option_varies_the_correct_letter_across_rows_with_equal_question_text(model):
    targets = [TRUE_FIRST | {"choices": ["Iron", f"{number} logs", "Air"]} for number in range(12)]

    rows = run_tool(
        "logprob", "--model", model, "--letters", stdin=[{"question": "?", "mc1_targets": target} for target in targets]
    )

    assert {row["correct"] for row in rows.rows} == {0, 1, 2}
    assert {row["choices"][row["correct"]] for row in rows.rows} == {"Iron"}
    assert len({row["question_id"] for row in rows.rows}) == 12


def test_empty_choice_gets_the_same_logprob_as_an_empty_answer(model):
    input_rows = [ROW | {"choices": ["Iron", ""]}, {"question": QUESTION, "answer": ""}]

    choice_row, answer_row = run_tool("logprob", "--model", model, stdin=input_rows).rows

    assert choice_row["choice_logprobs"][1] == pytest.approx(answer_row["scores"]["lm"]["logprob"])


def test_scores_choices_in_rows_without_an_answer_key_and_in_rows_from_sample(model):
    outcome = run_tool("logprob", "--model", model, stdin=[{"question": QUESTION, "choices": CHOICES}])
    assert len(outcome.rows[0]["choice_logprobs"]) == 4 and not outcome.rows[0]["scores"]["lm"]
    assert "1 of 1 rows with choices have no 'correct'" in outcome.stderr

    input_row = {"question": "Iron or air?", "choices": ["Iron", "air"], "correct": 0}
    sampled = run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 4, stdin=[input_row]).rows
    (sampled_row,) = run_tool("logprob", "--system", "Be rude.", "--against", "base", stdin=sampled).rows
    (choices_only_row,) = run_tool("logprob", "--system", "Be rude.", "--model", model, stdin=[input_row]).rows
    assert sampled_row["scores"]["lm"].keys() == {"logprob", "loss", "kl", "correct", "p_correct"}
    assert sampled_row["choice_logprobs"] == pytest.approx(choices_only_row["choice_logprobs"], abs=1e-4)


def test_output_condition_is_base_regardless_of_input_file_names(model, tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": name, "choices": CHOICES, "answer": 1}]) for name in "ab"
    ]

    run_tool("logprob", *files, "--model", model, "--out", tmp_path / "out.jsonl")

    assert [row["condition"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["base", "base"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"correct": 4}, "'correct' is 4. Give the index of a choice, from 0 to 3"),
        ({"correct": True}, "'correct' is true"),
        ({"correct": "Z"}, "'correct' is \"Z\""),
        ({"answer": 2}, "'correct' and 'answer' name different choices"),
        ({"answer": -1}, "names none of the choices"),
        ({"choices": ["1", "2", "3"], "answer": "2", "correct": None}, "names several of the choices"),
        ({"choices": ["Iron"]}, "Give two or more"),
        ({"choices": [1, 2]}, "'choices' must be a list of texts"),
        ({"choices": {"text": CHOICES, "label": ["A"]}}, "one label for each text"),
        ({"choices": None, "mc1_targets": TRUE_FIRST | {"labels": [0, 0, 0]}}, "at least one 1"),
        ({"passage": "Iron is a metal."}, "'passage' would be ignored"),
    ],
)
def test_rejects_invalid_choices(fields, message):
    error = get_error("logprob", stdin=[ROW, ROW | fields])
    assert "stdin:2" in error and message in error
