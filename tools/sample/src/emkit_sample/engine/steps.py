"""The model passes of the batched engine: prefill, and a decode step that samples one token per sequence."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from emkit_sample.engine.attention import GatherAttention, PrefillAttention, gather_context_indices
from emkit_sample.engine.kv_allocator import SCRATCH
from emkit_sample.engine.nucleus import Nucleus
from emkit_sample.engine.scheduler import CACHE_INDEX, POSITION, SLOT, TOKEN, Prefill
from emkit_sample.engine.sizing import Capacity
from emkit_shared.conditions.steering import LayerHook, Steering
from emkit_shared.forward.attention import to_device
from emkit_shared.forward.decoder import Attend, run_layer
from emkit_shared.forward.packing import Example, split_examples
from emkit_shared.forward.runners import PackedRunner, embed_ids
from emkit_shared.model.soft_targets import TopLogprobs

# Logits are sampled in chunks of this many elements, so that a chunk fits in a CPU's cache.
_LOGITS_PER_CHUNK = 2**19


class StepRunner:
    """Holds the KV cache and runs the model passes on any device, for one adapter and one steering setting."""

    def __init__(self, runner: PackedRunner, nucleus: Nucleus, capacity: Capacity, steering: Steering | None) -> None:
        self.runner, self.decoder, self.nucleus, self.capacity = runner, runner.decoder, nucleus, capacity
        self._steering, device = steering, self.decoder.device
        self._answer_hook = self._make_hook(True)

        def allocate_cache(shape: tuple[int, int]) -> Tensor:
            tensor = torch.empty(SCRATCH + capacity.cache_tokens, *shape, dtype=runner.model.dtype, device=device)
            # Zero the cache entry that padding rows read. Uninitialised memory may hold NaN, and 0 * NaN is NaN.
            tensor[:SCRATCH] = 0
            return tensor

        self.cache = [(allocate_cache(shape), allocate_cache(shape)) for shape in self.decoder.kv_shapes]
        # `self.cache_indices` mirrors `KvAllocator.cache_indices` on the model's device.
        indices_shape = (SCRATCH + capacity.rows, capacity.max_sequence_length)
        self.cache_indices = torch.zeros(indices_shape, dtype=torch.int32, device=device)

    def prefill(self, vectors: Tensor | None, batch: Prefill) -> None:
        device, size = self.decoder.device, self.capacity.prefill_tokens
        slots, cache_indices = to_device(batch.slots, device), to_device(batch.cache_indices, device)
        self.cache_indices[slots, : cache_indices.shape[1]] = cache_indices
        # Build the inputs of `runner.pack`, which merges common prefixes. Their "token ids" are KV cache indices, so
        # only tokens that share a cache entry merge. A long sequence is split into prefixes that grow by `size` tokens.
        pieces = [Example(row[: start + size], [0]) for row in batch.sequences for start in range(0, len(row), size)]
        pending, ids, answer_mask = map(np.array, (batch.new_cache_indices, batch.new_ids, batch.answer_mask))
        for group in split_examples(pieces, size):
            tree = self.runner.pack([pieces[index] for index in group])
            _, new_indices, pending_indices = np.intersect1d(tree.ids, pending, return_indices=True)
            if not len(new_indices):
                continue
            pending[pending_indices] = -1
            indices = to_device(tree.ids, device), to_device(new_indices, device)
            layers = zip(self.cache, self.runner.build_layer_attention(tree), strict=True)
            self.decoder.compute_hidden_states(
                embed_ids(self.runner.model, ids[pending_indices], vectors)[None],
                to_device(tree.positions[new_indices], device)[None],
                [PrefillAttention(*cache, tree_attention, *indices) for cache, tree_attention in layers],
                self._make_hook(to_device(answer_mask[pending_indices, None], device)),
            )

    def start(self, table: np.ndarray, uniforms: np.ndarray) -> None:
        """Begin a decode step (asynchronous on a GPU) for the sequences in `table`. `finish` returns the tokens."""
        self._rows: int = len(table)
        self._table: Tensor = torch.tensor(table, device=self.decoder.device)
        self._uniforms: Tensor = torch.tensor(uniforms, device=self.decoder.device)

    def finish(self) -> np.ndarray:
        self._logits: Tensor = self.compute_logits(self._table)
        chunk_rows = max(1, _LOGITS_PER_CHUNK // self._logits.shape[1])
        chunks = zip(self._logits.split(chunk_rows), self._uniforms.split(chunk_rows), strict=True)
        return torch.cat([self.nucleus.sample(*chunk) for chunk in chunks]).cpu().numpy()

    def compute_top_logprobs(self) -> TopLogprobs | None:
        """Return the top log-probabilities of the step that just finished, or None without --logprobs."""
        return self.nucleus.compute_top_logprobs(self._logits[: self._rows]) if self.nucleus.logprobs else None

    def compute_logits(self, table: Tensor, run_layer: Callable[..., Tensor] = run_layer) -> Tensor:
        self.cache_indices[table[:, SLOT], table[:, POSITION]] = table[:, CACHE_INDEX].int()
        embeddings, positions = self.decoder.embed(table[:, TOKEN, None]), table[:, POSITION, None]
        states = self.decoder.compute_hidden_states(
            embeddings, positions, self.build_layer_attentions(table), self._answer_hook, run_layer=run_layer
        )
        return self.decoder.compute_logits(states[:, 0])

    def build_layer_attentions(self, table: Tensor) -> Sequence[Attend]:
        context = gather_context_indices(table, self.cache_indices)
        return [GatherAttention(keys, values, *context) for keys, values in self.cache]

    def _make_hook(self, answer_mask: Tensor | bool) -> LayerHook:
        steering = self._steering
        return steering.make_hook(self.decoder.device, answer_mask) if steering else lambda depth, states: states
