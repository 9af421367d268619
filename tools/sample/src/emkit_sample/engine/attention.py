"""Attention over the shared KV cache. Each layer's keys and values have shape (cache tokens, KV heads, dim)."""

from typing import NamedTuple

import torch
from torch import Tensor

from emkit_sample.engine.scheduler import POSITION, SLOT
from emkit_shared.forward.decoder import Attend, attend_with_mask

# Keys are gathered in chunks of this many elements, so that a chunk fits in a CPU's cache.
_GATHER_CHUNK_ELEMENTS = 2**18


class PrefillAttention(NamedTuple):
    """Attention for the prefill pass: cache the new keys and values, and attend over a prefix tree of the prompts."""

    keys: Tensor
    values: Tensor
    tree_attention: Attend
    # The cache index of every token in the prefix tree.
    cache_indices: Tensor
    # The indices into `cache_indices` of the tokens that are not yet cached.
    new_indices: Tensor

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        targets = self.cache_indices[self.new_indices]
        self.keys[targets], self.values[targets] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        queries = query.new_zeros(len(self.cache_indices), query.shape[1], query.shape[3])
        queries[self.new_indices] = query[0].transpose(0, 1)
        tree = (queries, self.keys[self.cache_indices], self.values[self.cache_indices])
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in tree)
        return self.tree_attention(query, key, value, scale, window, softcap, sinks)[:, self.new_indices]


class GatherAttention(NamedTuple):
    """Attention for one new token per row, in plain torch. `kernel.KernelAttention` is the GPU equivalent."""

    keys: Tensor
    values: Tensor
    # Each token's KV cache index, and its distance from the newest token. Both have shape (rows, longest context).
    cache_indices: Tensor
    distance: Tensor

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        rows, kv_heads, _, dim = key.shape
        self.keys[self.cache_indices[:, -1]], self.values[self.cache_indices[:, -1]] = key[:, :, 0], value[:, :, 0]
        visible = (self.distance >= 0) & (self.distance < (window or self.distance.shape[1]))
        # For grouped-query attention, treat the query heads that share a KV head as several queries of one head.
        grouped_query = query.reshape(rows, kv_heads, -1, dim)
        flat_indices = self.cache_indices[:, None] * kv_heads + torch.arange(kv_heads, device=key.device)[:, None]
        chunk_size = max(1, _GATHER_CHUNK_ELEMENTS // (flat_indices[0].numel() * dim))
        chunks = (tensor.split(chunk_size) for tensor in (grouped_query, flat_indices, visible))
        outputs = []
        for queries, indices, mask in zip(*chunks, strict=True):
            keys, values = (torch.embedding(cache.view(-1, dim), indices) for cache in (self.keys, self.values))
            output = attend_with_mask(queries, keys, values, mask[:, None, None], scale, softcap, sinks)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs).view(rows, 1, -1, dim)


def gather_context_indices(table: Tensor, cache_indices: Tensor) -> tuple[Tensor, Tensor]:
    """For each sequence in `table`, return (its tokens' KV cache indices, their distances from its newest token).

    Both are padded to the longest sequence. Padding has a negative distance.
    """
    last_position = table[:, POSITION, None]
    positions = torch.arange(int(last_position.max()) + 1, device=table.device)
    return cache_indices[table[:, SLOT, None], positions.minimum(last_position)].long(), last_position - positions
