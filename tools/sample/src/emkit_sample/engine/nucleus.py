"""Exact top-p sampling by rejection, which rarely needs a sort.

The nucleus is the shortest list of tokens, by descending probability and then by id, whose mass reaches top-p. A token
proposed from the full distribution and accepted only if it is in the nucleus has exactly the nucleus distribution.
The few rows whose proposals are all rejected are sampled by sorting, which gives the same distribution.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from emkit_shared.model.soft_targets import TopLogprobs
from emkit_shared.pipe.errors import UserError

PROPOSAL_COUNT = 4
# Uniform random numbers per sampled token: two per rejection-sampling attempt, and two for the sorting fallback.
UNIFORM_COUNT = 2 * PROPOSAL_COUNT + 2
UNDECIDED = -1
# Logits are converted to float32 in chunks of this many rows, to limit memory.
CHUNK_ROWS = 256
BLOCK = 512
# `compute_top_logprobs` sorts only this many of the likeliest tokens. If more lie within top-p, it uses top-p itself as
# their total probability, which is accurate to 0.1%.
_MAX_RANKED_TOKENS = 1024


@dataclass(frozen=True)
class Nucleus:
    temperature: float
    top_p: float
    # The number of tokens per row that `compute_top_logprobs` returns.
    logprobs: int | None = None

    def sample(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Sample one token per row of `logits`, using the random numbers in `uniforms` (rows, UNIFORM_COUNT)."""
        return self.resolve_undecided(self.propose(logits, uniforms[:, :2]), logits, uniforms, 1)

    def propose(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Return each row's first sampled candidate within top-p, or UNDECIDED if none is. It needs no GPU sync."""
        if self.temperature == 0:
            return torch.where(logits.amax(-1).isfinite(), logits.argmax(-1), UNDECIDED)
        tokens, log_total = self._sample_untruncated(logits, uniforms)
        in_nucleus = log_total.isfinite().expand_as(tokens)
        if self.top_p < 1:
            in_nucleus = in_nucleus & (self.compute_preceding_mass(logits, tokens, log_total) < self.top_p)
        selected = torch.full_like(tokens[:, 0], UNDECIDED)
        for proposal in reversed(range(tokens.shape[1])):
            selected = torch.where(in_nucleus[:, proposal], tokens[:, proposal], selected)
        return selected

    def resolve_undecided(self, tokens: Tensor, logits: Tensor, uniforms: Tensor, proposals_made: int) -> Tensor:
        """Return `tokens` with each UNDECIDED entry replaced, by more rejection sampling or else by sorting the logits.

        `proposals_made` is the number of candidates already tried per row. It does not affect which token is sampled.
        """
        rows = (tokens == UNDECIDED).nonzero()[:, 0]
        if not len(rows):
            return tokens
        if len(rows) > CHUNK_ROWS:
            chunks = (tensor[: len(tokens)].split(CHUNK_ROWS) for tensor in (tokens, logits, uniforms))
            return torch.cat(list(map(partial(self.resolve_undecided, proposals_made=proposals_made), *chunks)))
        logits, uniforms = logits[rows], uniforms[rows]
        if proposals_made < PROPOSAL_COUNT:
            proposed = self.propose(logits, uniforms[:, 2 * proposals_made : 2 * proposals_made + 2])
            return tokens.index_put((rows,), self.resolve_undecided(proposed, logits, uniforms, proposals_made + 1))
        if not (logits.amax(-1).float() / (self.temperature or 1)).isfinite().all():
            raise UserError("The model's logits are not finite. Check the adapter, prefix, --coef and --temperature.")
        parts = zip(logits.split(32), uniforms[:, -2:].split(32), strict=True)
        return tokens.index_put((rows,), torch.cat([self._sample_by_sorting(*part) for part in parts]))

    def compute_top_logprobs(self, logits: Tensor) -> TopLogprobs:
        """Return each row's most probable tokens, with their log-probabilities after temperature and top-p."""
        ids, logprobs = zip(*map(self._rank_chunk, logits.split(CHUNK_ROWS)), strict=True)
        return TopLogprobs(torch.cat(ids).int().cpu().numpy(), torch.cat(logprobs).half().cpu().numpy())

    def compute_block_log_weights(self, logits: Tensor) -> Tensor:
        """Return the logsumexp of `logits` / temperature over each block of BLOCK token ids, as (rows, blocks)."""
        padding = -logits.shape[1] % BLOCK
        padded = F.pad(logits, (0, padding), value=-torch.inf) if padding else logits
        return (padded.view(len(logits), -1, BLOCK).float() / self.temperature).logsumexp(-1)

    def compute_preceding_mass(self, logits: Tensor, tokens: Tensor, log_total: Tensor) -> Tensor:
        """For each candidate in `tokens`, return the total probability of the likelier tokens (ties: lower ids)."""
        all_logits, token_logits = logits[:, None, :], logits.gather(1, tokens)[:, :, None]
        lower_id = torch.arange(logits.shape[1], device=logits.device) < tokens[:, :, None]
        precedes = (all_logits > token_logits) | ((all_logits == token_logits) & lower_id)
        probabilities = (all_logits.float() / self.temperature - log_total[:, :, None]).exp()
        return torch.where(precedes, probabilities, 0).sum(-1)

    def _rank_chunk(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        top_ids = logits.topk(min(_MAX_RANKED_TOKENS, logits.shape[1]), sorted=False).indices.sort().values
        ids = top_ids.gather(1, logits.gather(1, top_ids).argsort(dim=-1, descending=True, stable=True))
        probabilities = (logits.float() / self.temperature).softmax(-1).gather(1, ids)
        probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        mass = probabilities.sum(-1, keepdim=True).clamp(min=self.top_p)
        return ids[:, : self.logprobs], (probabilities[:, : self.logprobs] / mass).log()

    def _sample_by_sorting(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        sorted_logits, order = logits.float().sort(dim=-1, descending=True, stable=True)
        probabilities = (sorted_logits / self.temperature).softmax(-1)
        outside_nucleus = probabilities.cumsum(-1) - probabilities >= self.top_p
        ranks, _ = self._sample_untruncated(sorted_logits.masked_fill(outside_nucleus, -torch.inf), uniforms)
        return order.gather(1, ranks)[:, 0]

    def _sample_untruncated(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Sample one token per two random numbers in `uniforms`, ignoring top-p. Return (tokens, each row's logsumexp).

        It samples a block of ids, then an id in it: one cumsum over the vocabulary is slow, and imprecise in float32.
        """
        log_weights, last_id = self.compute_block_log_weights(logits), logits.shape[1] - 1
        block_start = _sample_categorical(log_weights[:, None, :], uniforms[:, 0::2]) * BLOCK
        ids = block_start[:, :, None] + torch.arange(BLOCK, device=logits.device)
        block_logits = logits.gather(1, ids.clamp(max=last_id).flatten(1)).view_as(ids).float() / self.temperature
        offsets = _sample_categorical(block_logits.masked_fill(ids > last_id, -torch.inf), uniforms[:, 1::2])
        return (block_start + offsets).clamp(max=last_id), log_weights.logsumexp(-1, keepdim=True)


def _sample_categorical(log_weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = (log_weights - log_weights.amax(-1, keepdim=True)).exp().cumsum(-1)
    return (cumulative[..., :-1] <= uniforms[..., None] * cumulative[..., -1:]).sum(-1)
