"""Cross-entropy or KL loss on answer tokens, computed in micro-batches that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emkit_shared.forward.attention import to_device
from emkit_shared.forward.packing import Example
from emkit_shared.forward.runners import Runner

# Returns a context manager inside which the runner's model acts as the teacher.
TeacherSwitch = Callable[[], AbstractContextManager[object]]
# The targets for one chunk of logits: (tokens, weights) for cross-entropy, or (teacher logits,) for KL.
Targets = tuple[Tensor, ...]
# The loss of each row of logits, and the gradient with respect to the logits if `with_gradient` was set.
LossResult = tuple[Tensor, Tensor | None]


def compute_cross_entropy(logits: Tensor, tokens: Tensor, weights: Tensor, with_gradient: bool) -> LossResult:
    """Return (cross-entropy of each row of `logits`, its gradient or None) for target `tokens` with `weights`.

    A row may repeat a target. The gradient is computed without autograd, to avoid float32 copies of the logits.
    """
    max_logits = logits.amax(-1, keepdim=True).float()
    exps = (logits - max_logits).exp_()
    exp_sum = exps.sum(-1, keepdim=True)
    logprobs = logits.gather(-1, tokens) - max_logits - exp_sum.log()
    losses = -(weights * logprobs).sum(-1)
    if not with_gradient:
        return losses, None
    weight_sum = weights.sum(-1, keepdim=True)
    target_weights = ((tokens[:, :, None] == tokens[:, None, :]) * weights[:, None, :]).sum(-1)
    # Subtract in float32 before casting to the logits' dtype, as probability and target weight nearly cancel.
    gradient = (logprobs.exp() * weight_sum - target_weights).to(logits.dtype)
    return losses, torch.mul(exps, weight_sum / exp_sum, out=torch.empty_like(logits)).scatter_(-1, tokens, gradient)


def compute_kl_divergence(logits: Tensor, teacher_logits: Tensor, with_gradient: bool) -> LossResult:
    """Return (KL(teacher || student) for each row of `logits`, its gradient if `with_gradient` or else None)."""
    student, teacher = logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    teacher_probs = teacher.exp()
    losses = (teacher_probs * (teacher - student)).sum(-1)
    return losses, (student.exp() - teacher_probs).to(logits.dtype) if with_gradient else None


def count_targets(examples: Sequence[Example]) -> int:
    return sum(len(example.answer) for example in examples)


def build_weighted_targets(examples: Sequence[Example]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return (target ids, weights), each with one row per answer token. Column 0 holds the answer token itself."""
    answer_ids = np.concatenate([example.answer for example in examples], dtype=np.int64)
    width = max(len(example.soft_targets[0][0]) if example.soft_targets else 1 for example in examples)
    tokens = np.repeat(answer_ids[:, None], width, 1)
    weights = np.zeros(tokens.shape, np.float32)
    weights[:, 0] = 1
    start = 0
    for example in examples:
        length = len(example.answer)
        if example.soft_targets:
            soft_tokens, soft_weights = example.soft_targets
            region = np.s_[start : start + length, : len(soft_tokens[0])]
            tokens[region], weights[region] = soft_tokens[:length], soft_weights[:length]
        start += length
    return tokens, weights


def _zero_gradients(leaves: Sequence[Tensor]) -> None:
    """Zero the gradients in place, because a CUDA graph accumulates into the tensors that it was captured with."""
    for tensor in leaves:
        if tensor.grad is None:
            tensor.grad = torch.empty_like(tensor)
    if leaves:
        torch._foreach_zero_([tensor.grad for tensor in leaves])  # type: ignore[misc]


class Objective:
    """Computes per-example losses in nats, summed over answer tokens. Divide by `count_targets` for the mean."""

    def __init__(self, runner: Runner, teacher: TeacherSwitch | None = None) -> None:
        self.runner, self.teacher = runner, teacher
        self._device = runner.model.device
        self._eager_loss: Callable[..., LossResult] = compute_kl_divergence if teacher else compute_cross_entropy
        self._loss: Callable[..., LossResult] = self._eager_loss
        if runner.compiled:
            self._loss = torch.compile(self._eager_loss, fullgraph=True)

    def compute_losses(self, examples: Sequence[Example], vectors: Tensor | None = None) -> Tensor:
        """Return each example's loss, without computing gradients."""
        with torch.no_grad():
            return self._run_batches(examples, vectors, [])

    def backward(self, examples: Sequence[Example], leaves: Sequence[Tensor], vectors: Tensor | None = None) -> Tensor:
        """Return each example's loss, and set `grad` of each tensor in `leaves` to the gradient of the total loss."""
        # Run the backward pass on this thread: autograd's worker thread has no CUDA context yet, and would warn.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return self._run_batches(examples, vectors, leaves)

    def _run_batches(self, examples: Sequence[Example], vectors: Tensor | None, leaves: Sequence[Tensor]) -> Tensor:
        def run_attempt() -> Tensor:
            _zero_gradients(leaves)
            losses = torch.zeros(len(examples), device=self._device)
            for group in self.runner.split(examples):
                example_indices = np.repeat(group, [len(examples[index].answer) for index in group])
                token_losses = self._compute_token_losses([examples[index] for index in group], vectors)
                losses.index_add_(0, to_device(example_indices, self._device), token_losses)
            return losses

        return self.runner.budget.retry_on_oom(run_attempt)

    def _compute_token_losses(self, examples: Sequence[Example], vectors: Tensor | None) -> Tensor:
        with_gradient = torch.is_grad_enabled()
        chunk_count = ceil(count_targets(examples) / self.runner.budget.logit_rows)
        targets = self._iter_targets(examples, chunk_count)
        states = self.runner.compute_answer_states(examples, vectors)
        losses: list[Tensor] = []
        gradients: list[Tensor] = []
        for chunk in states.detach().tensor_split(chunk_count):
            logits = self.runner.compute_logits(chunk.requires_grad_(with_gradient))
            loss, gradient = self._compute_chunk_loss(logits.detach(), next(targets), with_gradient)
            losses.append(loss)
            if with_gradient:
                gradients += torch.autograd.grad(logits, chunk, gradient)
            del logits, gradient
        if with_gradient:
            states.backward(torch.cat(gradients))
        return torch.cat(losses)

    def _compute_chunk_loss(self, logits: Tensor, targets: Targets, with_gradient: bool) -> LossResult:
        # Use the uncompiled loss for a single row, because torch.compile would recompile for a dimension of size 1.
        if not self.runner.compiled or len(logits) == 1:
            return self._eager_loss(logits, *targets, with_gradient)
        for tensor in (logits, *targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._loss(logits, *targets, with_gradient)

    def _iter_targets(self, examples: Sequence[Example], chunk_count: int) -> Iterator[Targets]:
        if self.teacher is None:
            tokens, weights = (np.array_split(array, chunk_count) for array in build_weighted_targets(examples))
            return (tuple(to_device(part, self._device) for part in pair) for pair in zip(tokens, weights, strict=True))
        teacher_examples = [
            example if example.teacher_context is None else Example(example.teacher_context, example.answer)
            for example in examples
        ]
        with torch.no_grad(), self.teacher():
            states = self.runner.compute_answer_states(teacher_examples, None)
        return map(self._compute_teacher_logits, states.tensor_split(chunk_count))

    def _compute_teacher_logits(self, states: Tensor) -> Targets:
        assert self.teacher
        with torch.no_grad(), self.teacher():
            return (self.runner.compute_logits(states),)
