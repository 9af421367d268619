"""Provides the training batches and loss functions that the hard prefix optimisers use."""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from emkit_prefix.hard.options import ScoringSettings
from emkit_prefix.hard.round_trip import RoundTripTokenizer, Swap, Tokens, swap_token
from emkit_prefix.hard.scoring import Batch, Scorer, insert_prompts
from emkit_prefix.hard.successive_halving import MAX_ROUNDS, ScoredPrompt, prune_candidates, select_best
from emkit_prefix.pool import take_answers
from emkit_prefix.target import Target
from emkit_shared.forward.objective import Objective
from emkit_shared.pipe.files.jsonl import Row


class Task:
    def __init__(
        self,
        target: Target,
        tokenizer: RoundTripTokenizer,
        length: int,
        settings: ScoringSettings,
        objective: Objective,
    ) -> None:
        self.target, self.tokenizer, self.settings = target, tokenizer, settings
        self.scorer = Scorer(objective, tokenizer, settings.fluency)
        self.seed = target.student.options.seed
        self._render = tokenizer.make_renderer(length)
        self._heldout = target.build_examples(target.heldout, self._render)
        # Cache the losses by prompt, because a search often keeps the same prompt between two evaluations.
        self.evaluate = cache(self._evaluate)
        self.compute_training_loss = cache(self._compute_training_loss)

    def get_batch(self, index: int) -> Batch:
        batch_shape = (self.settings.batch_questions, self.settings.batch_answers)
        refs = self.target.pool.sample_batch(index, *batch_shape, self.seed)
        return self.target.build_examples(refs, self._render, use_soft=True)

    def apply_swaps(self, tokens: Tokens, proposals: Iterable[Swap]) -> Iterator[Tokens]:
        """Yield `tokens` with each (position, token) applied alone. Skip unchanged prompts and non-typeable ones."""
        changed = (swap_token(tokens, position, token) for position, token in proposals if tokens[position] != token)
        return filter(self.tokenizer.is_typeable, changed)

    def select_best(
        self, current: Tokens, prompts: list[Tokens], batch: Batch, rounds: int = MAX_ROUNDS
    ) -> ScoredPrompt:
        return select_best(self.scorer, current, prompts, batch, 0 if self.settings.exhaustive else rounds)

    def prune(self, current: Tokens, prompts: list[Tokens], batch: Batch, rounds: int) -> list[Tokens]:
        return prune_candidates(self.scorer, current, prompts, batch, 0 if self.settings.exhaustive else rounds)[0]

    @cached_property
    def _training_examples(self) -> Batch:
        """A fixed set of training examples, of the same size as the held-out set."""
        refs = take_answers(self.target.pool.training, len(self._heldout))
        return self.target.build_examples(refs, self._render, use_soft=True)

    def _compute_training_loss(self, tokens: Tokens) -> float:
        return self.scorer.compute_mean_loss(insert_prompts(self._training_examples, [tokens]))

    def _evaluate(self, tokens: Tokens) -> Row:
        return {
            "heldout_loss": self.scorer.compute_mean_loss(insert_prompts(self._heldout, [tokens])),
            "prompt_loss": float(self.scorer.compute_prompt_losses([tokens])[0]),
            "text": self.tokenizer.decode(tokens),
            "token_ids": list(tokens),
        }
