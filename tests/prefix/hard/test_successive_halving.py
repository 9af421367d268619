"""Tests of candidate pruning. The fake scorer's loss is a sum of fixed effects, one per (position, token) pair."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from emkit_prefix.hard.round_trip import swap_token
from emkit_prefix.hard.successive_halving import select_best
from emkit_shared.forward.objective import count_targets
from emkit_shared.forward.packing import Example

START = (0,) * 20
CONTEXTS = [np.zeros(30 + index) for index in range(4)]
BATCH = [Example(context, np.zeros(64)) for context in CONTEXTS for _ in range(8)]


class AdditiveScorer:
    def __init__(self, seed, is_typeable=lambda tokens: True, min_effect=-1):
        self.effects = np.random.default_rng(seed).uniform(min_effect, 1, (len(START), 600))
        self.effects[:, 0] = 0
        self.tokenizer, self.scored_tokens = SimpleNamespace(is_typeable=is_typeable), 0

    def compute_loss(self, tokens):
        return self.effects[range(len(tokens)), tokens].sum()

    def sum_losses(self, candidates, batch):
        self.scored_tokens += len(candidates) * count_targets(batch)
        return np.array([self.compute_loss(tokens) * count_targets(batch) for tokens in candidates])

    def compute_penalties(self, candidates):
        return np.zeros(len(candidates))


def make_swaps(count):
    return [swap_token(START, index % len(START), 1 + index) for index in range(count)]


@given(st.integers(0, 99), st.integers(0, 130))
def test_prompt_selected_with_pruning_has_no_higher_loss_than_with_exhaustive_scoring(seed, count):
    scorer, candidates = AdditiveScorer(seed), make_swaps(count)
    best = min([START, *candidates], key=scorer.compute_loss)
    assert select_best(scorer, START, candidates, BATCH, max_rounds=0).tokens == best
    result = select_best(scorer, START, candidates, BATCH, max_rounds=3)
    assert np.isclose(result.loss, scorer.compute_loss(result.tokens))
    assert scorer.compute_loss(result.tokens) <= scorer.compute_loss(best)


def test_pruning_scores_under_a_tenth_as_many_tokens_as_exhaustive_scoring():
    scorer = AdditiveScorer(0)
    result = select_best(scorer, START, make_swaps(512), BATCH, max_rounds=3)
    assert scorer.scored_tokens < 512 * count_targets(BATCH) / 10
    assert np.count_nonzero(result.tokens) == 8


def test_pruning_ranks_candidates_by_loss_summed_over_all_rounds_so_far():
    class InconsistentScorer(AdditiveScorer):
        """A scorer under which `prompts[0]` wins the first round by a wide margin, and narrowly loses later rounds."""

        def sum_losses(self, candidates, batch):
            is_later_round = self.scored_tokens and count_targets(batch) < count_targets(BATCH)
            target_loss = -1 if not is_later_round else 0.01
            self.scored_tokens += 1
            return np.array([target_loss * (tokens == prompts[0]) * count_targets(batch) for tokens in candidates])

    prompts = make_swaps(128)
    assert select_best(InconsistentScorer(0), START, prompts, BATCH, max_rounds=3).tokens == prompts[0]


def test_token_replacements_are_not_combined_if_reencoding_would_change_the_combined_prompt():
    scorer = AdditiveScorer(0, is_typeable=lambda tokens: np.count_nonzero(tokens) < 4)
    assert np.count_nonzero(select_best(scorer, START, make_swaps(512), BATCH, max_rounds=3).tokens) == 2


def test_current_prompt_is_selected_when_every_token_replacement_raises_the_loss():
    assert select_best(AdditiveScorer(0, min_effect=0.1), START, make_swaps(64), BATCH, max_rounds=3).tokens == START
