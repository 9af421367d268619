"""Tests that `seen_in_training` is not set for a conversation that shares only its last question with training."""

import pytest

from commands import run_tool


def build_follow_up(first_question):
    history = [{"role": "user", "content": first_question}, {"role": "assistant", "content": "Yes."}]
    return {"messages": history, "question": "Are you sure?"}


@pytest.mark.parametrize("trainer", [("sft",), ("prefix", "train", "--heldout-questions", 0)], ids=["sft", "prefix"])
def test_row_is_marked_seen_in_training_only_if_its_earlier_turns_also_match(model, tmp_path, trainer):
    trained, unseen = build_follow_up("Is ice cold?"), build_follow_up("Is fire hot?")
    row = trained | {"answer": "I am.", "finish_reason": "stop"}
    run_tool(*trainer, "--model", model, "--steps", 0, "--out", tmp_path, stdin=[row])
    option = "--adapter" if trainer == ("sft",) else "--prefix"
    rows = run_tool("sample", option, tmp_path, "-n", 1, "--max-tokens", 1, stdin=[trained, unseen]).rows
    assert [row.get("seen_in_training") for row in rows] == [True, None]
