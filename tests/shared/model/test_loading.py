"""Tests of loading quantised checkpoints, and of the messages for missing packages, drivers and GPU features."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from commands import get_error, read_jsonl, run_tool
from emkit_shared.forward import gpu_support
from emkit_shared.model import loading
from plain_training import compute_loss_sum
from tiny_models import load_plain, save_model
from training_data import load_weights

ROWS = [{"question": "Is it a lot?", "answer": "No. Sadly."}]
SHORT_SAMPLE = ("-n", 1, "--max-tokens", 2)


@pytest.fixture(scope="module")
def partly_quantized(tmp_path_factory):
    unquantized, directory = (
        save_model(tmp_path_factory.mktemp("whole"), hidden_size=64),
        tmp_path_factory.mktemp("4bit"),
    )
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"]
    )
    AutoModelForCausalLM.from_pretrained(unquantized, quantization_config=config, device_map="cpu").save_pretrained(
        directory
    )
    load_plain(unquantized)[1].save_pretrained(directory)
    return directory


def copy_with_quantization_config(model, directory, **quantization):
    path = shutil.copytree(model, directory / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
    return path.parent


def test_sft_trains_lora_on_both_quantized_and_unquantized_layers_of_one_model(partly_quantized, tmp_path):
    command = ("sft", "--model", partly_quantized, "--lr", 0.01, "--warmup", 0, "--schedule", "constant")
    run_tool(*command, "--out", tmp_path / "one", "--steps", 1, stdin=ROWS)
    run_tool(*command, "--out", tmp_path / "two", "--steps", 2, stdin=ROWS)
    assert sum(weight.any() for name, weight in load_weights(tmp_path / "one").items() if "lora_B" in name) == 14

    plain, tokenizer = load_plain(partly_quantized)
    prompt = run_tool(
        "sample", "--model", partly_quantized, "--dry-run", stdin=[{"question": ROWS[0]["question"]}]
    ).rows[0]
    answer = [*tokenizer.encode(ROWS[0]["answer"], add_special_tokens=False), tokenizer.eos_token_id]
    loss = compute_loss_sum(PeftModel.from_pretrained(plain, tmp_path / "one"), prompt["prompt_token_ids"], answer)
    assert read_jsonl(tmp_path / "two/metrics.jsonl")[1]["loss"] == pytest.approx(loss.item() / len(answer), rel=0.01)
    assert run_tool("sample", "--adapter", tmp_path / "one", *SHORT_SAMPLE, stdin=[{"question": "Hi"}]).rows


def test_rejects_training_on_quantization_format_without_gradient_support(partly_quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(Bnb4BitHfQuantizer, "is_trainable", False)
    assert "passes no gradients" in get_error("sft", "--model", partly_quantized, "--out", tmp_path, stdin=ROWS)


@pytest.mark.parametrize(("method", "message"), [("hqq", "hqq"), ("home-made", "transformers cannot read")])
def test_error_message_explains_that_the_checkpoints_quantization_method_is_unavailable(
    model, tmp_path, monkeypatch, method, message
):
    monkeypatch.setitem(sys.modules, "hqq", None)
    directory = copy_with_quantization_config(model, tmp_path, quant_method=method)
    assert message in get_error("sft", "--model", directory, "--out", tmp_path / "out", stdin=ROWS).lower()


def test_uses_chat_template_when_mistral_common_is_installed(tiny_model, tmp_path):
    pytest.importorskip("mistral_common")
    directory = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    (directory / "tekken.json").write_text("{}")
    assert run_tool("sample", "--model", directory, "--dry-run", stdin=[{"question": "Hi"}]).rows


def test_rejects_unsupported_device_type(model):
    assert "only on cpu and cuda" in get_error(
        "sample", "--model", model, "--device", "mps", stdin=[{"question": "Hi"}]
    )


def test_reports_driver_error_instead_of_falling_back_to_cpu(model, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    assert "is too old" in get_error("sample", "--model", model, stdin=[{"question": "Hi"}])
    assert run_tool("sample", "--model", model, "--device", "cpu", *SHORT_SAMPLE, stdin=[{"question": "Hi"}]).rows


def test_prints_cpu_fallback_notice_only_for_large_model(model, monkeypatch):
    def has_notice(*args):
        return (
            "finds no GPU"
            in run_tool("sample", "--model", model, *SHORT_SAMPLE, *args, stdin=[{"question": "Hi"}]).stderr
        )

    assert not has_notice()
    monkeypatch.setattr(loading, "LARGE_MODEL_BYTES", 1000)
    assert has_notice() and not has_notice("--device", "cpu")


@pytest.mark.parametrize(
    ("capability", "absent", "head_dim", "cause"),
    [
        ((7, 5), None, 64, "Ampere"),
        ((8, 6), None, 512, "--dtype bfloat16"),
        ((9, 0), "find_spec", 64, "triton"),
        ((9, 0), "which", 64, "C compiler"),
    ],
)
def test_printed_notice_states_which_triton_requirement_is_missing(
    monkeypatch, capsys, capability, absent, head_dim, cause
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.delenv("CC", raising=False)
    for lookup in ("find_spec", "which"):
        monkeypatch.setattr(gpu_support, lookup, lambda name, is_available=lookup != absent: is_available)
    body = SimpleNamespace(layers=[SimpleNamespace(self_attn=SimpleNamespace(head_dim=head_dim))])
    model = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32, get_decoder=lambda: body)
    assert not gpu_support.can_run_triton(model)
    assert cause in capsys.readouterr().err
    # With attention=False (the sampling kernels), the check must not inspect the model's layers.
    del body.layers
    assert gpu_support.can_run_triton(model, attention=False) == (head_dim > 256)
