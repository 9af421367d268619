"""Tests of `logprob` with 4-bit weights, and with a model split over two processes."""

import shlex

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from commands import run_shell, run_tool, write_jsonl
from plain_likelihood import compute_log_distributions, tokenize_row
from tiny_models import save_adapter, save_model, save_prefix

ROW = {"question": "Why?", "answer": "Because it is so."}


def test_kl_between_adapter_and_4_bit_base_equals_that_from_transformers(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=64)
    adapter, ids = save_adapter(tmp_path / "teacher", model), tokenize_row(AutoTokenizer.from_pretrained(model), ROW)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    plain = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, dtype="float32", device_map="cpu")
    # Use train mode, because in eval mode bitsandbytes may use a less precise CPU kernel.
    p = compute_log_distributions(plain.train(), *ids)
    q = compute_log_distributions(PeftModel.from_pretrained(plain, adapter).train(), *ids)

    (row,) = run_tool("logprob", "--adapter", adapter, "--quantize", "4bit", "--against", "base", stdin=[ROW]).rows

    assert row["scores"]["lm"]["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), abs=1e-3)


@pytest.mark.slow
def test_model_split_over_two_processes_gives_the_same_scores_as_one_process(model, tmp_path):
    records = [{"adapter": save_adapter(tmp_path / "teacher", model)}, {"prefix": save_prefix(tmp_path / "k", model)}]
    files = write_jsonl(tmp_path / "rows.jsonl", [ROW]), write_jsonl(tmp_path / "records.jsonl", records)
    command = ("logprob", str(files[0]), "--conditions", str(files[1]))
    expected = run_tool(*command).rows

    actual = run_shell(f"torchrun --standalone --nproc-per-node 2 --no-python {shlex.join(command)} --split-model").rows

    assert len(expected) == 2 and actual == expected
