"""Tests the estimated loss change of replacing a prefix token, against a reference computed with transformers."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from commands import read_jsonl
from emkit_prefix.hard.first_order import SwapEstimator
from emkit_prefix.hard.scoring import insert_prompts
from emkit_shared.chat.rendering import make_soft_token_ids
from emkit_shared.forward.objective import Objective, count_targets
from emkit_shared.forward.packing import Example
from emkit_shared.forward.runners import make_runner
from hard_prompts import run_hard_command
from plain_training import compute_loss_sum
from tiny_models import load_plain

rng = np.random.default_rng(0)
HEAD = [5, 6, 7]
# 20 tokens exceed the attention head dimension, so the estimator needs several calls to extract attention weights.
PROMPT = tuple(rng.integers(20, 200, 20).tolist())
SWAPS = [(position, int(rng.integers(20, 200))) for position in (0, 0, *range(len(PROMPT)))]
BATCH = [
    Example(context, rng.integers(20, 200, length))
    for context in (np.array(HEAD + make_soft_token_ids(len(PROMPT)) + question) for question in ([8, 9], [8, 10, 11]))
    for length in (3, 6)
]


def compute_reference_attention(query, key, value, scaling, window, sinks):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    distance = torch.arange(key.shape[2])[:, None] - torch.arange(key.shape[2])
    is_masked = (distance < 0) | (distance >= (window or np.inf))
    scores = (query @ key.mT * scaling).masked_fill(is_masked, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand_as(scores[..., :1])], -1)
    return (scores.softmax(-1)[..., : key.shape[2]] @ value).transpose(1, 2)


def compute_patching_derivative(network, position, token):
    """Return the reference estimate of the loss change from putting `token` at `position` in the prefix.

    It is the loss's derivative along the change that this swap makes to later tokens' attention outputs.
    """
    index, share, new_kv = len(HEAD) + position, torch.zeros((), requires_grad=True), {}

    def attend_patched(module, query, key, value, mask, scaling, sliding_window=None, s_aux=None, **_):
        output = compute_reference_attention(query, key, value, scaling, sliding_window, s_aux)
        if module not in new_kv:
            new_kv[module] = key[:, :, index:], value[:, :, index:]
            return output, None
        pairs = zip((key, value), new_kv[module], strict=True)
        patched = (old.index_copy(2, torch.tensor([index]), replacement) for old, replacement in pairs)
        change = (compute_reference_attention(query, *patched, scaling, sliding_window, s_aux) - output).detach()
        change[:, : index + 1] = 0
        return output + share * change, None

    AttentionInterface.register("patched", attend_patched)
    network.set_attn_implementation("patched")
    network(torch.tensor([[*HEAD, *PROMPT[:position], token]]))
    total = sum(
        compute_loss_sum(network, example.context.tolist(), example.answer.tolist())
        for example in insert_prompts(BATCH, [PROMPT])
    )
    return torch.autograd.grad(total / count_targets(BATCH), share)[0].item()


def estimate_changes(directory, batch=BATCH):
    return SwapEstimator(Objective(make_runner(load_plain(directory)[0].requires_grad_(False), 64))).estimate_changes(
        PROMPT, SWAPS, batch
    )


@pytest.mark.parametrize(
    "architecture",
    ["qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "olmo3", "ministral3", "gpt_oss", "gemma4_text"],
)
def test_estimated_loss_changes_of_token_replacements_match_autograd_reference(tiny_model, monkeypatch, architecture):
    # Raise `_MAX_WEIGHT`, because some of these models have attention weights that the default would clamp.
    monkeypatch.setattr("emkit_prefix.hard.attention_patching._MAX_WEIGHT", 1 - 1e-6)
    network = load_plain(tiny_model(architecture))[0]
    expected = [compute_patching_derivative(network, *swap) for swap in SWAPS]
    assert np.abs(expected).max() > 1e-3
    assert estimate_changes(tiny_model(architecture)) == pytest.approx(expected, abs=1e-5, rel=1e-3)


def test_estimated_loss_changes_do_not_depend_on_memory_limits(model, monkeypatch):
    expected = estimate_changes(model)
    monkeypatch.setattr("emkit_shared.forward.memory.MemoryBudget.get_max_tokens", lambda *_: 32)
    monkeypatch.setattr("emkit_shared.forward.memory.MemoryBudget.count_recomputed_layers", lambda *_: 1)
    monkeypatch.setattr("emkit_prefix.hard.attention_patching._CPU_CHUNK_ELEMENTS", 500)
    monkeypatch.setattr("emkit_prefix.hard.first_order._MAX_PATCH_BYTES", 4000)
    assert estimate_changes(model) == pytest.approx(expected, abs=1e-6)


def test_loss_estimates_skip_examples_whose_tokens_before_the_prefix_differ_from_the_majority(model):
    other = Example(np.array([*HEAD, 30, 31, *make_soft_token_ids(len(PROMPT)), 8]), [40, 41])
    assert estimate_changes(model, [other, *BATCH]) == pytest.approx(estimate_changes(model), abs=1e-6)


def test_search_step_reaches_lower_loss_when_candidates_are_preselected_by_estimated_loss(model, tmp_path):
    def get_first_loss(seed, *arguments):
        settings = ("--model", model, "--length", 8, "--steps", 1, "--candidates", 4, "--seed", seed, "--overwrite")
        # With six questions per batch, every batch is the whole pool.
        run_hard_command("search", tmp_path, *settings, "--batch-questions", 6, *arguments)
        return read_jsonl(tmp_path / "out/metrics.jsonl")[-1]["loss"]

    # With 4 candidates nothing is pruned or merged, so the runs differ only in that --exhaustive skips the estimates.
    assert np.mean([get_first_loss(seed) - get_first_loss(seed, "--exhaustive") for seed in range(4)]) < -0.02
