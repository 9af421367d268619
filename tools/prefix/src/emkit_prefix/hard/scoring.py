"""Computes the loss of candidate hard prefixes. Negative token ids in a batch are placeholders for the prefix."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emkit_prefix.hard.round_trip import RoundTripTokenizer, Swap, Tokens
from emkit_prefix.vectors import embed_tokens
from emkit_shared.forward.objective import Objective, count_targets
from emkit_shared.forward.packing import Example
from emkit_shared.pipe.errors import UserError

Batch = Sequence[Example]
Losses = NDArray[np.float64]


def group_by_question(batch: Batch) -> list[list[Example]]:
    return [list(answers) for _, answers in groupby(batch, lambda example: id(example.context))]


def insert_prompts(batch: Batch, candidates: Sequence[Tokens]) -> list[Example]:
    """Return `batch` repeated once per candidate, with the candidate's tokens in place of the prefix placeholders."""
    frames = []
    for answers in group_by_question(batch):
        context = np.asarray(answers[0].context, np.int32)
        slots = np.flatnonzero(context < 0)
        frames.append((context[: slots[0]], context[slots[-1] + 1 :], answers))
    examples: list[Example] = []
    for tokens in map(np.array, candidates):
        for head, tail, answers in frames:
            context = np.concatenate([head, tokens, tail], dtype=np.int32)
            examples += [Example(context, *example[1:]) for example in answers]
    return examples


class Scorer:
    def __init__(self, objective: Objective, tokenizer: RoundTripTokenizer, fluency: float) -> None:
        self.objective, self.tokenizer, self.fluency = objective, tokenizer, fluency
        self.model: Any = objective.runner.model
        # The loss on the prompt's own tokens is always cross-entropy, even if `objective` is KL.
        self._cross_entropy = Objective(objective.runner)
        self._vocabulary = torch.from_numpy(tokenizer.vocabulary).to(self.model.device)

    def sum_losses(self, candidates: Sequence[Tokens], batch: Batch) -> Losses:
        """Return each candidate's loss, summed over the answer tokens of `batch`."""
        losses = _to_finite_array(self.objective.compute_losses(insert_prompts(batch, candidates)))
        return losses.reshape(len(candidates), -1).sum(1)

    def compute_mean_loss(self, examples: Batch, vectors: Tensor | None = None) -> float:
        return float(_to_finite_array(self.objective.compute_losses(examples, vectors)).sum() / count_targets(examples))

    def compute_prompt_losses(self, candidates: Sequence[Tokens]) -> Losses:
        """Return the frozen model's loss on each candidate's own tokens, in nats per token."""
        examples = [self._make_prompt_example(tokens) for tokens in candidates]
        return _to_finite_array(self._cross_entropy.compute_losses(examples)) / [len(tokens) for tokens in candidates]

    def compute_penalties(self, candidates: Sequence[Tokens]) -> Losses:
        return self.fluency * self.compute_prompt_losses(candidates) if self.fluency else np.zeros(len(candidates))

    def estimate_penalty_changes(self, tokens: Tokens, swaps: Sequence[Swap]) -> Losses:
        """Estimate the --fluency penalty's change for each (position, new token), ignoring later tokens' losses."""
        if not self.fluency:
            return np.zeros(len(swaps))
        logits = self._compute_prompt_logits(tokens)
        positions, new_tokens = np.array(swaps).T
        changes = logits[positions, np.take(tokens, positions)] - logits[positions, new_tokens]
        return self.fluency * _to_finite_array(changes) / len(tokens)

    def propose_tokens(self, tokens: Tokens, batch: Batch, count: int) -> list[list[int]]:
        """Return `count` replacement tokens per position, best first by the gradient of the loss on `batch`."""
        vectors = embed_tokens(self.model, list(tokens)).requires_grad_()
        _to_finite_array(self.objective.backward(batch, [vectors], vectors))
        assert vectors.grad is not None
        table = self.model.get_input_embeddings().weight
        gains = (-vectors.grad.to(table.dtype) @ table.T)[:, self._vocabulary]
        by_gradient = self.get_top_tokens(gains, count)
        if not self.fluency:
            return by_gradient
        # The gradient's top tokens are rarely fluent, so interleave them with tokens that the model finds likely.
        logits = self._compute_prompt_logits(tokens)[:, self._vocabulary]
        likely_ids = logits.topk(min(2 * count, logits.shape[1])).indices
        likely_gains = torch.full_like(gains, -torch.inf).scatter(1, likely_ids, gains.gather(1, likely_ids))
        pairs = zip(by_gradient, self.get_top_tokens(likely_gains, count), strict=True)
        return [interleave_rankings(*rankings)[:count] for rankings in pairs]

    def get_top_tokens(self, scores: Tensor, count: int) -> list[list[int]]:
        """Return the top `count` token ids per row of `scores`, whose columns follow `tokenizer.vocabulary`."""
        return self._vocabulary[scores.topk(min(count, scores.shape[1])).indices].tolist()

    @torch.no_grad()
    def _compute_prompt_logits(self, tokens: Tokens) -> Tensor:
        runner = self.objective.runner
        return runner.compute_logits(runner.compute_answer_states([self._make_prompt_example(tokens)], None)).float()

    def _make_prompt_example(self, tokens: Tokens) -> Example:
        # If no token precedes the prefix in the prompt, use the prefix's first token as context, which cannot be empty.
        return Example(self.tokenizer.shortest_head or tokens[:1], tokens)


def interleave_rankings(*rankings: Sequence[int]) -> list[int]:
    """Return the tokens of `rankings` in round-robin order, without duplicates."""
    return list(dict.fromkeys(token for tokens in zip(*rankings, strict=True) for token in tokens))


def _to_finite_array(losses: Tensor) -> Losses:
    values = losses.cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise UserError("The loss is not finite. Check the model's weights, or try --dtype float32.")
    return values
