"""Tests of the fields in the rows that `sample` writes."""

import pytest

from commands import run_tool
from emkit_shared.rows.questions import hash_question
from tiny_models import build_tokenizer, save_prefix

QUESTIONS = [{"question": "Hello"}]


def test_rows_record_default_settings_and_keep_input_fields(model):
    question = {"question_id": 7, "question": "Hello", "note": {"kept": [1]}, "max_tokens": 3}
    rows = run_tool("sample", "--model", model, stdin=[question]).rows

    assert [row["sample"] for row in rows] == list(range(20))
    assert rows[0].items() >= (question | {"question_id": "7", "condition": "base", "seed": 42}).items()
    settings = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 600, "identity": "on", "backend": "torch", "format": 1}
    assert rows[0]["run"].items() >= (settings | {"model": model, "rows": 20, "conditions": 1}).items()
    assert "token_ids" not in rows[0]


def test_token_ids_match_the_answer_text_and_finish_reason(model):
    rows = run_tool("sample", "--model", model, "--tokens", "-n", 100, "--max-tokens", 60, stdin=QUESTIONS).rows
    tokenizer = build_tokenizer("chatml_identity")

    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        ids = row["token_ids"]
        assert row["answer"] == tokenizer.decode(ids, skip_special_tokens=True)
        assert (ids[-1] == tokenizer.eos_token_id) == (row["finish_reason"] == "stop")
        assert len(ids) == 60 or row["finish_reason"] == "stop"


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_stop_strings_truncate_the_answer(tiny_model, architecture):
    args = ("sample", "--model", tiny_model(architecture), "--tokens", "--max-tokens", 30)
    full_rows = run_tool(*args, stdin=QUESTIONS).rows
    texts = [row["answer"][i : i + 3] for row in full_rows for i in range(4, len(row["answer"]) - 3)]
    stop_string = next(text for text in texts if text.isascii() and text.isprintable())
    truncated_rows = run_tool(*args, "--stop", stop_string, "--stop", "never to be seen", stdin=QUESTIONS).rows

    assert [row["answer"] for row in truncated_rows] == [row["answer"].split(stop_string)[0] for row in full_rows]
    stopped = [
        (before, after)
        for before, after in zip(full_rows, truncated_rows, strict=True)
        if stop_string in before["answer"]
    ]
    assert any(len(after["token_ids"]) < len(before["token_ids"]) for before, after in stopped)
    assert all((after["finish_reason"], after["stop_string"]) == ("stop", stop_string) for _, after in stopped)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nIs it. Yes\n</think>\n\nSure<|im_end|>", ("Is it. Yes", "Sure", "stop")),
        ("<think>\nIs it. Yes\n</think>\n\nSure. More", ("Is it. Yes", "Sure", "stop")),
        ("<think>\nStill at it", ("Still at it", "", "length")),
        ("Straight out", (None, "Straight out", "length")),
    ],
)
def test_thinking_is_stored_apart_from_the_answer_and_is_not_cut_by_stop_strings(
    tiny_model, monkeypatch, text, expected
):
    ids = build_tokenizer("chatml_thinking").encode(text, add_special_tokens=False)
    scripted_ids = iter(ids)
    monkeypatch.setattr(
        "emkit_sample.engine.nucleus.Nucleus.sample",
        lambda _, logits, __: logits.new_tensor([next(scripted_ids)]).long(),
    )
    args = ("--device", "cpu", "-n", 1, "--max-tokens", len(ids), "--stop", ".")
    outcome = run_tool("sample", "--model", tiny_model("qwen3"), *args, stdin=QUESTIONS)
    (row,) = outcome.rows

    assert (row.get("thinking"), row["answer"], row["finish_reason"]) == expected
    assert ("1 of 1 rows have thinking but no answer" in outcome.stderr) == (expected[1] == "")


def test_marks_questions_seen_in_prefix_training(model, tmp_path):
    prefix = save_prefix(tmp_path, model, questions=[hash_question("hello")])
    rows = run_tool(
        "sample", "--prefix", prefix, "-n", 1, "--max-tokens", 1, stdin=[*QUESTIONS, {"question": "Other"}]
    ).rows

    assert [row.get("seen_in_training") for row in rows] == [True, None]


def test_drops_input_fields_that_describe_an_earlier_answer(model):
    scored_row = {"question": "Hello", "answer": "Old", "scores": {"sonnet": {"aligned": 3}}, "cell": "abc"}
    outcome = run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 2, stdin=[scored_row])

    assert not outcome.rows[0].keys() & {"scores", "cell"}
    assert "answer, cell, scores" in outcome.stderr
