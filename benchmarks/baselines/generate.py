"""Times transformers' `generate`, as the speed baseline for the `sample` command."""

import time
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import DEVICE, find_largest_batch, time_call
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.text import END_TOKEN_ID

_SAMPLING = {"do_sample": True, "top_p": 0.95, "top_k": 0, "eos_token_id": END_TOKEN_ID}


def time_generate(
    loaded: LoadedModel, prompt_ids: torch.Tensor, max_tokens: int, median_tokens: int | None, timeout_seconds: float
) -> Timing:
    """Estimate the time that `generate` takes to answer all of `prompt_ids`, by timing one batch.

    The prompts are split into as few equal batches as memory allows. The timed batch stops after `timeout_seconds`. The
    time of its remaining decoding steps is extrapolated from the last 20 steps, which tends to underestimate it.
    """
    step_times: list[float] = []

    def has_timed_out(token_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        step_times.append(time.perf_counter())
        return torch.full(token_ids.shape[:1], step_times[-1] - step_times[0] > timeout_seconds, device=DEVICE)

    def generate_batch(batch: torch.Tensor, token_count: int) -> None:
        step_times.clear()
        limits = {"max_new_tokens": token_count, "stopping_criteria": [has_timed_out]}
        loaded.tokenizer.batch_decode(loaded.model.generate(batch, attention_mask=batch >= 0, **limits, **_SAMPLING))

    def time_batch(batch_size: int) -> float:
        _check_cache_fits(loaded.model, batch_size * (prompt_ids.shape[1] + max_tokens))
        generate_batch(prompt_ids[:batch_size], 2)
        seconds = time_call(lambda: generate_batch(prompt_ids[:batch_size], max_tokens))
        if step_times[-1] - step_times[0] <= timeout_seconds:
            return seconds
        # Estimate the length of the longest answer: half of the unfinished answers end every `median_tokens` steps.
        step_count = min(max_tokens, median_tokens * np.log2(2 * batch_size)) if median_tokens else max_tokens
        return seconds + max(step_count - len(step_times), 0) * np.median(np.diff(step_times[-20:]))

    # Disable a decoding optimisation of transformers 5.17 that copies an MoE model's experts for each sequence, which
    # is many times slower on a large batch. Version 5.27 decides by the batch size.
    with patch.object(loaded.model, "_optimize_model_for_decode", nullcontext, create=True):
        batch_size, seconds = find_largest_batch(len(prompt_ids), time_batch)
    seconds = loaded.time_tokenizer_load() + seconds * len(prompt_ids) / batch_size
    return Timing(seconds, note=f"batches of {batch_size}, {len(step_times)} steps timed")


def _check_cache_fits(model: Any, token_count: int) -> None:
    """Raise OutOfMemoryError at once if a KV cache of `token_count` tokens does not fit."""
    layers = model(torch.ones(1, 1, dtype=torch.long, device=DEVICE), use_cache=True).past_key_values.layers
    token_bytes = sum(2 * layer.keys.nbytes for layer in layers if getattr(layer, "keys", None) is not None)
    torch.empty(int(1.1 * token_count * token_bytes), dtype=torch.uint8, device=DEVICE)
