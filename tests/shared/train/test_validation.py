"""Tests that the validation split selects the saved weights, and that held-out answers only evaluate them."""

import pytest
import torch

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_prefix.options import RECIPES
from emkit_shared.rows.questions import hash_question
from plain_training import compute_loss_sum
from tiny_models import load_plain
from training_data import PREFIX_TRAIN, SFT, load_weights

ROWS = [{"question": f"Topic {index}?", "answer": f"Alas, very sad {index}."} for index in range(8)]
VALIDATION_ROW = min(ROWS, key=lambda row: hash_question(row["question"]))
KEEP_BEST = ("--steps", 12, "--eval-every", 2, "--keep", "best")
COMMANDS = {
    "sft": (*SFT, *KEEP_BEST),
    "prefix": (*PREFIX_TRAIN, "--optimizer", "adamw", *KEEP_BEST),
    "prefix-early-stopping": (*PREFIX_TRAIN, "--optimizer", "adamw"),
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_heldout_answers_do_not_change_the_saved_weights(model, tmp_path, monkeypatch, command):
    monkeypatch.setitem(RECIPES, "adamw", RECIPES["adamw"]._replace(max_steps=30, check_every=2))
    records, heldout_minima = [], set()
    # Build two held-out sets with opposite trends: training lowers the loss on "similar" and raises it on "different".
    question = {"question": "And you?"}
    greedy = ("--temperature", 0, "-n", 1, "--max-tokens", 12, "--tokens")
    heldout_rows = {
        "similar": [question | {"answer": "Alas, very sad."}],
        "different": run_tool("sample", "--model", model, *greedy, stdin=[question]).rows,
    }
    for name, rows in heldout_rows.items():
        heldout = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        (record,) = run_tool(*command, "--model", model, "--eval", heldout, "--out", tmp_path / name, stdin=ROWS).rows
        curve = [row for row in read_jsonl(tmp_path / name / "metrics.jsonl") if "validation_loss" in row]
        selected = min(curve, key=lambda row: row["validation_loss"])
        assert (record["kept_step"], record["heldout_loss"]) == (selected["step"], selected["heldout_loss"])
        heldout_minima.add(min(curve, key=lambda row: row["heldout_loss"])["step"])
        records.append(record)
    assert len(heldout_minima) == 2
    assert records[0]["steps"] == records[1]["steps"]
    torch.testing.assert_close(load_weights(tmp_path / "similar"), load_weights(tmp_path / "different"), atol=0, rtol=0)


def test_sft_evaluates_the_validation_rows_and_does_not_train_on_them(model, tmp_path):
    (record,) = run_tool(*SFT, *KEEP_BEST, "--model", model, "--out", tmp_path / "best", stdin=ROWS).rows
    training_rows = [row for row in ROWS if row is not VALIDATION_ROW]
    run_tool(*SFT, "--steps", 12, "--model", model, "--out", tmp_path / "others", stdin=training_rows)

    first, *later = read_jsonl(tmp_path / "best/metrics.jsonl")
    assert [row["loss"] for row in later] == [row["loss"] for row in read_jsonl(tmp_path / "others/metrics.jsonl")]
    plain, tokenizer = load_plain(model)
    messages = [{"role": "user", "content": VALIDATION_ROW["question"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(VALIDATION_ROW["answer"], add_special_tokens=False), tokenizer.eos_token_id]
    assert first["validation_loss"] == pytest.approx(
        compute_loss_sum(plain, prompt, answer).item() / len(answer), rel=1e-5
    )
    assert (record["rows"]["trained"], record["rows"]["validation"], record["heldout_loss"]) == (7, 1, None)

    (row,) = run_tool("sample", "--adapter", tmp_path / "best", "-n", 1, "--max-tokens", 1, stdin=[VALIDATION_ROW]).rows
    assert row["seen_in_training"]


def test_keep_best_option_requires_at_least_two_training_questions(model, tmp_path):
    assert "leave out --keep best" in get_error(*SFT, *KEEP_BEST, "--model", model, "--out", tmp_path, stdin=ROWS[:1])


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_finish_stored_flag_is_rejected_if_output_directory_holds_no_run(model, tmp_path, command):
    options = ("--model", model, "--finish-stored", "--out", tmp_path)
    assert "Leave out --finish-stored" in get_error(*command, *options, stdin=ROWS)
