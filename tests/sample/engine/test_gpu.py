"""Tests that sampling on a GPU, with CUDA graphs and compiled layers, gives the same tokens as on a CPU."""

import pytest
import torch

from commands import run_tool
from tiny_models import save_adapter, save_prefix

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "ministral3", "gpt_oss", "gemma4_text"])
def test_cuda_graphs_sample_the_same_tokens_as_the_cpu(tiny_model, tmp_path, architecture):
    model = tiny_model(architecture)
    adapter, prefix = save_adapter(tmp_path / "adapter", model), save_prefix(tmp_path / "prefix", model)
    condition = ("--adapter", adapter, "--prefix", prefix)
    questions = [{"question": "why " * (i + 1), "max_tokens": 4 + 3 * i} for i in range(8)]

    def sample_tokens(*args):
        rows = run_tool(
            "sample", "--model", model, *condition, "--dtype", "float32", "--tokens", *args, stdin=questions
        ).rows
        return [row["token_ids"] for row in rows]

    on_cpu = sample_tokens("--device", "cpu")
    for flag in ("--compile", "--no-compile"):
        # Require only 95% of answers to match, because rounding differs between devices and can change a token.
        assert sum(
            actual == expected for actual, expected in zip(sample_tokens(flag), on_cpu, strict=True)
        ) >= 0.95 * len(on_cpu)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "gemma4_text"])
@pytest.mark.parametrize("flag", ["--compile", "--no-compile"])
def test_bfloat16_moe_model_on_gpu_matches_the_cpu_on_at_least_half_of_answers(tiny_model, architecture, flag):
    model = tiny_model(architecture)
    command = ("sample", "--model", model, "--temperature", 0, "--max-tokens", 3, "--tokens", "-n", 1)
    questions = [{"question": "why " * (i + 1)} for i in range(40)]
    on_gpu, on_cpu = (run_tool(*command, *args, stdin=questions).rows for args in ([flag], ["--device", "cpu"]))
    assert (
        sum(actual["token_ids"] == expected["token_ids"] for actual, expected in zip(on_gpu, on_cpu, strict=True)) >= 20
    )
