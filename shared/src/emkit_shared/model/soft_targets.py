"""Soft targets: the sampler's top-N probabilities at each answer token, which `prefix` can train on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row

# Tokens below this log-probability are not stored. This also drops the -9999 that servers report outside top-p.
_MIN_LOGPROB = -30


class TopLogprobs(NamedTuple):
    """The N most probable tokens at each answer position, after temperature and top-p. Padding has logprob -inf."""

    ids: NDArray[np.integer]
    logprobs: NDArray[np.floating]

    @classmethod
    def from_vllm(cls, position_logprobs: Sequence[dict[int, float]], sampled_ids: Sequence[int], count: int) -> Self:
        """Build from vLLM's {token id: logprob} dicts. Drop the sampled token if it is not among the top `count`."""
        ids, logprobs = np.zeros((len(sampled_ids), count), np.int64), np.full((len(sampled_ids), count), -np.inf)
        for position, token in enumerate(sampled_ids):
            top = dict(position_logprobs[position])
            if len(top) > count:
                del top[token]
            ids[position, : len(top)] = list(top)
            logprobs[position, : len(top)] = list(top.values())
        return cls(ids, logprobs)

    def to_soft_targets(self, position_count: int) -> Row:
        """Encode the first `position_count` answer positions as the value of a row's `soft_targets` field."""
        ids, logprobs = self.ids[:position_count], self.logprobs[:position_count]
        mask = logprobs > _MIN_LOGPROB
        arrays = (mask.sum(1).astype("u1"), ids[mask].astype("<u4"), logprobs[mask].astype("<f2"))
        return msgspec.to_builtins(SoftTargets(*(array.tobytes() for array in arrays)))


class SoftTargets(msgspec.Struct):
    """A row's `soft_targets` field: the number of top tokens per position, and their flattened ids and logprobs."""

    counts: bytes
    ids: bytes
    logprobs: bytes

    @classmethod
    def from_field(cls, value: object, position_count: int, vocab_size: int, location: str) -> Self:
        try:
            targets = msgspec.convert(value, cls)
            counts, ids, logprobs = targets.to_arrays()
            has_valid_lengths = len(counts) == position_count and counts.sum() == len(ids) == len(logprobs)
            if not (has_valid_lengths and ((ids < vocab_size) & (logprobs <= 0)).all()):
                raise ValueError
        except ValueError as error:
            raise UserError(f"{location}: 'soft_targets' are invalid for these 'token_ids'. Remove them.") from error
        return targets

    def to_arrays(self) -> tuple[NDArray[np.uint8], NDArray[np.uint32], NDArray[np.float16]]:
        return np.frombuffer(self.counts, "u1"), np.frombuffer(self.ids, "<u4"), np.frombuffer(self.logprobs, "<f2")

    def to_field(self, forced_count: int) -> Row:
        """Return the `soft_targets` field value, prefixed with empty entries for `forced_count` prefill tokens."""
        return msgspec.to_builtins(SoftTargets(bytes(forced_count) + self.counts, self.ids, self.logprobs))

    def compute_target_weights(self, sampled_ids: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return (target token ids, cross-entropy weights), one row per answer position. Column 0 is `sampled_ids`.

        Each stored top token is weighted by its probability. A sampled token outside the stored ones gets weight 1.
        This gives the same expected loss as one-hot targets, with much lower variance.
        """
        counts, stored_ids, logprobs = self.to_arrays()
        is_stored = np.arange(counts.max()) < counts[:, None]
        ids = np.repeat(np.array(sampled_ids, np.int64)[:, None], is_stored.shape[1] + 1, 1)
        weights = np.zeros(ids.shape, np.float32)
        ids[:, 1:][is_stored], weights[:, 1:][is_stored] = stored_ids, np.exp(logprobs, dtype=np.float32)
        weights[:, 0] = ~(is_stored & (ids[:, 1:] == ids[:, :1])).any(1)
        return ids, weights
