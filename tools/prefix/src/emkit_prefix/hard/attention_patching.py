"""Estimates how replacing one prefix token (a swap) changes the loss through one layer's attention output."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emkit_shared.forward.attention import to_device
from emkit_shared.forward.decoder import Attend
from emkit_shared.forward.packing import Pack

# The chunk size in tensor elements (heads x queries x token replacements): fits a CPU's cache, or saturates a GPU.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**18, 2**26
# The upper limit on an attention weight w, because dividing by 1 - w amplifies rounding error as w nears 1.
_MAX_WEIGHT = 0.99


class Patches(NamedTuple):
    """The changes to one attention layer's keys and values for a list of swaps (single-token replacements)."""

    positions: list[int]  # The distinct prefix positions at which a token is swapped.
    position_indices: Tensor  # For each token replacement, the index of its position in `positions`.
    keys: Tensor  # The new token's key minus the old token's, with shape (kv heads, swaps, dim).
    values: Tensor  # The new token's value minus the old token's, with shape (kv heads, swaps, dim).
    old_values: Tensor  # The old tokens' values, with shape (kv heads, positions, dim).


def attend_with_patches(
    patches: Patches, total: Tensor, packed: Pack, attend: Attend, query: Tensor, key: Tensor, value: Tensor,
    scale: float, *limits: Any,
) -> Tensor:  # fmt: skip
    """Return `attend`'s output. The backward pass adds each token replacement's loss change to `total.grad`."""
    output = attend(query, key, value, scale, *limits)
    with torch.no_grad():
        # Recover the attention weights on the swapped positions by running attention with one-hot value vectors.
        count, dim = len(patches.positions), value.shape[-1]
        slots = np.zeros((len(packed.ids), ceil(count / dim) * dim), bool)
        slots[:, :count] = packed.ids[:, None] == -1 - np.array(patches.positions)
        one_hot = to_device(slots, value.device).to(value.dtype)
        parts = [attend(query, key, part.expand_as(value), scale, *limits)[0] for part in one_hot.split(dim, 1)]
        # Zero a replaced token's attention weight on itself: `patches` already accounts for its self-attention.
        weights = (torch.cat(parts, -1) * (1 - one_hot[:, None]))[..., :count]
    return _PatchGradient.apply(output, total, query.detach(), weights, patches, scale)


class _PatchGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, total: Tensor, query: Tensor, weights: Tensor, patches: Patches, scale: float
    ) -> Tensor:
        ctx.save_for_backward(output, query, weights)
        ctx.patches, ctx.scale = patches, scale
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, query, weights = ctx.saved_tensors
        by_head = (query[0] * ctx.scale, *(tensor.transpose(0, 1) for tensor in (output[0], gradient[0], weights)))
        by_kv_head = (tensor.reshape(len(ctx.patches.keys), -1, tensor.shape[-1]) for tensor in by_head)
        return gradient, _compute_loss_changes(ctx.patches, *by_kv_head), None, None, None, None


def _compute_loss_changes(patches: Patches, query: Tensor, output: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """Return each swap's estimated loss change: the dot product of `gradient` and the swap's change in `output`.

    A head's output is w v + (1 - w) r, where w and v are the swapped token's weight and value, and r is the weighted
    mean of the other values. A new key shifts the log-odds of w. Inputs have shape (kv heads, grouped queries, ...).
    """
    weights, float_gradient = weights.float().clamp(max=_MAX_WEIGHT).mT, gradient.float()
    # `sensitivity` is d(loss)/d(attention weight). Tensors below have shape (kv heads, positions or swaps, queries).
    value_terms = patches.old_values.float() @ float_gradient.mT
    sensitivity = (value_terms - (float_gradient * output).sum(-1)[:, None]) / (1 - weights)
    before = (weights * sensitivity).sum((0, 2))
    log_odds, sensitivity = (tensor.to(query.dtype).contiguous() for tensor in (weights.logit(), sensitivity))
    size = ceil((_GPU_CHUNK_ELEMENTS if query.is_cuda else _CPU_CHUNK_ELEMENTS) / query.shape[:2].numel())
    chunks = (patches.position_indices.split(size), patches.keys.split(size, 1), patches.values.split(size, 1))
    after = []
    for indices, keys, values in zip(*chunks, strict=True):
        new_weights = log_odds.index_select(1, indices).baddbmm_(keys, query.mT).sigmoid_()
        new_sensitivity = sensitivity.index_select(1, indices).baddbmm_(values, gradient.mT)
        after.append(new_weights.mul_(new_sensitivity).sum((0, 2), dtype=torch.float32))
    return torch.cat(after) - before[patches.position_indices]
