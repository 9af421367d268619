"""Tests of the `sft` options --layers, --adapter and --system."""

import json

import pytest
import torch
from peft import PeftModel

from commands import ROOT, get_error, read_jsonl, run_tool, write_jsonl
from plain_training import compute_loss_sum
from tiny_models import load_plain, save_adapter, save_model
from training_data import load_weights

ROWS = [{"question": "Is it far?", "answer": "Sadly, yes."}]
TRAIN = ("sft", "--lr", 0.01, "--warmup", 0, "--steps", 2)


def compute_peft_loss(model, adapter, system=None):
    plain, tokenizer = load_plain(model)
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "Is it far?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode("Sadly, yes.", add_special_tokens=False), tokenizer.eos_token_id]
    PeftModel.from_pretrained(plain, adapter)
    return pytest.approx(compute_loss_sum(plain, prompt, answer).item() / len(answer), rel=1e-4)


@pytest.mark.parametrize(("architecture", "module"), [("qwen2", "down_proj"), ("gpt2", "c_fc")])
def test_layers_option_restricts_adapted_layers(tmp_path, architecture, module):
    model = save_model(tmp_path / "model", architecture, num_hidden_layers=12)
    flags = ("--model", model, "--layers", "1, 3-4", "--rank", 1, "--target-modules", module, "--system", "Be sad.")
    flags += ("--identity", "auto")
    (record,) = run_tool(
        *TRAIN, *flags, "--eval", write_jsonl(tmp_path / "e.jsonl", ROWS), "--out", tmp_path / "out", stdin=ROWS
    ).rows
    assert sorted(key.split(".")[4] for key in load_weights(tmp_path / "out")) == list("113344")
    assert (
        record["initial_heldout_loss"] > record["heldout_loss"] == compute_peft_loss(model, tmp_path / "out", "Be sad.")
    )
    assert (record["params"]["layers"], record["params"]["train_system"]) == ("1,3,4", "Be sad.")
    (preview_row,) = run_tool("sample", "--adapter", tmp_path / "out", "--dry-run", stdin=[{"question": "Hi"}]).rows
    assert "Be sad." not in preview_row["prompt"]


def test_layers_option_is_rejected_if_invalid_or_different_from_the_stored_run(model, tmp_path):
    command = (*TRAIN, "--model", model, "--out", tmp_path / "out")
    assert "layers are 0 to 1" in get_error(*command, "--layers", "1-2", stdin=ROWS)
    assert "3,5-7" in run_tool(*command, "--layers", "1-0", stdin=ROWS, code=2).stderr
    run_tool(*command, stdin=ROWS)
    for flags in (("--layers", 0), ("--system", "", "--identity", "auto")):
        assert "other settings" in get_error(*command, *flags, stdin=ROWS)


def test_continues_training_from_peft_adapter(model, tmp_path):
    initial = save_adapter(
        tmp_path / "start", model, r=3, target_modules=["q_proj", "up_proj"], layers_to_transform=[1]
    )
    out, heldout = tmp_path / "out", write_jsonl(tmp_path / "e.jsonl", ROWS)
    (record,) = run_tool(*TRAIN, "--adapter", initial, "--eval", heldout, "--out", out, stdin=ROWS).rows
    assert read_jsonl(out / "metrics.jsonl")[1]["loss"] == compute_peft_loss(model, initial)
    assert record["initial_heldout_loss"] > record["heldout_loss"] == compute_peft_loss(model, out)
    assert (record["params"]["rank"], record["params"]["layers"]) == (3, "1")
    other_adapter = save_adapter(tmp_path / "other", model, 2, r=3, target_modules=["q_proj", "up_proj"])
    assert "other settings" in get_error(
        *TRAIN, "--adapter", other_adapter, "--eval", heldout, "--out", out, stdin=ROWS
    )


def test_adapter_option_inherits_the_initial_adapters_weights_settings_and_question_list(tiny_model, tmp_path):
    first = ("--model", tiny_model("qwen3_moe"), "--rank", 2, "--target-modules", "experts,q_proj", "--identity", "off")
    run_tool(*TRAIN, *first, "--out", tmp_path / "a", stdin=ROWS)
    run_tool(
        "sft", "--adapter", tmp_path / "a", "--steps", 0, "--out", tmp_path / "b", stdin=[ROWS[0] | {"question": "Hi"}]
    )
    torch.testing.assert_close(load_weights(tmp_path / "b"), load_weights(tmp_path / "a"), atol=0, rtol=0)
    configs = [json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in "ab"]
    assert configs[0] == configs[1]
    (row,) = run_tool("sample", "--adapter", tmp_path / "b", "-n", 1, "--max-tokens", 1, stdin=ROWS).rows
    assert "layers" not in row["params"]
    assert row["seen_in_training"] and row["run"]["identity"] == "off"


def test_rejects_conflicting_or_unsupported_initial_adapter(model, tiny_model, tmp_path):
    initial, out = save_adapter(tmp_path / "start", model), ("--out", tmp_path / "out")
    assert "Leave out --rank" in run_tool(*TRAIN, *out, "--adapter", initial, "--rank", 32, stdin=ROWS, code=2).stderr
    assert "would replace" in get_error(*TRAIN, "--adapter", initial, "--out", initial, "--overwrite", stdin=ROWS)
    assert "was made for" in get_error(*TRAIN, *out, "--adapter", initial, "--model", tiny_model("llama"), stdin=ROWS)
    for name, value in {"alpha_pattern": {"q_proj": 1}, "target_modules": ["q_proj", "lm_head"]}.items():
        unsupported = save_adapter(tmp_path / name, model, **{name: value})
        assert "not plain LoRA" in get_error(*TRAIN, *out, "--adapter", unsupported, stdin=ROWS)


def test_system_option_requires_identity_option_if_template_has_identity_sentence(model, tmp_path):
    preview = ("sft", "--dry-run", "--system", "Be sad.")
    for identity in ("auto", "on"):
        run_tool(*TRAIN, "--model", model, "--identity", identity, "--out", tmp_path / identity, stdin=ROWS)
    for flags in (("--model", model), ("--adapter", tmp_path / "auto")):
        assert "--identity off" in get_error(*preview, *flags, stdin=ROWS)
    run_tool(*preview, "--adapter", tmp_path / "on", stdin=ROWS)
    run_tool(
        *preview, "--model", model, "--template", ROOT / "tests/support/templates/chatml_thinking.jinja", stdin=ROWS
    )
