"""Run `sample` or `vllm` with torch in place of vLLM 0.36's compiled CPU kernels, which its wheel lacks.

    python cpu_kernels.py sample|vllm ARGUMENTS

The scheduler, prefix cache, adapters, embedding path and server are vLLM's own, and its Triton kernels run in the
interpreter. Attention here is plain and causal, with no sliding window or soft cap.
The patches are at module level because vLLM's child processes import this file.
"""

import sys
from importlib.metadata import entry_points

import torch
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler


def write_cache(keys, values, key_cache, value_cache, slots, *unused, **unused_keywords):
    """Store `keys` and `values` in caches of shape (pages, heads, page size, head size). Slot -1 marks padding."""
    tokens = (slots[: len(keys)] >= 0).nonzero().flatten()
    page_size = key_cache.shape[2]
    for cache, states in ((key_cache, keys), (value_cache, values)):
        cache[slots[tokens] // page_size, :, slots[tokens] % page_size] = states[tokens]


def compute_paged_attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **unused
):
    page_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    bounds = query_start_loc.tolist()
    for pages, length, start, end in zip(block_table, seq_lens.tolist(), bounds, bounds[1:], strict=False):
        positions = torch.arange(length)
        index = (pages[positions // page_size].long(), slice(None), positions % page_size)
        keys, values = (cache[index].repeat_interleave(group, dim=1) for cache in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[start:end], keys) * scale
        is_future = positions > positions[length - (end - start) :, None]
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        output[start:end] = torch.einsum("hqk,khd->qhd", weights, values)


def ignore_call(*args, **kwargs):
    return None


topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = compute_paged_attention
_cpu_ops.cpu_attn_get_scheduler_metadata = ignore_call
torch.ops._C.init_cpu_memory_env = ignore_call

if __name__ == "__main__":
    del sys.argv[0]
    (command,) = entry_points(group="console_scripts", name=sys.argv[0])
    command.load()()
