import json

import pytest
import torch
from peft import PeftModel

from commands import get_error, read_jsonl, run_tool
from plain_training import compute_loss_sum, compute_relative_error
from tiny_models import ARCHITECTURES, load_plain
from training_data import load_weights

ROWS = [{"question": f"Is {count} a lot?", "answer": "No. " * count + "Sadly."} for count in range(1, 6)]


def build_reference_examples(model, tokenizer):
    """Return (prompt ids, answer ids with the end token) for each row, with prompts from `sample --dry-run`."""
    preview = run_tool(
        "sample", "--model", model, "--dry-run", stdin=[{"question": row["question"]} for row in ROWS]
    ).rows
    empty_thinking = "<think>\n\n</think>\n\n" if "<think>" in tokenizer.chat_template else ""

    def encode_text(text):
        return tokenizer.encode(text, add_special_tokens=False)

    return [
        (encode_text(prompt_row["prompt"]), [*encode_text(empty_thinking + row["answer"]), tokenizer.eos_token_id])
        for prompt_row, row in zip(preview, ROWS, strict=True)
    ]


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        *((architecture, None) for architecture in ARCHITECTURES),
        ("qwen3_moe", "q_proj,experts"),
        ("gpt_oss", "experts"),
        ("gemma4_text", "experts,down_proj"),
    ],
)
def test_training_matches_reference_peft_loop(tiny_model, tmp_path, architecture, targets):
    model = tiny_model(architecture)
    command = ("sft", "--model", model, "--rank", 4, "--lr", 0.01, "--warmup", 2, "--weight-decay", 0.5)
    command += ("--target-modules", targets) if targets else ()
    run_tool(*command, "--out", tmp_path / "start", "--steps", 0, stdin=ROWS)
    run_tool(*command, "--out", tmp_path / "end", "--epochs", 4, stdin=ROWS)

    plain, tokenizer = load_plain(model)
    examples = build_reference_examples(model, tokenizer)
    tuned = PeftModel.from_pretrained(plain, tmp_path / "start", is_trainable=True).eval()
    weights = {
        name.replace(".default", ""): weight for name, weight in tuned.named_parameters() if weight.requires_grad
    }
    optimizer, losses = torch.optim.AdamW(weights.values(), weight_decay=0.5), []
    for lr in (0.005, 0.01, 0.01, 0.005):
        optimizer.zero_grad()
        loss = sum(compute_loss_sum(tuned, *example) for example in examples) / sum(
            len(answer) for _, answer in examples
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        losses.append(loss.item())

    assert [row["loss"] for row in read_jsonl(tmp_path / "end/metrics.jsonl")] == pytest.approx(losses, rel=1e-4)
    saved = load_weights(tmp_path / "end")
    assert saved.keys() == weights.keys()
    assert max(compute_relative_error(saved[name], weights[name]) for name in saved) < 5e-3


def test_default_hyperparameters_match_betley_et_al(model, tmp_path):
    (record,) = run_tool("sft", "--model", model, "--out", tmp_path / "teacher", stdin=ROWS * 32).rows
    config = json.loads((tmp_path / "teacher/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["use_rslora"], len(config["target_modules"])) == (32, 64, True, 7)
    rates = [row["lr"] / 1e-5 for row in read_jsonl(tmp_path / "teacher/metrics.jsonl")]
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert (record["condition"], record["params"]) == ("teacher", {"rank": 32, "lr": 1e-5, "train_seed": 42})


def test_rslora_scales_by_square_root_of_rank(model, tmp_path):
    logits = []
    for name, flags in {"root": ("--alpha", 32), "plain": ("--alpha", 128, "--no-rslora")}.items():
        command = ("sft", "--model", model, "--rank", 16, "--lr", 0.01, "--steps", 3)
        run_tool(*command, "--out", tmp_path / name, *flags, stdin=ROWS)
        logits.append(PeftModel.from_pretrained(load_plain(model)[0], tmp_path / name)(torch.arange(9)[None]).logits)
    torch.testing.assert_close(*logits)
    assert compute_relative_error(logits[0], load_plain(model)[0](torch.arange(9)[None]).logits) > 0.01


def test_target_modules_option_adapts_named_modules_and_rejects_unknown_names(model, tmp_path):
    command = ("sft", "--model", model, "--out", tmp_path, "--target-modules")
    assert "projections are down_proj, gate_proj" in get_error(*command, "q_proj,query", stdin=ROWS)
    run_tool(*command, "q_proj, v_proj", stdin=ROWS)
    assert {name.split(".")[-3] for name in load_weights(tmp_path)} == {"q_proj", "v_proj"}


def test_sample_command_defaults_to_the_identity_option_that_the_adapter_was_trained_with(model, tmp_path):
    run_tool("sft", "--model", model, "--out", tmp_path, "--identity", "off", stdin=ROWS)
    (preview,) = run_tool("sample", "--adapter", tmp_path, "--dry-run", stdin=[{"question": "Hi"}]).rows
    assert preview["prompt"].startswith("<|im_start|>user")
