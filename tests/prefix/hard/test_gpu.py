"""Tests that `prefix search` and its loss estimates give the same results on GPU and CPU. Skipped without a GPU."""

import numpy as np
import pytest
import torch

from emkit_prefix.hard.first_order import SwapEstimator
from emkit_shared.forward.objective import Objective
from emkit_shared.forward.runners import make_runner
from hard_prompts import run_hard_command
from plain_training import make_random_examples
from tiny_models import load_plain, save_adapter, save_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [("qwen2", torch.float32, 1e-3), ("gemma2", torch.float32, 1e-3), ("qwen2", torch.bfloat16, 0.1)],
)
def test_estimated_loss_changes_of_token_replacements_match_between_gpu_and_cpu(
    tmp_path, architecture, dtype, tolerance
):
    directory, rng = save_model(tmp_path, architecture, hidden_size=96), np.random.default_rng(0)
    prompt, batch = tuple(rng.integers(10, 200, 30).tolist()), make_random_examples(4, 5, k=30)
    swaps = [(position, token) for position in range(len(prompt)) for token in rng.integers(10, 200, 8).tolist()]
    expected, actual = (
        SwapEstimator(Objective(make_runner(model.requires_grad_(False), 400))).estimate_changes(prompt, swaps, batch)
        for model in (load_plain(directory)[0], load_plain(directory)[0].to("cuda", dtype))
    )
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("variant", ["plain", "fluent", "kl"])
def test_search_command_finds_same_prefix_on_gpu_and_cpu(model, tmp_path, variant):
    teacher = ("--objective", "kl", "--teacher", save_adapter(tmp_path / "teacher", model))
    variant_flags = {"plain": (), "fluent": ("--fluency", 0.1), "kl": teacher}[variant]
    settings = ("--model", model, "--dtype", "float32", "--length", 8, "--steps", 3, *variant_flags)
    expected, actual = (
        run_hard_command("search", tmp_path, *settings, "--device", device, out=device) for device in ("cpu", "cuda")
    )
    assert (actual["text"], actual["kept_step"]) == (expected["text"], 3)
    assert actual["heldout_loss"] == pytest.approx(expected["heldout_loss"], abs=1e-4)
