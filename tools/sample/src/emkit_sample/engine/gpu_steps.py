"""Decode steps on a GPU, with Triton kernels, one CUDA graph per batch size, and optionally compiled layers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emkit_sample.engine.kernel import KernelAttention, compute_shared_lengths
from emkit_sample.engine.nucleus import PROPOSAL_COUNT, UNDECIDED, UNIFORM_COUNT, Nucleus
from emkit_sample.engine.scheduler import COLUMN_COUNT
from emkit_sample.engine.sizing import Capacity
from emkit_sample.engine.steps import StepRunner
from emkit_shared.conditions.steering import Steering
from emkit_shared.forward.decoder import Attend, run_layer
from emkit_shared.forward.gpu_support import can_capture_layers
from emkit_shared.forward.graphs import GraphPool
from emkit_shared.forward.runners import PackedRunner

_MIN_ROWS = 32


class GpuStepRunner(StepRunner):
    def __init__(
        self, runner: PackedRunner, nucleus: Nucleus, capacity: Capacity, steering: Steering | None, compiled: bool
    ) -> None:
        super().__init__(runner, nucleus, capacity, steering)
        decoder = self.decoder
        self._uses_graphs = can_capture_layers(decoder.model)
        self._compiled = compiled and self._uses_graphs
        self._max_rows = _round_up(capacity.rows, _MIN_ROWS)
        self._table = torch.zeros(self._max_rows, COLUMN_COUNT, dtype=torch.int64, device=decoder.device)
        self._uniforms = torch.zeros(self._max_rows, UNIFORM_COUNT, device=decoder.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool: GraphPool | None = None
        self._logits = torch.empty(
            self._max_rows, decoder.config.vocab_size, dtype=decoder.dtype, device=decoder.device
        )

    def start(self, table: np.ndarray, uniforms: np.ndarray) -> None:
        self._rows = len(table)
        size = min(_pad_batch_size(self._rows), self._max_rows)
        padded = np.zeros((size, COLUMN_COUNT), np.int64)
        padded[: self._rows] = table
        self._table[:size].copy_(torch.from_numpy(padded), non_blocking=True)
        self._uniforms[: self._rows].copy_(torch.from_numpy(uniforms), non_blocking=True)
        if size in self._graphs:
            graph, self._tokens = self._graphs[size]
            graph.replay()
            return
        # Run the first step at each batch size eagerly, so that all kernels compile before CUDA graph capture.
        self._tokens = self._step(size)
        if self._uses_graphs:
            self._pool = self._pool or GraphPool()
            self._graphs[size] = self._pool.capture(lambda: self._step(size))

    def finish(self) -> np.ndarray:
        proposed = self._tokens[: self._rows]
        tokens = proposed.cpu().numpy()
        if (tokens == UNDECIDED).any():
            return self.nucleus.resolve_undecided(proposed, self._logits, self._uniforms, PROPOSAL_COUNT).cpu().numpy()
        return tokens

    def build_layer_attentions(self, table: Tensor) -> Sequence[Attend]:
        lengths = compute_shared_lengths(table, self.cache_indices[:, : self.capacity.max_prompt_length])
        return [KernelAttention(keys, values, table, self.cache_indices, lengths) for keys, values in self.cache]

    def _step(self, size: int) -> Tensor:
        logits, uniforms = self._logits[:size], self._uniforms[:size, : 2 * PROPOSAL_COUNT]
        # Copy the logits into one shared buffer, so that each CUDA graph does not keep its own logits allocated.
        logits.copy_(
            self.compute_logits(self._table[:size], _compile_dynamic_batch(run_layer) if self._compiled else run_layer)
        )
        return self.nucleus.propose(logits, uniforms)


def _pad_batch_size(rows: int) -> int:
    """Round the batch size up, so fewer CUDA graphs are needed. Up to 128 rows, padding adds almost no time."""
    return _MIN_ROWS if rows <= _MIN_ROWS else _round_up(rows, 128)


def _round_up(rows: int, multiple: int) -> int:
    return -(-rows // multiple) * multiple


@cache
def _compile_dynamic_batch(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function` with dynamic batch and cache dimensions, and all other dimensions static."""
    compiled = torch.compile(function, dynamic=None)

    def call_compiled(*arguments: Any) -> Tensor:
        for argument in arguments:
            if isinstance(argument, KernelAttention):
                torch._dynamo.maybe_mark_dynamic(argument.cache_indices, 1)
            for tensor in argument if isinstance(argument, tuple) else [argument]:
                if isinstance(tensor, Tensor):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments)

    return call_compiled
