"""Estimates micro-batch sizes from the model's shape and the free memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any

import psutil
import torch

from emkit_shared.forward.graphed_layers import GraphedLayers
from emkit_shared.model.distributed.sharding import estimate_all_gather_bytes
from emkit_shared.pipe.errors import UserError

# The memory budget on a CPU. It is fixed so that micro-batch sizes, and thus rounding, do not depend on system load.
CPU_BYTES = 2 * 2**30
# Upper limits on micro-batch size, by device type. Larger micro-batches do not increase throughput.
MAX_TOKENS = {"cpu": 2048, "cuda": 12288}
MAX_LOGIT_ROWS = {"cpu": 256, "cuda": 4096}
LOGITS_FRACTION = {"cpu": 1 / 6, "cuda": 1 / 10}
MIN_TOKENS = 256
MIN_BUDGET_FRACTION = 0.02
# Multiplies measured memory use, to allow for the CUDA allocator's block rounding and fragmentation.
_ALLOCATOR_OVERHEAD = 1.1


def get_free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`, including torch's cached blocks."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def get_experts_per_token(config: Any) -> int:
    """Return the number of experts that each token is routed to, or 0 for a dense model."""
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return top_k if isinstance(top_k, int) else 0


def get_mlp_width(config: Any) -> int:
    """Return the MLP's intermediate size, or for an MoE, that of a dense MLP with the same activation memory."""
    width = getattr(config, "intermediate_size", None)
    width = width if isinstance(width, int) else 4 * config.hidden_size
    top_k, expert_width = get_experts_per_token(config), getattr(config, "moe_intermediate_size", None) or width
    if not top_k or not isinstance(expert_width, int):
        return width
    # Add `hidden_size` per selected expert, because each receives its own copy of the token's hidden states.
    return width + top_k * (expert_width + config.hidden_size)


def count_activations_per_token(config: Any) -> int:
    """Estimate the activation elements per token in all layers, to predict how much time torch.compile saves."""
    return config.num_hidden_layers * (get_mlp_width(config) + 5 * config.hidden_size)


class MemoryBudget:
    """Limits micro-batch sizes to an estimated memory budget, which shrinks after an out-of-memory error."""

    def __init__(self, model: Any, compiled: bool, reserved_bytes: int = 0) -> None:
        config, self._device = model.config.get_text_config(), model.device
        hidden, self._layer_count = config.hidden_size, config.num_hidden_layers
        mlp_width = get_mlp_width(config)
        elements = 3 * mlp_width + 8 * hidden if compiled else 4 * mlp_width + 20 * hidden
        # Per token and layer, `_layer_bytes` is the peak memory and `_saved_bytes` the memory kept for backward.
        self._layer_bytes = self._saved_bytes = elements * model.dtype.itemsize
        self._logit_bytes = config.vocab_size * (8 if compiled else 24)
        # Bytes per token if the runner keeps all logits: the logits, a copy for the answer tokens, and their gradients.
        self._saved_logit_bytes = 6 * config.vocab_size * model.dtype.itemsize
        self._backend = "cuda" if self._device.type == "cuda" else "cpu"
        reserved_bytes += estimate_all_gather_bytes()
        self._bytes = 0.9 * (get_free_bytes(self._device) - reserved_bytes) if self._backend == "cuda" else CPU_BYTES
        self._fraction = 1.0
        self.graphs: GraphedLayers | None = None

    @property
    def logit_rows(self) -> int:
        rows = self._bytes * self._fraction * LOGITS_FRACTION[self._backend] / self._logit_bytes
        return min(max(int(rows), 32), MAX_LOGIT_ROWS[self._backend])

    def get_max_tokens(self, with_gradient: bool, with_logits: bool = False) -> int:
        """Return the token limit of a micro-batch. Set `with_logits` if the runner keeps every token's logits."""
        train_bytes = self._layer_count * self._saved_bytes + 2 * self._layer_bytes
        free = self._activation_bytes
        if self.graphs and not with_gradient:
            # Subtract the memory that CUDA graphs reserve, and lend the layers half of the memory budget for logits.
            free = max(free - self.graphs.max_graph_tokens * train_bytes, 0) + self.logit_rows * self._logit_bytes / 2
        per_token = (train_bytes if with_gradient else 3 * self._layer_bytes) + self._saved_logit_bytes * with_logits
        return min(max(int(free / per_token), MIN_TOKENS), int(MAX_TOKENS[self._backend] * self._fraction))

    def count_recomputed_layers(self, tokens: int) -> int:
        """Return how many layers need activation checkpointing for a micro-batch of `tokens` tokens to fit."""
        saved_layers = (self._activation_bytes / tokens - 2 * self._layer_bytes) / self._saved_bytes
        return min(max(ceil(self._layer_count - saved_layers), 0), self._layer_count)

    @contextmanager
    def measure_activations(self, tokens: int) -> Iterator[None]:
        """Measure the activation memory of the forward pass in the `with` body, and use it to refine the budget."""
        before = torch.cuda.memory_allocated(self._device)
        yield
        if not self.count_recomputed_layers(tokens):
            saved = _ALLOCATOR_OVERHEAD * (torch.cuda.memory_allocated(self._device) - before) / tokens
            # Clamp the measurement from below, because garbage collection during the pass can make it too low.
            self._saved_bytes = min(max(saved / self._layer_count, self._layer_bytes / 3), self._layer_bytes)

    def retry_on_oom[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`. After an out-of-memory error, reduce this budget and retry with smaller batches."""
        while self._fraction >= MIN_BUDGET_FRACTION:
            try:
                return function()
            except torch.OutOfMemoryError:
                self._fraction *= 0.7
                if self.graphs:
                    self.graphs.release()
        raise UserError(f"Not even one example fits the memory of {self._device}. Use shorter examples or free memory.")

    @property
    def _activation_bytes(self) -> float:
        return self._bytes * self._fraction - self.logit_rows * self._logit_bytes
