"""Plain PyTorch attention over examples packed as a prefix tree: a token attends to itself and its ancestors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emkit_shared.forward.decoder import attend_with_mask
from emkit_shared.forward.packing import Pack

_QUERY_CHUNK_SIZE = 256


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    # Copy without blocking, because a blocking copy would wait for all queued GPU work.
    return torch.from_numpy(array).to(device, non_blocking=True)


class GatheredAttention:
    """Computes attention over a packed prefix tree without Triton. Each query chunk reads only its unmasked keys."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._chunks = []
        ends, positions = to_device(pack.ends, device), to_device(pack.positions, device)
        for start in range(0, len(pack.ids), _QUERY_CHUNK_SIZE):
            stop = min(start + _QUERY_CHUNK_SIZE, len(pack.ids))
            keys = to_device(np.flatnonzero(pack.ends[:stop] > start), device)
            queries = torch.arange(start, stop, device=device)[:, None]
            self._chunks.append((keys, (keys <= queries) & (queries < ends[keys]), positions[queries], positions[keys]))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        outputs = []
        for chunk, (keys, mask, q_pos, k_pos) in zip(query.split(_QUERY_CHUNK_SIZE, 2), self._chunks, strict=True):
            visible = mask & (q_pos - k_pos < window) if window else mask
            keys_and_values = key.index_select(2, keys), value.index_select(2, keys)
            outputs.append(attend_with_mask(chunk, *keys_and_values, visible, scale, softcap, sinks))
        return torch.cat(outputs, 1)
