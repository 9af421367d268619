"""`prefix quantize`: replaces each soft prefix vector by a token, chosen by embedding distance or by the loss."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from math import ceil

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from emkit_prefix.hard.options import QuantizeSettings
from emkit_prefix.hard.progress import RESULT_FIELDS, Progress, PromptOptimizer
from emkit_prefix.hard.round_trip import Tokens
from emkit_prefix.hard.scoring import insert_prompts, interleave_rankings
from emkit_prefix.hard.successive_halving import ScoredPrompt
from emkit_prefix.hard.task import Task
from emkit_prefix.hard.trainer import HardPrefixTrainer, Request
from emkit_prefix.options import RECIPES, TrainSettings
from emkit_prefix.train import build_schedule
from emkit_prefix.vectors import compute_embedding_rms, embed_tokens
from emkit_shared.chat.rendering import make_soft_token_ids
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.train.loop import DivergenceError, TrainingLoop
from emkit_shared.train.output import OutputDirectory
from emkit_shared.train.parallel import TrainableState

# How many nearest tokens to rank per position. Lower-ranked tokens are fallbacks if re-encoding changes better ones.
_RANKED_TOKENS = 1024
_EMBEDDING_CHUNK_SIZE = 8192


def quantize_prefix(request: Request, settings: QuantizeSettings) -> ConditionRecord:
    origin = request.read_prefix()
    if origin is None or (vectors := origin.vectors) is None:
        raise UserError(f"{request.prefix} is text already. To improve on it, use `prefix search --prefix`.")
    if settings.method == "nearest" and request.scoring.fluency:
        raise UserError("--method nearest does not use the loss. Leave out --fluency.")
    params = {"method": settings.method, "k": len(vectors), "metric": settings.metric}
    steps = ceil(len(vectors) / settings.positions) if settings.method == "guided" else 0
    with OutputDirectory(request.job.out) as output:
        trainer = HardPrefixTrainer(request, origin, output)
        return trainer.run(lambda task: Projection(task, settings, vectors), asdict(settings), params, steps)


@dataclass
class Projection(PromptOptimizer):
    """Converts soft vectors to their nearest tokens. --method guided then improves the tokens from left to right.

    Each guided step finalises the next --positions tokens, and retrains the vectors to their right. Candidate prompts
    are scored as tokens only, because soft vectors would compensate for a useless token.
    """

    task: Task
    settings: QuantizeSettings
    soft_prefix: Tensor

    def iter_steps(self) -> Iterator[None]:
        task, settings, length = self.task, self.settings, len(self.soft_prefix)
        if not self.history:
            tokens = task.tokenizer.select_typeable(self._find_nearest(self.soft_prefix, settings.metric))
            row: Row = {"step": 0, "seconds": 0.0, "loss": None} | task.evaluate(tokens)
            self.progress = Progress(tokens, [row], self.soft_prefix)
            yield
        start_time = time.monotonic() - self.progress.seconds
        while settings.method == "guided" and (progress := self.progress).vectors is not None:
            # Each step uses one batch to select tokens, then --retune-steps batches to retrain the remaining vectors.
            batch_index = progress.step * (1 + settings.retune_steps)
            tokens, loss = self._select_tokens(progress.tokens, progress.vectors, batch_index)
            remaining = progress.vectors[settings.positions :]
            fixed = tokens[: length - len(remaining)]
            vectors = self._tune_vectors(fixed, remaining, batch_index + 1) if len(remaining) else None
            row = {"step": progress.step + 1, "seconds": round(time.monotonic() - start_time, 3), "loss": loss}
            if vectors is None:
                row |= task.evaluate(tokens)
            print_notice(f"Fixed {len(fixed)} of {length} tokens: {task.tokenizer.decode(fixed)}")
            self.progress = Progress(tokens, [*self.history, row], vectors)
            yield

    def compute_result(self) -> Row:
        target, scorer = self.task.target, self.task.scorer
        soft_examples = target.build_examples(target.heldout, target.make_soft_renderer(len(self.soft_prefix)))
        return {name: self.history[-1][name] for name in RESULT_FIELDS} | {
            "initial_heldout_loss": scorer.compute_mean_loss(soft_examples, self.soft_prefix.to(scorer.model.device)),
            "nearest_heldout_loss": self.history[0]["heldout_loss"],
        }

    def _select_tokens(self, tokens: Tokens, vectors: Tensor, batch_index: int) -> ScoredPrompt:
        """Return the lowest-loss candidate prompt for one guided step.

        A candidate replaces one of the next --positions tokens, or converts all `vectors` to their nearest tokens.
        """
        task, batch = self.task, self.task.get_batch(batch_index)
        first = len(tokens) - len(vectors)
        count = min(self.settings.positions, len(vectors))
        nearest = self._find_nearest(vectors, self.settings.metric)
        # Also try tokens whose embeddings point along (vector - current token): a vector rarely gets near a new token.
        current = embed_tokens(task.scorer.model, list(tokens[first : first + count])).cpu()
        directional = self._find_nearest(vectors[:count] - current, "cosine")
        by_gradient = task.scorer.propose_tokens(tokens, batch, _RANKED_TOKENS)[first:]
        candidates = [task.tokenizer.select_typeable(nearest, tokens[:first])]
        for offset in range(count):
            ranking = interleave_rankings(nearest[offset], directional[offset], by_gradient[offset])
            proposals = ((first + offset, token) for token in ranking)
            candidates += islice(task.apply_swaps(tokens, proposals), ceil(task.settings.candidates / count))
        return task.select_best(tokens, [prompt for prompt in dict.fromkeys(candidates) if prompt != tokens], batch)

    def _tune_vectors(self, fixed: Tokens, vectors: Tensor, batch_index: int) -> Tensor:
        scorer = self.task.scorer
        mixed = (*fixed, *make_soft_token_ids(len(vectors)))
        trainable = vectors.to(scorer.model.device, copy=True).requires_grad_()
        try:
            TrainingLoop(
                TrainableState(scorer.objective, {"prefix": trainable}, trainable),
                build_schedule(TrainSettings(steps=self.settings.retune_steps).with_defaults("adamw")),
                RECIPES["adamw"].relative_lr * compute_embedding_rms(scorer.model),
                lambda step: insert_prompts(self.task.get_batch(batch_index + step), [mixed]),
            ).run()
        except DivergenceError as error:
            raise UserError("The loss is not finite while retuning. Try --dtype float32.") from error
        return trainable.detach().cpu()

    def _find_nearest(self, vectors: Tensor, metric: str) -> list[list[int]]:
        """Return, for each of `vectors`, the nearest token ids in `tokenizer.vocabulary`, nearest first."""
        scorer, vocabulary = self.task.scorer, self.task.tokenizer.vocabulary
        similarities = []
        vectors = vectors.to(scorer.model.device)
        for ids in np.array_split(vocabulary, ceil(len(vocabulary) / _EMBEDDING_CHUNK_SIZE)):
            rows = embed_tokens(scorer.model, ids.tolist())
            similarities.append(vectors @ F.normalize(rows).T if metric == "cosine" else -torch.cdist(vectors, rows))
        return scorer.get_top_tokens(torch.cat(similarities, 1), _RANKED_TOKENS)
