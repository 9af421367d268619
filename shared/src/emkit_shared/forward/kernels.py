"""Triton flash attention over a packed prefix tree. Tensors are (tokens, heads, dim), padded to BLOCK tokens.

The key/value gradient is split across query blocks and summed with atomics, so it is not deterministic. FlexAttention
instead uses one program per key block, which is slow for a prefix that every query attends to.
"""

# Functions here are untyped, because Triton accepts only its own types as parameter annotations.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def forward(
    query_ptr, key_ptr, value_ptr, output_ptr, logsumexp_ptr, ends_ptr, positions_ptr, offsets_ptr, key_starts_ptr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, block = tl.program_id(0), tl.program_id(1)
    query_index = block * BLOCK + tl.arange(0, BLOCK)
    query = _load_tile(query_ptr, query_index, head, HEADS, DIM, PADDED_DIM)
    running_max, running_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    accumulator = tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    for entry in range(tl.load(offsets_ptr + block), tl.load(offsets_ptr + block + 1)):
        key_index = tl.load(key_starts_ptr + entry) + tl.arange(0, BLOCK)
        key = _load_tile(key_ptr, key_index, head // GROUP, HEADS // GROUP, DIM, PADDED_DIM)
        value = _load_tile(value_ptr, key_index, head // GROUP, HEADS // GROUP, DIM, PADDED_DIM)
        scores = _compute_scores(query, key, SCALE, SOFTCAP)
        scores = tl.where(
            _get_mask(query_index[:, None], key_index[None, :], ends_ptr, positions_ptr, WINDOW), scores, -float("inf")
        )
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator * rescale[:, None], input_precision="ieee")
        running_sum, running_max = running_sum * rescale + tl.sum(weights, 1), new_max
    offsets, mask = _get_offsets(query_index, head, HEADS, DIM, PADDED_DIM)
    tl.store(output_ptr + offsets, (accumulator / running_sum[:, None]).to(query.dtype), mask)
    tl.store(logsumexp_ptr + _get_row_offsets(block, head, HEADS, BLOCK), running_max + tl.log(running_sum))


@triton.jit
def compute_query_gradient(
    query_ptr, key_ptr, value_ptr, output_ptr, logsumexp_ptr, d_output_ptr, d_query_ptr, delta_ptr,
    ends_ptr, positions_ptr, offsets_ptr, key_starts_ptr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute dQ, and store `delta` (each query's dot product of output and output gradient) for the dK/dV kernel."""
    head, block = tl.program_id(0), tl.program_id(1)
    query_index, rows = block * BLOCK + tl.arange(0, BLOCK), _get_row_offsets(block, head, HEADS, BLOCK)
    query = _load_tile(query_ptr, query_index, head, HEADS, DIM, PADDED_DIM)
    d_output = _load_tile(d_output_ptr, query_index, head, HEADS, DIM, PADDED_DIM)
    delta = tl.sum(
        _load_tile(output_ptr, query_index, head, HEADS, DIM, PADDED_DIM).to(tl.float32) * d_output.to(tl.float32), 1
    )
    tl.store(delta_ptr + rows, delta)
    logsumexp = tl.load(logsumexp_ptr + rows)
    d_query = tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    for entry in range(tl.load(offsets_ptr + block), tl.load(offsets_ptr + block + 1)):
        key_index = tl.load(key_starts_ptr + entry) + tl.arange(0, BLOCK)
        key = _load_tile(key_ptr, key_index, head // GROUP, HEADS // GROUP, DIM, PADDED_DIM)
        value = _load_tile(value_ptr, key_index, head // GROUP, HEADS // GROUP, DIM, PADDED_DIM)
        scores = _compute_scores(query, key, SCALE, SOFTCAP)
        visible = _get_mask(query_index[:, None], key_index[None, :], ends_ptr, positions_ptr, WINDOW)
        weights = tl.where(visible, tl.exp(scores - logsumexp[:, None]), 0.0)
        d_scores = weights * (tl.dot(d_output, tl.trans(value), input_precision="ieee") - delta[:, None])
        d_query = tl.dot(_apply_cap_grad(d_scores, scores, SOFTCAP).to(key.dtype), key, d_query, input_precision="ieee")
    offsets, mask = _get_offsets(query_index, head, HEADS, DIM, PADDED_DIM)
    tl.store(d_query_ptr + offsets, (d_query * SCALE).to(query.dtype), mask)


@triton.jit
def compute_kv_gradient(
    query_ptr, key_ptr, value_ptr, logsumexp_ptr, d_output_ptr, delta_ptr, d_key_ptr, d_value_ptr,
    ends_ptr, positions_ptr, splits_ptr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add the key and value gradients (dK, dV) that one range of query blocks contributes to one key block."""
    kv_head, split = tl.program_id(0), splits_ptr + 3 * tl.program_id(1)
    key_index, start, block_count = tl.load(split) * BLOCK + tl.arange(0, BLOCK), tl.load(split + 1), tl.load(split + 2)
    if block_count == 0:
        return
    key = _load_tile(key_ptr, key_index, kv_head, HEADS // GROUP, DIM, PADDED_DIM)
    value = _load_tile(value_ptr, key_index, kv_head, HEADS // GROUP, DIM, PADDED_DIM)
    d_key, d_value = tl.zeros([BLOCK, PADDED_DIM], tl.float32), tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    for iteration in range(0, block_count * GROUP):
        block, head = start + iteration // GROUP, kv_head * GROUP + iteration % GROUP
        query_index, rows = block * BLOCK + tl.arange(0, BLOCK), _get_row_offsets(block, head, HEADS, BLOCK)
        query = _load_tile(query_ptr, query_index, head, HEADS, DIM, PADDED_DIM)
        d_output = _load_tile(d_output_ptr, query_index, head, HEADS, DIM, PADDED_DIM)
        scores = _compute_scores(key, query, SCALE, SOFTCAP)
        visible = _get_mask(query_index[None, :], key_index[:, None], ends_ptr, positions_ptr, WINDOW)
        weights = tl.where(visible, tl.exp(scores - tl.load(logsumexp_ptr + rows)[None, :]), 0.0)
        d_value = tl.dot(weights.to(value.dtype), d_output, d_value, input_precision="ieee")
        d_weights = tl.dot(value, tl.trans(d_output), input_precision="ieee")
        d_scores = weights * (d_weights - tl.load(delta_ptr + rows)[None, :])
        d_key = tl.dot(_apply_cap_grad(d_scores, scores, SOFTCAP).to(key.dtype), query, d_key, input_precision="ieee")
    offsets, mask = _get_offsets(key_index, kv_head, HEADS // GROUP, DIM, PADDED_DIM)
    tl.atomic_add(d_key_ptr + offsets, d_key * SCALE, mask, sem="relaxed")
    tl.atomic_add(d_value_ptr + offsets, d_value, mask, sem="relaxed")


@triton.jit
def _get_offsets(tokens, head, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    dim = tl.arange(0, PADDED_DIM)[None, :]
    return (tokens[:, None] * HEADS + head) * DIM + dim, dim < DIM


@triton.jit
def _load_tile(pointer, tokens, head, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    offsets, mask = _get_offsets(tokens, head, HEADS, DIM, PADDED_DIM)
    return tl.load(pointer + offsets, mask, 0.0)


@triton.jit
def _get_row_offsets(block, head, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """Return offsets into per-query scalars (`logsumexp`, `delta`), which have layout (blocks, heads, BLOCK)."""
    return (block * HEADS + head) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _get_mask(query_index, key_index, ends_ptr, positions_ptr, WINDOW: tl.constexpr):
    visible = (key_index <= query_index) & (query_index < tl.load(ends_ptr + key_index))
    if WINDOW > 0:
        visible &= tl.load(positions_ptr + query_index) - tl.load(positions_ptr + key_index) < WINDOW
    return visible


@triton.jit
def _compute_scores(left, right, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * SCALE
    if SOFTCAP > 0:
        # tanh(x) = 2 * sigmoid(2x) - 1, because triton.language has no tanh.
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def _apply_cap_grad(d_scores, scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        d_scores *= 1 - scores * scores / (SOFTCAP * SOFTCAP)
    return d_scores
