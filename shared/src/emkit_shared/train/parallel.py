"""Data parallelism over the processes of `torchrun`.

The main process owns the optimiser. It broadcasts the `ModelSetup`, then each batch's examples and weights, and
receives the summed gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from emkit_shared.forward.objective import Objective
from emkit_shared.forward.packing import Example
from emkit_shared.model.distributed.process_group import ProcessGroup
from emkit_shared.model.distributed.sharding import join_pending_all_gathers
from emkit_shared.train.options import JobOptions
from emkit_shared.train.student import InputDefaults, ModelSetup, Student

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class TrainableState:
    objective: Objective
    # The float32 leaf tensors that are trained.
    weights: Weights
    # The soft prefix's embedding vectors (also in `weights`), or None when training an adapter.
    vectors: Tensor | None = None


class DataParallel(ProcessGroup):
    def compute_total_loss(self, state: TrainableState, examples: Sequence[Example], with_gradient: bool) -> Tensor:
        """On the main process, return the loss summed over all processes, and set each `grad` if `with_gradient`."""
        if self.size > 1:
            self.broadcast({"examples": [tuple(example) for example in examples], "with_gradient": with_gradient})
        return self._compute_local_loss(state, examples, with_gradient)

    def serve(self, options: JobOptions, load_state: Callable[[Student, ModelSetup], TrainableState]) -> None:
        """On a worker process, compute losses and gradients for the main process until it finishes."""
        if (message := self.receive()) is not None:
            setup = msgspec.convert(message, ModelSetup)
            state = load_state(Student(options, InputDefaults(setup.model)), setup)
            while (batch := self.receive()) is not None:
                examples = [Example(*fields) for fields in batch["examples"]]
                self._compute_local_loss(state, examples, batch["with_gradient"])

    def _compute_local_loss(self, state: TrainableState, examples: Sequence[Example], with_gradient: bool) -> Tensor:
        weights = list(state.weights.values())
        if self.size > 1:
            _run_collective([weight.detach() for weight in weights], dist.broadcast)
            examples = self._shard(examples)
        if with_gradient:
            loss = state.objective.backward(examples, weights, state.vectors).sum()
        else:
            loss = state.objective.compute_losses(examples, state.vectors).sum()
        if self.size > 1:
            join_pending_all_gathers()
            gradients = [weight.grad for weight in weights if with_gradient and weight.grad is not None]
            _run_collective([loss, *gradients], dist.reduce)
        return loss

    def _shard(self, examples: Sequence[Example]) -> list[Example]:
        """Return this rank's contiguous slice of `examples`, which keeps answers to the same question together."""
        lengths = np.array([example.length for example in examples])
        ranks = (lengths.cumsum() - lengths / 2) * self.size // lengths.sum()
        return [example for example, rank in zip(examples, ranks, strict=True) if rank == self.rank]


def _run_collective(tensors: list[Tensor], collective: Callable[..., Any]) -> None:
    """Apply `collective` (broadcast or reduce, rooted at rank 0) to `tensors` in place, in a single call."""
    flat = parameters_to_vector(tensors)
    collective(flat, 0)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
