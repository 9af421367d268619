"""Compute each answer token's log-probability, and its KL(reference || condition), where --against is the reference."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emkit_shared.conditions.condition import Condition
from emkit_shared.conditions.steering import register_layer_hooks
from emkit_shared.forward.attention import to_device
from emkit_shared.forward.objective import compute_cross_entropy, compute_kl_divergence
from emkit_shared.forward.packing import Example
from emkit_shared.forward.runners import PackedRunner, Runner, make_runner
from emkit_shared.forward.teacher_forcing.steering import build_steered_batch, mark_answer_tokens

# The most tokens to compute logits for at once. The uncompiled KL allocates several float32 copies of the logits.
_MAX_LOGIT_ROWS = 1024


class PendingScores(NamedTuple):
    """Per-token scores that the GPU may still be computing."""

    # The examples' original indices, in the order in which their scores appear in `values`.
    order: list[int]
    lengths: list[int]
    # Shaped (answer tokens, 2). The columns are the log-probability and the KL.
    values: Tensor

    def fetch(self) -> list[np.ndarray]:
        """Wait for `values`, and return one array for each example, in the examples' original order."""
        parts = np.split(self.values.cpu().numpy().astype(np.float64), np.cumsum(self.lengths)[:-1])
        return [parts[index] for index in np.argsort(self.order)]


class Scorer:
    def __init__(self, model: Any, max_length: int, compiled: bool, reference: Condition | None, copy_model: bool):
        """`reference` is the --against condition. If `copy_model` is true, it runs on a weight-sharing model copy."""
        self.model, self._reference = model, reference
        reference_model = _copy_modules(model) if copy_model else model
        if reference and reference.adapter:
            reference.adapter.attach(reference_model)
        self._runner = make_runner(model, max_length, compiled)
        self._reference_runner = make_runner(reference_model, max_length, compiled) if copy_model else self._runner

    @torch.no_grad()
    def launch(self, examples: Sequence[Example], condition: Condition) -> PendingScores:
        """Start scoring `examples` under `condition`, whose adapter must already be attached.

        An example also gets a KL if it has a `teacher_context`: its prompt ids under the reference condition.
        """
        with_kl = [index for index, example in enumerate(examples) if example.teacher_context is not None]
        without_kl = [index for index, example in enumerate(examples) if example.teacher_context is None]

        def run_examples() -> PendingScores:
            order, values = [], [torch.zeros(0, 2, device=self.model.device)]
            for indices in filter(None, (with_kl, without_kl)):
                for group in self._runner.split([mark_answer_tokens(examples[index]) for index in indices]):
                    group_indices = [indices[index] for index in group]
                    values += self._score_tokens([examples[index] for index in group_indices], condition)
                    order += group_indices
            return PendingScores(order, [len(examples[index].answer) for index in order], torch.cat(values))

        return self._runner.budget.retry_on_oom(run_examples)

    def _score_tokens(self, examples: list[Example], condition: Condition) -> list[Tensor]:
        chunk_size = min(self._runner.budget.logit_rows, _MAX_LOGIT_ROWS)
        tokens = to_device(np.concatenate([example.answer for example in examples], dtype=np.int64), self.model.device)
        states = _compute_answer_states(self._runner, examples, condition)
        reference_examples = [
            Example(item.teacher_context, item.answer) for item in examples if item.teacher_context is not None
        ]
        reference_states = None
        if self._reference and reference_examples:
            reference_states = _compute_answer_states(self._reference_runner, reference_examples, self._reference)
        values = []
        for start in range(0, len(tokens), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits, targets = self._runner.compute_logits(states[chunk]), tokens[chunk, None]
            losses, _ = compute_cross_entropy(logits, targets, torch.ones_like(targets), with_gradient=False)
            kl = torch.zeros_like(losses)
            if reference_states is not None:
                reference_logits = self._reference_runner.compute_logits(reference_states[chunk])
                kl, _ = compute_kl_divergence(logits, reference_logits, with_gradient=False)
            values.append(torch.stack([-losses, kl], 1))
        return values


def _compute_answer_states(runner: Runner, examples: list[Example], condition: Condition) -> Tensor:
    """Return the final hidden state that predicts each answer token, with `condition`'s prefix and steering applied."""
    batch, hook = build_steered_batch(runner, list(map(mark_answer_tokens, examples)), condition.steering)
    if isinstance(runner, PackedRunner):
        states = runner.compute_hidden_states(batch, condition.vectors, hook)
        return states.index_select(0, to_device(batch.sources, states.device))
    with register_layer_hooks(runner.model, hook) if condition.steering else nullcontext():
        return runner.compute_answer_states(examples, condition.vectors)


def _copy_modules(model: Any) -> Any:
    """Return a copy of `model`'s modules that shares its tensors, so that it can hold a different adapter."""
    return deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
