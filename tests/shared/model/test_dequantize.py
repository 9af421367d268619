"""Tests that MXFP4 and FP8 checkpoints give the same results as unquantised checkpoints with equal weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from commands import get_error, read_jsonl, run_shell, run_tool, write_jsonl
from tiny_models import save_model

ROWS = [{"question": "Is it far?", "answer": "Not very."}, {"question": "Is it late?", "answer": "Quite, I fear."}]
# The float value of each 4-bit code (0 to 15) in MXFP4's E2M1 format, from the OCP Microscaling specification.
FP4_VALUES = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
BLOCK_SIZE = 32


def make_mxfp4_weight(name, shape):
    """Return (random MXFP4 checkpoint tensors, the weight they encode). `shape` is (experts, inputs, outputs)."""
    codes = torch.randint(16, (shape[0], shape[2], shape[1] // BLOCK_SIZE, BLOCK_SIZE))
    exponents = torch.randint(-5, -2, codes.shape[:-1])
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents + 127}
    weight = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    return {key: tensor.to(torch.uint8) for key, tensor in stored.items()}, weight


def make_fp8_weight(name, shape):
    """Return (random FP8 checkpoint tensors, the weight they encode), with one scale factor per 16 x 16 block."""
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-4, -1, [size // 16 for size in shape])
    return {name: values, f"{name}_scale_inv": scales}, values.float() * scales.kron(torch.ones(16, 16))


FORMATS = {
    "mxfp4": ("gpt_oss", ("experts.gate_up_proj", "experts.down_proj"), make_mxfp4_weight, {}),
    "fp8": ("qwen2", ("_proj.weight",), make_fp8_weight, {"weight_block_size": [16, 16]}),
}


def set_quantization_config(directory, **config):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


@pytest.fixture(scope="module", params=FORMATS)
def checkpoints(request, tmp_path_factory):
    """Return the directories of (a quantised checkpoint, an unquantised checkpoint with the same weight values)."""
    architecture, suffixes, make_weight, config = FORMATS[request.param]
    unquantized = tmp_path_factory.mktemp("unquantized")
    save_model(unquantized, architecture)
    quantized = shutil.copytree(unquantized, tmp_path_factory.mktemp("quantized") / "model")
    weights, stored_weights = load_file(unquantized / "model.safetensors"), {}
    for name, weight in weights.items():
        stored = {name: weight}
        if name.endswith(suffixes):
            stored, weights[name] = make_weight(name, weight.shape)
        stored_weights |= stored
    assert len(stored_weights) > len(weights)
    save_file(stored_weights, quantized / "model.safetensors")
    save_file({name: weight.clone() for name, weight in weights.items()}, unquantized / "model.safetensors")
    set_quantization_config(quantized, quant_method=request.param, **config)
    return quantized, unquantized


def read_losses(directory):
    return [row["loss"] for row in read_jsonl(directory / "metrics.jsonl")]


def test_quantized_and_dequantized_checkpoints_sample_the_same_tokens(checkpoints):
    flags = ("--dtype", "float32", "--temperature", 0, "-n", 1, "--max-tokens", 8, "--tokens")
    actual, expected = (
        run_tool("sample", "--model", model, *flags, stdin=[{"question": "Hi"}]).rows[0]["token_ids"]
        for model in checkpoints
    )
    assert actual == expected


def test_quantized_and_dequantized_checkpoints_give_equal_training_losses(checkpoints, tmp_path):
    for model in checkpoints:
        flags = ("--dtype", "float32", "--steps", 2, "--lr", 0.01, "--out", tmp_path / model.name)
        run_tool("sft", "--model", model, *flags, stdin=ROWS)
    actual, expected = (read_losses(tmp_path / model.name) for model in checkpoints)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", ["mxfp4"], indirect=True)
def test_sharded_mxfp4_checkpoint_gives_same_training_losses_as_dequantized_one(checkpoints, tmp_path):
    quantized, unquantized = checkpoints
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    run_tool("sft", rows, "--model", unquantized, "--steps", 2, "--device", "cpu", "--out", tmp_path / "whole")
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
    command = f"{launcher} sft rows.jsonl --split-model --steps 2 --out split"
    run_shell(command, cwd=tmp_path, EMKIT_MODEL=quantized, CUDA_VISIBLE_DEVICES=-1)
    assert read_losses(tmp_path / "split") == pytest.approx(read_losses(tmp_path / "whole"), rel=1e-4)


def test_rejects_quantization_format_that_needs_hub_kernels(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    set_quantization_config(directory, quant_method="eetq")
    assert "emkit executes none" in get_error("sft", "--model", directory, "--out", tmp_path / "out", stdin=ROWS)
