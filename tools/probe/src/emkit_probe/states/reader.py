"""Reads the hidden states of a batch of answers. To save memory, each layer's output is mean-pooled immediately."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from emkit_shared.conditions.steering import Steering
from emkit_shared.forward.attention import to_device
from emkit_shared.forward.packing import Example, Indices
from emkit_shared.forward.runners import make_runner
from emkit_shared.forward.teacher_forcing.steering import build_steered_batch, mark_answer_tokens

POSITIONS = ("prompt", "answer")


def make_example(prompt: Indices, answer: Sequence[int]) -> Example:
    """Return an example that selects the hidden states of the last prompt token and of every answer token.

    Only positions that predict a next token can be selected, so a dummy token is appended to `answer`.
    """
    return mark_answer_tokens(Example(prompt, [*answer, 0]))


class StateReader:
    def __init__(self, model: Any, max_length: int, compiled: bool) -> None:
        self.model, self._runner = model, make_runner(model, max_length, compiled)
        config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.shape = (len(POSITIONS), config.num_hidden_layers + 1, config.hidden_size)

    @torch.no_grad()
    def read(self, examples: Sequence[Example], vectors: Tensor | None, steering: Steering | None) -> Tensor:
        """Return, for each example, the hidden state of the last prompt token and the mean over the answer's tokens.

        The tensor is float32, shaped (examples, 2, layers + 1, hidden). An empty answer's mean is zero. As in
        transformers' `hidden_states`, the last layer's state is taken after the final norm.
        """
        pooled = torch.empty(len(examples), *self.shape, device=self.device)

        def read_groups() -> Tensor:
            for group in self._runner.split(examples):
                states = self._read_batch([examples[index] for index in group], vectors, steering)
                pooled[to_device(np.array(group), self.device)] = states
            return pooled

        return self._runner.budget.retry_on_oom(read_groups)

    def _read_batch(self, examples: list[Example], vectors: Tensor | None, steering: Steering | None) -> Tensor:
        runner, last_depth = self._runner, self.shape[1] - 1
        batch, steer = build_steered_batch(runner, examples, steering)
        sizes = np.ravel([(1, len(example.answer) - 1) for example in examples])
        token_indices, offsets = to_device(batch.sources, self.device), to_device(np.cumsum(sizes) - sizes, self.device)
        pooled = torch.empty(len(examples), *self.shape, device=self.device)

        def store_means(depth: int, states: Tensor) -> None:
            means = F.embedding_bag(token_indices, states.flatten(0, -2).float(), offsets, mode="mean")
            pooled[:, :, depth] = means.unflatten(0, pooled.shape[:2])

        def steer_and_pool(depth: int, states: Tensor) -> Tensor:
            states = steer(depth, states)
            if depth < last_depth:
                store_means(depth, states)
            return states

        store_means(last_depth, runner.compute_normed_states(batch, vectors, steer_and_pool))
        return pooled
