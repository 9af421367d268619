"""Choose the batch size and KV cache size from the workload and the free memory."""

import math
from dataclasses import dataclass
from typing import Any

from emkit_sample.backend import Workload
from emkit_sample.engine.nucleus import CHUNK_ROWS
from emkit_shared.forward.decoder import Decoder
from emkit_shared.forward.memory import get_experts_per_token, get_free_bytes, get_mlp_width
from emkit_shared.pipe.errors import UserError

# The maximum batch sizes on a GPU and on a CPU. Larger batches are no faster.
_MAX_GPU_ROWS, _MAX_CPU_ROWS = 2048, 256
_GPU_PREFILL_TOKENS, _CPU_PREFILL_TOKENS = 4096, 1024
# Reserve KV cache for this many times the number of prompts that a full batch nominally needs, because a prompt stays
# cached until its longest answer finishes.
_CACHED_PROMPT_FACTOR = 4
# Up to this batch size, a dense model's step time barely grows, because reading the weights dominates it.
_EFFICIENT_ROWS = 512
# The fraction of scarce memory to spend on per-sequence buffers such as logits. The KV cache gets the rest.
_ROWS_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    rows: int
    # The initial batch size, used until answer lengths are known. A larger one would lose more time to preemption.
    efficient_rows: int
    cache_tokens: int
    prefill_tokens: int
    max_prompt_length: int
    max_sequence_length: int


def estimate_plain_batch_size(model: Any, workload: Workload) -> int:
    """Estimate the fallback engine's batch size from free memory. The engine halves it on an out-of-memory error."""
    config, on_gpu = model.config.get_text_config(), model.device.type == "cuda"
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None)
    kv_width = config.hidden_size * (kv_heads if isinstance(kv_heads, int) else heads) // heads
    # Estimate memory per row. The 2 extra layers cover the copies that `generate` makes as the KV cache grows.
    cache_elements = 2 * (config.num_hidden_layers + 2) * kv_width * workload.max_sequence_length
    prefill_elements = (24 * config.hidden_size + heads * workload.max_prompt_length) * workload.max_prompt_length
    row_bytes = (cache_elements + prefill_elements) * model.dtype.itemsize + 24 * config.vocab_size
    max_fitting_rows = int(get_free_bytes(model.device) * (0.8 if on_gpu else 0.25) / row_bytes)
    max_rows = max(1, min(max_fitting_rows, _MAX_GPU_ROWS if on_gpu else _MAX_CPU_ROWS))
    # Return the smallest batch size that needs no more batches than `max_rows` does, to use less memory.
    return math.ceil(workload.rows_per_condition / math.ceil(workload.rows_per_condition / max_rows))


def plan_capacity(decoder: Decoder, workload: Workload, batch_size: int | None) -> Capacity:
    config, on_gpu = decoder.config, decoder.device.type == "cuda"
    prefill_tokens = workload.max_prompt_length + (_GPU_PREFILL_TOKENS if on_gpu else _CPU_PREFILL_TOKENS)
    token_bytes = decoder.kv_bytes_per_token
    activation_bytes = 4 * (get_mlp_width(config) + 2 * config.hidden_size) * decoder.dtype.itemsize
    # Bytes per batch row: activations, copies of the logits, and cache indices with their temporaries.
    row_bytes = activation_bytes + 3 * decoder.dtype.itemsize * config.vocab_size + 16 * workload.max_sequence_length
    sampler_bytes = 18 * config.vocab_size * min(workload.rows_per_condition, CHUNK_ROWS) if on_gpu else 0

    prefill_bytes = activation_bytes * prefill_tokens
    budget = get_free_bytes(decoder.device) * (0.94 if on_gpu else 0.5) - prefill_bytes - sampler_bytes
    cached_prompt_share = min(1, _CACHED_PROMPT_FACTOR / workload.answers_per_prompt)
    row_tokens = workload.mean_max_tokens + workload.mean_prompt_length * cached_prompt_share
    max_length = workload.max_sequence_length
    surplus_bytes = budget - max_length * token_bytes - row_bytes
    if surplus_bytes < 0:
        raise UserError(
            f"{decoder.device} has too little free memory for even one sequence of {max_length} tokens. "
            "Lower --max-tokens, or spread the model over GPUs with --backend vllm."
        )
    extra_rows = max(surplus_bytes / (row_tokens * token_bytes + row_bytes), _ROWS_SHARE * surplus_bytes / row_bytes)
    max_rows = batch_size or (_MAX_GPU_ROWS if on_gpu else _MAX_CPU_ROWS)
    rows = min(workload.rows_per_condition, max_rows, 1 + int(extra_rows))
    efficient_rows = rows if get_experts_per_token(config) else min(rows, _EFFICIENT_ROWS)
    required_tokens = max_length + prefill_tokens + math.ceil(rows * row_tokens)
    cache_tokens = min(required_tokens, int((budget - rows * row_bytes) / token_bytes))
    return Capacity(rows, efficient_rows, cache_tokens, prefill_tokens, workload.max_prompt_length, max_length)
