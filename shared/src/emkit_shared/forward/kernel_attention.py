"""Prefix-tree attention on a GPU: index tensors for the Triton kernels, and the autograd operator that runs them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emkit_shared.forward.attention import to_device
from emkit_shared.forward.packing import Pack

# The maximum number of query blocks that one Triton program processes in the key/value gradient kernel.
_BLOCKS_PER_SPLIT = 4


def get_block_size(head_dim: int, dtype: torch.dtype) -> int:
    """Return the attention kernel's block size in tokens: the largest that fits a recent GPU's shared memory."""
    return min(max(2**14 // (pad_dimension(head_dim) * dtype.itemsize), 16), 64)


class KernelAttention(NamedTuple):
    """Computes prefix-tree attention with Triton. The packed sequence's length must be a multiple of the block size."""

    ends: Tensor
    positions: Tensor
    # Query block b attends to the key blocks that start at key_starts[offsets[b] : offsets[b + 1]].
    offsets: Tensor
    key_starts: Tensor
    # One row per Triton program of the key/value gradient kernel: (key block, first query block, query block count).
    splits: Tensor

    @classmethod
    def from_pack(cls, pack: Pack, block: int, device: torch.device) -> "KernelAttention":
        # Tokens are in depth-first order, so key block k is visible exactly to the query blocks in [k, block_ends[k]).
        block_ends = -(-pack.ends.reshape(-1, block).max(1) // block)
        blocks = np.arange(len(block_ends))
        visible = (blocks <= blocks[:, None]) & (blocks[:, None] < block_ends)
        queries, keys = visible.nonzero()
        is_first = (queries - keys) % _BLOCKS_PER_SPLIT == 0
        splits = np.stack([keys, queries, np.minimum(block_ends[keys] - queries, _BLOCKS_PER_SPLIT)], 1)[is_first]
        arrays = (pack.ends, pack.positions, np.append(0, visible.sum(1).cumsum()), keys * block, splits)
        return cls(*(to_device(array.astype(np.int32), device) for array in arrays))

    def allocate_buffers(self) -> "KernelAttention":
        """Return zeroed index tensors to use as CUDA graph inputs, sized for any packed sequence of this length."""
        blocks = len(self.offsets) - 1
        splits = sum(-(-queries // _BLOCKS_PER_SPLIT) for queries in range(1, blocks + 1))
        shapes = (*(table.shape for table in self[:3]), [blocks * (blocks + 1) // 2], [splits, 3])
        return KernelAttention(*(self.ends.new_zeros(shape) for shape in shapes))

    def fill(self, source: "KernelAttention") -> None:
        # Clear the previous batch's `splits`. The gradient kernel skips rows that stay zero.
        self.splits.zero_()
        for table, values in zip(self, source, strict=True):
            table[: len(values)] = values

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        query, key, value = (tensor.squeeze(0).transpose(0, 1).contiguous() for tensor in (query, key, value))
        return _compute_attention(query, key, value, *self, scale, window or 0, softcap or 0.0, sinks)[0][None]


def pad_dimension(size: int) -> int:
    """Round `size` up to a power of two of at least 16, as tensor cores require."""
    return max(16, 1 << (size - 1).bit_length())


def _get_constants(query: Tensor, key: Tensor, scale: float, window: int, softcap: float) -> tuple[Any, ...]:
    (_, heads, dim), dtype = query.shape, query.dtype
    return scale, window, softcap, heads, heads // key.shape[1], dim, pad_dimension(dim), get_block_size(dim, dtype)


@torch.library.custom_op("emkit::tree_attention", mutates_args=())
def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor,
    ends: Tensor, positions: Tensor, offsets: Tensor, key_starts: Tensor, splits: Tensor,
    scale: float, window: int, softcap: float, sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from emkit_shared.forward import kernels

    output, logsumexp = _make_outputs(query)
    kernels.forward[query.shape[1], len(offsets) - 1](
        *(query, key, value, output, logsumexp, ends, positions, offsets, key_starts),
        *_get_constants(query, key, scale, window, softcap),
        num_stages=2,
    )
    if sinks is not None:
        # Apply the attention sinks (an extra softmax logit per head) here, so that the kernels need no code for them.
        by_block = logsumexp.view(len(offsets) - 1, len(sinks), -1)
        output *= (by_block - sinks[:, None]).sigmoid().mT.reshape(*logsumexp.shape, 1)
        torch.logaddexp(by_block, sinks.float()[:, None], out=by_block)
    return output, logsumexp


@torch.library.custom_op("emkit::tree_attention_backward", mutates_args=())
def _compute_gradients(
    d_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, value: Tensor,
    ends: Tensor, positions: Tensor, offsets: Tensor, key_starts: Tensor, splits: Tensor,
    scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from emkit_shared.forward import kernels

    constants, (d_query, delta) = _get_constants(query, key, scale, window, softcap), _make_outputs(query)
    d_key_value = key.new_zeros((2, *key.shape), dtype=torch.float32)
    kernels.compute_query_gradient[query.shape[1], len(offsets) - 1](
        *(query, key, value, output, logsumexp, d_output, d_query, delta, ends, positions, offsets, key_starts),
        *constants,
        num_stages=2,
    )
    kernels.compute_kv_gradient[key.shape[1], len(splits)](
        *(query, key, value, logsumexp, d_output, delta, *d_key_value, ends, positions, splits),
        *constants,
        num_stages=2,
    )
    return d_query, d_key_value


@_compute_gradients.register_fake
def _make_gradients(d_output: Tensor, output: Tensor, logsumexp: Tensor, query: Tensor, key: Tensor, *_: Any) -> Any:
    return torch.empty_like(query), key.new_empty((2, *key.shape), dtype=torch.float32)


@_compute_attention.register_fake
def _make_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-4])
    ctx.constants = inputs[-4:-1]


def _run_backward(ctx: Any, d_output: Tensor, d_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    d_query, d_key_value = _compute_gradients(d_output.contiguous(), *ctx.saved_tensors, *ctx.constants)
    return d_query, *d_key_value.to(d_query.dtype).unbind(), *[None] * 9


_compute_attention.register_autograd(_run_backward, setup_context=_save_context)
