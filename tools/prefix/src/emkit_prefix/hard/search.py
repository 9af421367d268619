"""`prefix search`: optimises a text prefix token by token, with greedy coordinate gradient (GCG; Zou et al. 2023)."""

from dataclasses import asdict
from functools import cached_property
from itertools import cycle, islice
from math import ceil

import numpy as np

from emkit_prefix.hard.first_order import SwapEstimator
from emkit_prefix.hard.local_search import LocalSearch
from emkit_prefix.hard.options import DEFAULT_INIT, DEFAULT_LENGTH, SearchSettings
from emkit_prefix.hard.progress import Progress
from emkit_prefix.hard.round_trip import RoundTripTokenizer, Tokens
from emkit_prefix.hard.successive_halving import MAX_ROUNDS, MIN_SURVIVORS, REDUCTION_FACTOR, ScoredPrompt
from emkit_prefix.hard.trainer import HardPrefixTrainer, Request
from emkit_prefix.options import RANDOM_INIT
from emkit_shared.forward.runners import PackedRunner
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.train.inputs.shuffling import make_permutation
from emkit_shared.train.output import OutputDirectory

# Keys that give `make_permutation` separate random streams, distinct from the streams that shuffle the pool.
_PROPOSAL_STREAM, _RANDOM_INIT_STREAM = 2**32, 2**32 + 1
# A step estimates the loss of (this number x --candidates) token replacements, then computes it exactly for the best.
_ESTIMATES_PER_CANDIDATE = 16


def search_prefix(request: Request, settings: SearchSettings) -> ConditionRecord:
    if request.prefix and settings.init is not None:
        raise UserError("Give --prefix or --init, not both.")
    origin = request.read_hard_prefix()
    explicit_text = origin.text if origin else (settings.init and " ".join(settings.init.split()))
    init = DEFAULT_INIT if explicit_text is None else explicit_text
    with OutputDirectory(request.job.out) as output:
        trainer = HardPrefixTrainer(request, origin, output)
        trainer.check_length(settings.length or 0)
        if settings.init == RANDOM_INIT:
            tokens = _sample_tokens(trainer.tokenizer, settings.length or DEFAULT_LENGTH, request.job.seed)
        else:
            tokens = fit_text(trainer.tokenizer, init, settings.length or (None if explicit_text else DEFAULT_LENGTH))
        params = {"method": "search", "k": len(tokens), "init": init}
        return trainer.run(lambda task: TokenSearch(task, settings, tokens), asdict(settings), params, settings.steps)


def fit_text(tokenizer: RoundTripTokenizer, text: str, length: int | None) -> Tokens:
    """Return the ids of `text`, truncated or repeated to `length`. Ids that re-encoding would change are replaced."""
    if not tokenizer.allows(text):
        raise UserError(
            "The initial text must be printable, composed (NFC), free of special tokens, not empty, "
            f"and ASCII under --ascii: {text[:60]!r}"
        )
    text_tokens = tokenizer.encode(text)
    length = length or len(text_tokens)
    if len(text_tokens) > length:
        print_notice(f"Truncated the initial text from {len(text_tokens):,} tokens to --length {length}.")
    repeat_tokens = tokenizer.encode(f"{text} {text}")[len(text_tokens) :] or text_tokens
    tokens = (*text_tokens, *islice(cycle(repeat_tokens), length))[:length]
    if not tokenizer.is_typeable(tokens):
        tokens = tokenizer.select_typeable([[token] for token in tokens])
        print_notice(f"Replaced tokens that cannot be typed, so the initial text is: {tokenizer.decode(tokens)}")
    return tokens


def _sample_tokens(tokenizer: RoundTripTokenizer, length: int, seed: int) -> Tokens:
    size = len(tokenizer.vocabulary)
    shuffled = cycle(tokenizer.vocabulary[make_permutation(size, seed, _RANDOM_INIT_STREAM)].tolist())
    return tokenizer.select_typeable([islice(shuffled, size) for _ in range(length)])


class TokenSearch(LocalSearch[SearchSettings]):
    def run_step(self, progress: Progress) -> tuple[ScoredPrompt, Row]:
        return self.optimize_prompt(progress.tokens, progress.step), {}

    def optimize_prompt(self, tokens: Tokens, step: int) -> ScoredPrompt:
        task = self.task
        batch, count = task.get_batch(step), task.settings.candidates
        rankings = task.scorer.propose_tokens(tokens, batch, self.settings.top_tokens)
        pairs = [(position, token) for position, ranking in enumerate(rankings) for token in ranking]
        shuffled = (pairs[index] for index in make_permutation(len(pairs), task.seed, _PROPOSAL_STREAM, step))
        if self._estimator is None:
            return task.select_best(tokens, list(islice(task.apply_swaps(tokens, shuffled), count)), batch)
        swaps = list(islice(shuffled, count * _ESTIMATES_PER_CANDIDATE))
        changes = self._estimator.estimate_changes(tokens, swaps, batch)
        changes += task.scorer.estimate_penalty_changes(tokens, swaps)
        ranked = task.apply_swaps(tokens, (swaps[index] for index in np.argsort(changes, kind="stable")))
        # Keep enough candidates for one pruning round: without a round, `select_best` cannot combine replacements.
        survivor_count = max(ceil(count / REDUCTION_FACTOR), min(count, MIN_SURVIVORS * REDUCTION_FACTOR))
        # Score on the next batch: these candidates were chosen on the current batch, so their loss there is biased low.
        return task.select_best(tokens, list(islice(ranked, survivor_count)), task.get_batch(step + 1), MAX_ROUNDS - 1)

    @cached_property
    def _estimator(self) -> SwapEstimator | None:
        objective = self.task.scorer.objective
        is_supported = isinstance(objective.runner, PackedRunner) and not self.task.settings.exhaustive
        return SwapEstimator(objective) if is_supported else None
