"""Decode attention in Triton: cache each row's new key and value, and attend to the row's cached tokens.

Adjacent rows often share a prompt prefix, so rows are grouped into tiles of TILE rows. As in cascade attention, pass 1
reads the shared prefix once per tile. Pass 2 continues each row's softmax over its unshared tokens.
"""

# Kernel parameters are unannotated, because Triton interprets annotations and accepts only its own types.
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from emkit_sample.engine.scheduler import POSITION, SLOT
from emkit_shared.forward.kernel_attention import get_block_size, pad_dimension

# The number of adjacent rows (a tile) that read their shared prefix together. The batch size is a multiple of it.
TILE = 16
# A launch of fewer Triton programs than this uses larger blocks of keys, to saturate the GPU's memory bandwidth.
_SATURATING_PROGRAM_COUNT = 1024


class KernelAttention(NamedTuple):
    keys: Tensor
    values: Tensor
    table: Tensor
    # `cache_indices[sequence slot, token position]` is that token's index in the KV cache.
    cache_indices: Tensor
    shared_lengths: Tensor

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        query, key, value = (tensor[:, :, 0].contiguous() for tensor in (query, key, value))
        return _attend_to_cache(query, key, value, *self, sinks, scale, window or 0, softcap or 0.0)[:, None]


def compute_shared_lengths(table: Tensor, indices: Tensor) -> Tensor:
    """Return how many cached tokens each row shares with the first row of its tile (a group of TILE adjacent rows).

    For the first row of a tile, return the maximum over the tile's other rows.
    """
    tiles, lengths = indices[table[:, SLOT]].unflatten(0, (-1, TILE)), table[:, POSITION].unflatten(0, (-1, TILE))
    cached = torch.arange(indices.shape[1], device=indices.device) < lengths[:, 1:, None].minimum(lengths[:, :1, None])
    common_lengths = ((tiles[:, 1:] == tiles[:, :1]) & cached).sum(-1)
    return torch.cat([common_lengths.amax(1, keepdim=True), common_lengths], 1).flatten()


