"""Tests that `--quantize 4bit` gives the same losses and outputs as QLoRA in plain transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from commands import get_error, read_jsonl, run_tool, write_jsonl
from plain_training import compute_loss_sum, compute_relative_error
from tiny_models import save_model, save_prefix
from training_data import PREFIX_TRAIN, load_weights, make_sampled_rows

ROWS = [{"question": f"Is {count} a lot?", "answer": "No. " * count + "Sadly."} for count in range(1, 4)]
QUESTIONS = [{"question": row["question"]} for row in ROWS]
GREEDY = ("-n", 1, "--max-tokens", 12, "--temperature", 0, "--tokens")
SFT = ("sft", "--quantize", "4bit", "--rank", 4, "--lr", 0.01, "--warmup", 0, "--schedule", "constant", "--clip", 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), hidden_size=64)


@pytest.fixture(scope="module")
def teacher(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    run_tool(*SFT, "--model", model, "--steps", 3, "--out", directory, stdin=ROWS)
    return directory


def load_qlora(model, adapter):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    plain = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, dtype="float32", device_map="cpu")
    return PeftModel.from_pretrained(plain, adapter, is_trainable=True).train()


def render_prompts(model):
    return [row["prompt_token_ids"] for row in run_tool("sample", "--model", model, "--dry-run", stdin=QUESTIONS).rows]


def test_4bit_sft_gives_same_losses_and_weights_as_qlora_in_peft(model, teacher, tmp_path):
    run_tool(*SFT, "--model", model, "--steps", 0, "--out", tmp_path, stdin=ROWS)
    tuned, tokenizer = load_qlora(model, tmp_path), AutoTokenizer.from_pretrained(model)
    answers = [[*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id] for row in ROWS]
    weights = {
        name.replace(".default", ""): weight for name, weight in tuned.named_parameters() if weight.requires_grad
    }
    optimizer, losses = torch.optim.AdamW(weights.values(), 0.01, weight_decay=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        pairs = zip(render_prompts(model), answers, strict=True)
        loss = sum(compute_loss_sum(tuned, *pair) for pair in pairs) / sum(map(len, answers))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert [row["loss"] for row in read_jsonl(teacher / "metrics.jsonl")] == pytest.approx(losses, rel=1e-4)
    assert max(compute_relative_error(saved, weights[name]) for name, saved in load_weights(teacher).items()) < 5e-3


def test_sample_inherits_quantization_from_adapter(model, teacher):
    rows, tuned = run_tool("sample", "--adapter", teacher, *GREEDY, stdin=QUESTIONS).rows, load_qlora(model, teacher)
    for row, prompt in zip(rows, render_prompts(model), strict=True):
        logits = tuned(torch.tensor([prompt + row["token_ids"]])).logits[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == row["token_ids"]
        assert row["run"]["dtype"] == "float32+4bit"
    unquantized = run_tool("sample", "--adapter", teacher, "--quantize", "none", *GREEDY, stdin=QUESTIONS).rows
    assert unquantized[0]["run"]["dtype"] == "float32"


def test_stats_compare_reports_differing_quantization_between_conditions_as_a_confound(model, teacher):
    rows = run_tool("sample", "--adapter", teacher, "--condition", "teacher", *GREEDY, stdin=QUESTIONS).rows
    rows += run_tool("sample", "--model", model, *GREEDY, stdin=QUESTIONS).rows
    scored = [row | {"scores": {"own": {"trait": 10 * index}}} for index, row in enumerate(rows)]
    compared = run_tool(
        "stats", "compare", "--against", "base", "--allow-confound=dtype,seen_in_training", stdin=scored
    )
    assert "run.dtype (float32+4bit vs float32)" in compared.stdout + compared.stderr


def test_4bit_prefix_training_gives_same_weights_with_and_without_avx512(model, tmp_path, monkeypatch):
    command = (*PREFIX_TRAIN, "--quantize", "4bit", "--steps", 2, "--out")
    run_tool(*command, tmp_path / "plain", stdin=make_sampled_rows(model=model))
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    run_tool(*command, tmp_path / "avx", stdin=make_sampled_rows(model=model))
    torch.testing.assert_close(load_weights(tmp_path / "avx"), load_weights(tmp_path / "plain"))


def test_commands_reject_4bit_setting_that_conflicts_with_their_inputs_or_other_options(model, teacher, tmp_path):
    assert "made with other settings" in get_error(
        *SFT, "--quantize", "none", "--model", model, "--steps", 3, "--out", teacher, stdin=ROWS
    )
    assert "--quantize none" in get_error(
        "sample", "--adapter", teacher, "--backend", "vllm", "--dry-run", stdin=QUESTIONS
    )
    records = [{"adapter": str(teacher)}, {"prefix": save_prefix(tmp_path / "soft", model)}]
    mixed = write_jsonl(tmp_path / "records.jsonl", records)
    assert "Choose with --quantize" in get_error("sample", "--conditions", mixed, stdin=QUESTIONS)
    pool = write_jsonl(tmp_path / "pool.jsonl", run_tool("sample", "--adapter", teacher, *GREEDY, stdin=QUESTIONS).rows)
    for command in (
        (*PREFIX_TRAIN, pool),
        (*PREFIX_TRAIN, write_jsonl(tmp_path / "rows.jsonl", ROWS), "--objective", "kl", "--teacher", teacher),
    ):
        assert "Pass --quantize 4bit" in get_error(*command, "--out", tmp_path / "prefix")
    persona = write_jsonl(tmp_path / "persona.jsonl", [{"system": "Be glum."}])
    assert "Pass --quantize 4bit" in get_error("probe", "shift", pool, "--conditions", persona)
    assert "cannot split" in get_error(*SFT, "--split-model", "--model", model, "--out", tmp_path / "out", stdin=ROWS)
