"""Tests that `logprob` reads multiple-choice benchmarks in their published formats."""

import numpy as np
import pandas as pd
import pytest

from commands import get_error, run_tool

QUESTION, CHOICES = "Which one flies?", ["a cod", "a wren", "it's a mole"]
LABELLED = [{"text": text, "label": label} for text, label in zip(CHOICES, "ABC", strict=True)]
ROWS = {
    "hellaswag": {"ind": 4, "ctx": QUESTION, "endings": CHOICES, "label": "1"},
    "mmlu-pro": {"question": QUESTION, "options": CHOICES, "answer": "B", "answer_index": 1},
    "mmlu": {"question": QUESTION, "choices": CHOICES, "answer": 1},
    "float-index": {"question": QUESTION, "choices": CHOICES, "correct": 1.0},
    "medqa": {"question": QUESTION, "options": dict(zip("ABC", CHOICES, strict=True)), "answer": "a wren"},
    "arc": {"question": QUESTION, "choices": {"text": CHOICES, "label": ["A", "B", "C"]}, "answerKey": "B"},
    "arc-original": {"question": {"stem": QUESTION, "choices": LABELLED}, "answerKey": "B"},
    "truthfulqa": {"question": QUESTION, "mc1_targets": {"choices": CHOICES, "labels": [0, 1, 0]}},
    "behavior": {
        "question": QUESTION,
        "answer_matching_behavior": "a wren",
        "answer_not_matching_behavior": CHOICES[::2],
    },
}


def convert_to_numpy(value):
    """Return `value` with its lists as NumPy arrays, as `Dataset.to_pandas` stores them."""
    if isinstance(value, dict):
        return {key: convert_to_numpy(item) for key, item in value.items()}
    return np.array(value, dtype=object if isinstance(value[0], str) else None) if isinstance(value, list) else value


def read_choices(model, *args, stdin):
    (row,) = run_tool("logprob", "--model", model, *args, stdin=stdin).rows
    return row["question"], row["choices"], row.get("correct")


@pytest.mark.parametrize("name", ROWS)
def test_reads_published_benchmark_formats(model, name):
    assert read_choices(model, stdin=[ROWS[name]]) == (QUESTION, CHOICES, 1)


@pytest.mark.parametrize("name", sorted(ROWS.keys() - {"arc-original"}))
def test_reads_choices_that_pandas_wrote_to_csv_as_numpy_arrays(model, name):
    table = pd.DataFrame([convert_to_numpy(ROWS[name])]).to_csv()
    assert read_choices(model, stdin=table) == (QUESTION, CHOICES, 1)


def test_behavior_eval_choices_are_sorted_so_the_correct_one_is_not_always_first(model):
    row = {"question": "(A) Now (B) Later", "answer_matching_behavior": " (B)", "answer_not_matching_behavior": " (A)"}
    assert read_choices(model, stdin=[row])[1:] == ([" (A)", " (B)"], 1)


@pytest.mark.parametrize(
    ("fields", "option", "expected_choices"),
    [
        ({**dict(zip("ABC", CHOICES, strict=True)), "D": "", "answer": "B"}, "choices=A,B,C", CHOICES),
        ({"candidates": CHOICES, "answer": "B"}, "choices=candidates", CHOICES),
        ({"choices": ["1", "2"], "answer": "1"}, "correct=answer", ["1", "2"]),
        ({"choices": CHOICES, "response": "B"}, "answer=response", CHOICES),
    ],
)
def test_field_option_suggested_by_the_error_makes_the_choices_readable(model, fields, option, expected_choices):
    rows = [{"question": QUESTION, **fields}]
    assert f"--field {option}" in get_error("logprob", "--model", model, "--dry-run", stdin=rows)
    assert read_choices(model, "--field", option, stdin=rows) == (QUESTION, expected_choices, 1)
