"""Runs the layers' forward and backward passes as CUDA graphs, captured for a few padded micro-batch sizes.

This avoids the overhead of launching kernels individually, which dominates unless the model and batch are large.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, cast

import torch
from torch import Tensor

from emkit_shared.forward.decoder import Attend
from emkit_shared.forward.graphs import GraphPool
from emkit_shared.forward.kernel_attention import KernelAttention

# Maps (embeddings, positions, attention per layer) to the last layer's hidden states.
Layers = Callable[[Tensor, Tensor, Sequence[Attend]], Tensor]
_LAUNCH_SECONDS = 3e-3  # Time to launch or capture one layer's kernels on an H100. An adapter doubles it.
_TOKEN_SECONDS = 1e-7  # One layer's run time per token, excluding the part that scales with its parameter count.
_PARAMETER_SECONDS = 8e-15  # One layer's additional run time per token and parameter.
# The largest CUDA graph is sized at this multiple of the current token count, so that larger micro-batches also fit.
_HEADROOM = 1.25


class GraphedPass:
    """Runs forward and backward CUDA graphs for one token count. Weights need preallocated, fixed `grad` tensors."""

    def __init__(
        self, pool: GraphPool, layers: Layers, states: Tensor, positions: Tensor, attends: Sequence[Attend]
    ) -> None:
        self.states, self.positions = states.detach().clone().requires_grad_(), positions.clone()
        static = {id(attend): cast(KernelAttention, attend).allocate_buffers() for attend in _drop_repeats(attends)}
        self.tables = list(static.values())
        self.d_output = torch.empty_like(states)
        by_layer = [static[id(attend)] for attend in attends]
        self.forward, output = pool.capture(lambda: layers(self.states, self.positions, by_layer))
        self.backward, _ = pool.capture(lambda: output.backward(self.d_output))
        self.output = output.detach()

    def __call__(self, states: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        self.positions.copy_(positions)
        for tables, attend in zip(self.tables, _drop_repeats(attends), strict=True):
            tables.fill(cast(KernelAttention, attend))
        return _Replay.apply(states, self)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, graphed: GraphedPass) -> Tensor:
        context.graphed = graphed
        graphed.states.detach().copy_(states)
        graphed.forward.replay()
        return graphed.output.detach()

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor, None]:
        context.graphed.d_output.copy_(d_output)
        context.graphed.backward.replay()
        return context.graphed.states.grad.clone(), None


class GraphedLayers:
    """Runs `layers` eagerly or through CUDA graphs. Each forward pass must be followed by its backward pass."""

    def __init__(self, layers: Layers, layer_parameters: int, adapted: bool, block: int) -> None:
        self._layers, self._block = layers, block
        # The token count at which a layer's run time equals its launch overhead.
        self._launch_tokens = _LAUNCH_SECONDS * (1 + adapted) / (_TOKEN_SECONDS + _PARAMETER_SECONDS * layer_parameters)
        self.release()

    def release(self) -> None:
        """Discard all CUDA graphs and return to eager execution. Call this after an out-of-memory error."""
        self.has_run = self._uses_graphs = False
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._pool: GraphPool | None = None
        self._passes: dict[int, GraphedPass] = {}
        # Counts padding tokens since the last CUDA graph capture, to decide when a smaller graph is worth capturing.
        self._padding_tokens = 0

    @property
    def max_graph_tokens(self) -> int:
        """The token count of the largest CUDA graph, which determines how much activation memory is reserved."""
        return max(self._passes, default=0)

    def choose_padded_size(self, tokens: int, capacity: int) -> int:
        """Return the length to which a micro-batch of `tokens` tokens is padded, so that it fits a CUDA graph.

        Reuse an existing graph's length until the accumulated padding costs more time than capturing a new graph.
        """
        # Enable CUDA graphs once launch overhead exceeds run time. Keep them on, as they reserve the activation memory.
        self._uses_graphs |= self.has_run and tokens < self._launch_tokens
        if not self._uses_graphs:
            return tokens
        if tokens > self.max_graph_tokens:
            # Discard all CUDA graphs before capturing a larger one, which could not reuse their memory blocks.
            self._drop_graphs()
            return max(tokens, min(ceil(tokens * _HEADROOM / self._block) * self._block, capacity))
        size = min(size for size in self._passes if size >= tokens)
        self._padding_tokens += size - tokens
        if self._padding_tokens < self._launch_tokens:
            return size
        self._padding_tokens = 0
        return tokens

    def __call__(self, states: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        if not self._uses_graphs:
            # Record that an eager pass has compiled and autotuned the kernels, as CUDA graph capture requires.
            self.has_run = True
            return self._layers(states, positions, attends)
        if (size := states.shape[1]) not in self._passes:
            self._pool = self._pool or GraphPool()
            self._passes[size] = GraphedPass(self._pool, self._layers, states, positions, attends)
        return self._passes[size](states, positions, attends)


def _drop_repeats(attends: Sequence[Attend]) -> list[Attend]:
    return list({id(attend): attend for attend in attends}.values())
