"""First-order estimates of how replacing one prefix token (a swap) changes a batch's loss.

A token affects later tokens only through its keys and values, so a swap costs one token's forward pass. The change in
each layer's attention output is exact (except for Gemma 2's logit cap), and only the path from there to the loss is
linearised. This ranks swaps better than the embedding gradient, which linearises the whole model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emkit_prefix.hard.attention_patching import Patches, attend_with_patches
from emkit_prefix.hard.round_trip import Swap, Tokens
from emkit_prefix.hard.scoring import Batch, Losses
from emkit_prefix.vectors import embed_tokens
from emkit_shared.forward.attention import to_device
from emkit_shared.forward.decoder import Attend
from emkit_shared.forward.objective import Objective, count_targets
from emkit_shared.forward.packing import Example, Pack
from emkit_shared.forward.runners import PackedRunner

# The memory limit for the replacement tokens' keys and values. More tokens than fit are processed in several passes.
_MAX_PATCH_BYTES = 2**29


class _HookedRunner(PackedRunner):
    """Runs the model uncompiled, with each layer's attention call routed through `hook`."""

    hook: Callable[..., Tensor]

    def build_layer_attention(self, packed: Pack) -> list[Attend]:
        attends = super().build_layer_attention(packed)
        return [partial(self.hook, layer, packed, attend) for layer, attend in enumerate(attends)]


class SwapEstimator:
    def __init__(self, objective: Objective) -> None:
        self._runner = _HookedRunner(objective.runner.model, compiled=False, reserved_bytes=_MAX_PATCH_BYTES)
        self._objective = Objective(self._runner, objective.teacher)

    def estimate_changes(self, tokens: Tokens, swaps: Sequence[Swap], batch: Batch) -> Losses:
        """Return the estimated change in loss per token on `batch` for each (position, new token) pair in `swaps`."""
        # Keep only the examples with the most common `head` (token ids before the prefix): estimates assume one head.
        heads = [tuple(takewhile(lambda token: token >= 0, example.context)) for example in batch]
        head = max(heads, key=heads.count)
        batch = [example for example, example_head in zip(batch, heads, strict=True) if example_head == head]
        size = ceil(_MAX_PATCH_BYTES / self._runner.decoder.kv_bytes_per_token)
        totals = []
        for start in range(0, len(swaps), size):
            patches = self._runner.budget.retry_on_oom(
                partial(self._compute_patches, head, tokens, swaps[start : start + size])
            )
            totals.append(self._sum_loss_changes(tokens, patches, batch))
            del patches, self._runner.hook
        return torch.cat(totals).cpu().numpy().astype(np.float64) / count_targets(batch)

    @torch.no_grad()
    def _compute_patches(self, head: Tokens, tokens: Tokens, swaps: Sequence[Swap]) -> list[Patches]:
        """Return each layer's key and value changes for `swaps`. `head` holds the ids before the prefix `tokens`."""
        runner, decoder = self._runner, self._runner.decoder
        unique, inverse = np.unique([position for position, _ in swaps], return_inverse=True)
        positions, position_indices = unique.tolist(), to_device(inverse, decoder.device)
        leaves = [*swaps, *((position, tokens[position]) for position in positions)]
        examples = [Example(np.array((*head, *tokens[:position], token)), [0]) for position, token in leaves]
        shapes = [(2, kv_heads, len(leaves), dim) for kv_heads, dim in decoder.kv_shapes]
        kv_by_layer = [torch.empty(shape, dtype=decoder.dtype, device=decoder.device) for shape in shapes]

        def store_kv(rows: Tensor, last: Tensor, layer: int, packed: Pack, attend: Attend, *qkv: Any) -> Tensor:
            kv_by_layer[layer][:, :, rows] = torch.cat(qkv[1:3])[:, :, last]
            return attend(*qkv)

        for group in runner.split(examples):
            packed = runner.pack([examples[index] for index in group])
            rows, last = (to_device(np.array(indices), decoder.device) for indices in (group, packed.sources))
            runner.hook = partial(store_kv, rows, last)
            runner.compute_hidden_states(packed, None)
        by_layer = [kv.split([len(swaps), len(positions)], 2) for kv in kv_by_layer]
        for new, old in by_layer:
            new -= old[:, :, position_indices]
        return [Patches(positions, position_indices, new[0], new[1], old[1]) for new, old in by_layer]

    def _sum_loss_changes(self, tokens: Tokens, patches: list[Patches], batch: Batch) -> Tensor:
        model = self._runner.model
        # A dummy tensor: autograd accumulates each swap's loss change, over layers and micro-batches, in `total.grad`.
        total = torch.zeros(len(patches[0].position_indices), device=model.device, requires_grad=True)

        def attend_patched(layer: int, packed: Pack, attend: Attend, *arguments: Any) -> Tensor:
            if not torch.is_grad_enabled():  # Only the teacher's forward pass (--objective kl) runs without gradients.
                return attend(*arguments)
            return attend_with_patches(patches[layer], total, packed, attend, *arguments)

        self._runner.hook = attend_patched
        self._objective.backward(batch, [total], embed_tokens(model, list(tokens)))
        assert total.grad is not None
        return total.grad