@torch.library.custom_op("emkit::attend_to_cache", mutates_args=("keys", "values"))
def _attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor,
    keys: Tensor, values: Tensor, table: Tensor, cache_indices: Tensor, shared: Tensor,
    sinks: Tensor | None, scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    (rows, heads, dim), kv_heads = query.shape, keys.shape[1]
    group, block = heads // kv_heads, get_block_size(dim, query.dtype)
    output, logsumexp = torch.empty_like(query), query.new_empty((rows, heads), dtype=torch.float32)
    arguments = (
        *(query, key, value, keys, values, table, cache_indices, shared, sinks, output, logsumexp),
        *(table.stride(0), cache_indices.stride(0), scale, window, softcap, kv_heads, group, dim, pad_dimension(dim)),
    )
    queries = min(pad_dimension(TILE * group), 2 * block)
    _attend_kernel[kv_heads, rows // TILE, triton.cdiv(TILE * group, queries)](
        *arguments, ROWS=TILE, QUERIES=queries, BLOCK=block, num_warps=8 if queries > 64 else 4, num_stages=2
    )
    if rows * kv_heads < _SATURATING_PROGRAM_COUNT:
        launch_options = {"BLOCK": block, "num_warps": 4, "num_stages": 2}
    else:
        launch_options = {"BLOCK": 16, "num_warps": max(1, pad_dimension(dim) // 128), "num_stages": 3}
    _attend_kernel[kv_heads, rows](*arguments, ROWS=1, QUERIES=pad_dimension(group), **launch_options)
    return output


_attend_to_cache.register_fake(lambda query, *rest: torch.empty_like(query))


@triton.jit(do_not_specialize=["indices_stride"])
def _attend_kernel(
    query_ptr, key_ptr, value_ptr, keys_ptr, values_ptr, table_ptr, indices_ptr, shared_ptr, sinks_ptr,
    output_ptr, logsumexp_ptr, table_stride, indices_stride,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROWS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute attention for one KV head: over a shared prompt prefix if ROWS > 1, else over one row's other tokens."""
    kv_head, first_row = tl.program_id(0), tl.program_id(1) * ROWS
    index = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    exists = index < ROWS * GROUP
    row, head = first_row + tl.minimum(index // GROUP, ROWS - 1), kv_head * GROUP + index % GROUP
    dim = tl.arange(0, PADDED_DIM)[None, :]
    head_offset = row * (KV_HEADS * GROUP) + head
    query_offset, mask = head_offset[:, None] * DIM + dim, exists[:, None] & (dim < DIM)
    query = tl.load(query_ptr + query_offset, mask=mask, other=0.0)

    # Columns 1, 2 and 3 of the scheduler's table are SLOT, POSITION and CACHE_INDEX.
    entry = table_ptr + first_row * table_stride
    row_indices_ptr = indices_ptr + tl.load(entry + 1) * indices_stride
    newest = tl.load(table_ptr + row * table_stride + 2).to(tl.int32)
    shared = tl.load(shared_ptr + row).to(tl.int32)
    oldest = tl.maximum(newest - WINDOW + 1, 0) if WINDOW > 0 else tl.zeros_like(newest)
    has_shared = exists & (shared > oldest)
    if ROWS > 1:
        start, stop = oldest, shared
        running_max, running_sum = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
        accumulator = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    else:
        start, stop = tl.maximum(oldest, shared), newest
        new_offset = (first_row * KV_HEADS + kv_head) * DIM + dim
        cache_offset = (tl.load(entry + 3) * KV_HEADS + kv_head) * DIM + dim
        new_key = tl.load(key_ptr + new_offset, mask=dim < DIM, other=0.0)
        new_value = tl.load(value_ptr + new_offset, mask=dim < DIM, other=0.0)
        tl.store(keys_ptr + cache_offset, new_key, mask=dim < DIM)
        tl.store(values_ptr + cache_offset, new_value, mask=dim < DIM)
        # Initialise the online softmax with the shared prefix's attention output and the new token, saving a reload.
        new_score = _scale_scores(tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1), SCALE, SOFTCAP)
        shared_score = tl.load(logsumexp_ptr + head_offset, mask=has_shared, other=-1e30)
        shared_value = tl.load(output_ptr + query_offset, mask=mask & has_shared[:, None], other=0.0)
        running_max = tl.maximum(new_score, shared_score)
        new_weight, shared_weight = tl.exp(new_score - running_max), tl.exp(shared_score - running_max)
        running_sum = new_weight + shared_weight
        accumulator = new_weight[:, None] * new_value + shared_weight[:, None] * shared_value

    end = tl.max(stop)
    for block_start in range(tl.min(start), end, BLOCK):
        position = block_start + tl.arange(0, BLOCK)
        cache_index = tl.load(row_indices_ptr + position, mask=position < end, other=0).to(tl.int64)
        offset = (cache_index[:, None] * KV_HEADS + kv_head) * DIM + dim
        keys = tl.load(keys_ptr + offset, mask=dim < DIM, other=0.0)
        values = tl.load(values_ptr + offset, mask=dim < DIM, other=0.0)
        scores = _scale_scores(tl.dot(query, tl.trans(keys), input_precision="ieee"), SCALE, SOFTCAP)
        visible = position[None, :] < stop[:, None]
        if WINDOW > 0:
            visible &= position[None, :] >= start[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None], input_precision="ieee")
        running_sum, running_max = running_sum * rescale + tl.sum(weights, 1), new_max

    if ROWS > 1:
        running_sum = tl.where(has_shared, running_sum, 1.0)
        tl.store(logsumexp_ptr + head_offset, running_max + tl.log(running_sum), mask=has_shared)
        mask &= has_shared[:, None]
    elif sinks_ptr is not None:
        running_sum += tl.exp(tl.load(sinks_ptr + head).to(tl.float32) - running_max)
    tl.store(output_ptr + query_offset, (accumulator / running_sum[:, None]).to(query.dtype), mask=mask)


@triton.jit
def _scale_scores(products, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    scores = products * SCALE
    if SOFTCAP > 0:
        # Triton's core language has no tanh, so use tanh(x) = 2 * sigmoid(2x) - 1.
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores
