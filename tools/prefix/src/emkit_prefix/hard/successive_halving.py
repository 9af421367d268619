"""Successive halving: score all candidate prompts on a few answer tokens, then only the best ones on more.

A prompt matters most for an answer's first tokens, since later tokens are predictable from the answer itself. A round
therefore scores the first tokens of many answers instead of a few complete answers.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from emkit_prefix.hard.round_trip import Tokens
from emkit_prefix.hard.scoring import Batch, Scorer, group_by_question
from emkit_shared.forward.objective import count_targets

# Each round divides the number of candidates by this factor, and multiplies the number of answer tokens by it.
REDUCTION_FACTOR = 4
MAX_ROUNDS = 3
MIN_SURVIVORS = 2
MIN_ANSWER_TOKENS = 6
# The final ranking also includes prompts that combine the best 2, 4 and 8 single-token replacements.
MERGED_SWAP_COUNTS = (2, 4, 8)


class ScoredPrompt(NamedTuple):
    tokens: Tokens
    # The loss on the whole batch, in nats per token, without the fluency penalty.
    loss: float


def select_best(
    scorer: Scorer, current: Tokens, candidates: Sequence[Tokens], batch: Batch, max_rounds: int
) -> ScoredPrompt:
    """Return the lowest-loss prompt among `current`, `candidates`, and prompts that merge several candidates' edits."""
    survivors, improving = prune_candidates(scorer, current, candidates, batch, max_rounds)
    return rank_prompts(scorer, [current, *survivors, *_merge_swaps(scorer, current, improving)], batch)[0]


def prune_candidates(
    scorer: Scorer, current: Tokens, candidates: Sequence[Tokens], batch: Batch, max_rounds: int
) -> tuple[list[Tokens], list[Tokens]]:
    """Return (candidates left after all pruning rounds, those that beat `current` in the last round), best first."""
    prompts = [current, *candidates]
    penalties = scorer.compute_penalties(prompts)
    totals, token_count = np.zeros(len(prompts)), 0
    improving: list[Tokens] = []
    for subset in _iter_round_batches(batch, len(candidates), max_rounds):
        totals += scorer.sum_losses(prompts, subset)
        token_count += count_targets(subset)
        scores = totals / token_count + penalties
        order = 1 + np.argsort(scores[1:], kind="stable")
        improving = [prompts[index] for index in order if scores[index] < scores[0]]
        selected = [0, *order[: ceil(len(order) / REDUCTION_FACTOR)]]
        prompts = [prompts[index] for index in selected]
        penalties, totals = penalties[selected], totals[selected]
    return prompts[1:], improving


def rank_prompts(scorer: Scorer, prompts: Sequence[Tokens], batch: Batch) -> list[ScoredPrompt]:
    """Return `prompts` stably sorted by their loss on the whole `batch` plus their fluency penalty."""
    losses = scorer.sum_losses(prompts, batch) / count_targets(batch)
    order = np.argsort(losses + scorer.compute_penalties(prompts), kind="stable")
    return [ScoredPrompt(prompts[index], float(losses[index])) for index in order]


def _iter_round_batches(batch: Batch, candidate_count: int, max_rounds: int) -> Iterator[Batch]:
    """Yield one subset of `batch` per pruning round. Each has more answer tokens, and starts at the next question."""
    round_count = sum(candidate_count >= MIN_SURVIVORS * REDUCTION_FACTOR**power for power in range(1, max_rounds + 1))
    # Sort short questions first: every candidate reprocesses the question, and early rounds have the most candidates.
    questions = sorted(group_by_question(batch), key=lambda answers: len(answers[0].context))
    upcoming = cycle(questions)
    for remaining_rounds in range(round_count, 0, -1):
        share = REDUCTION_FACTOR**-remaining_rounds
        subset = [example for answers in islice(upcoming, ceil(len(questions) * sqrt(share))) for example in answers]
        answer_length = max(ceil(share * count_targets(batch) / len(subset)), MIN_ANSWER_TOKENS)
        yield [example._replace(answer=example.answer[:answer_length]) for example in subset]


def _merge_swaps(scorer: Scorer, current: Tokens, improving: Sequence[Tokens]) -> Iterator[Tokens]:
    """Yield copies of `current` with the token edits of several `improving` prompts, as their gains mostly add up."""
    original = merged = np.array(current)
    swap_count = 0
    for candidate in map(np.array, improving):
        changed = candidate != original
        combined = np.where(changed, candidate, merged)
        if (changed & (merged != original)).any() or not scorer.tokenizer.is_typeable(tuple(combined.tolist())):
            continue
        merged = combined
        swap_count += 1
        if swap_count in MERGED_SWAP_COUNTS:
            yield tuple(merged.tolist())
