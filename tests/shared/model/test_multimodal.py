"""`prefix` and `probe` on multimodal checkpoints, which nest the language model inside a wrapper model."""

import pytest
import torch
import torch.nn.functional as F

from commands import read_jsonl, run_tool, write_jsonl
from hard_prompts import HELDOUT, TRAINING, render_prompt_ids, run_hard_command, write_pool_arguments
from tiny_models import load_plain, save_multimodal


@pytest.mark.parametrize(("model_type", "text"), [("mistral3", "ministral3"), ("gemma4", "gemma4_text-small")])
def test_prefix_and_probe_commands_work_on_multimodal_checkpoint(tiny_model, tmp_path, model_type, text):
    model = save_multimodal(tmp_path / "model", model_type, tiny_model(text))
    plain, tokenizer = load_plain(model, multimodal=True)
    tokenizer.chat_template = load_plain(tiny_model())[1].chat_template.replace("<|im_end|>", tokenizer.eos_token)
    tokenizer.save_pretrained(model)

    hard = run_hard_command("search", tmp_path, "--model", model, "--length", 3, "--steps", 1, "--candidates", 4)
    answers = [[*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id] for row in HELDOUT]
    prompts = [render_prompt_ids(tokenizer, hard["text"], row["question"]) for row in HELDOUT]
    total = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
    assert hard["heldout_loss"] == pytest.approx(total / sum(map(len, answers)), rel=1e-4)

    command = ("prefix", "train", *write_pool_arguments(tmp_path), "--model", model, "-k", 3, "--steps", 4)
    (soft,) = run_tool(*command, "--lr", 0.001, "--optimizer", "adamw", "--out", tmp_path / "soft").rows
    losses = [row["loss"] for row in read_jsonl(tmp_path / "soft/metrics.jsonl") if row["step"]]
    assert losses[-1] < losses[0]
    assert run_tool("probe", "shift", "--conditions", write_jsonl(tmp_path / "soft.jsonl", [soft]), stdin=TRAINING).rows
