"""Continuous batching over a KV cache that is allocated token by token.

A prompt is prefilled without its last token, so that an ordinary decode step samples the first answer token. Cache
space is not reserved up to the token limit. If the cache fills, the newest sequences are preempted and resumed later.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from emkit_sample.backend import Request, TokenCompletion
from emkit_sample.engine.kv_allocator import SCRATCH, KvAllocator
from emkit_sample.engine.sizing import Capacity
from emkit_sample.stops import StopCriteria
from emkit_shared.model.soft_targets import TopLogprobs

# Columns of `Scheduler.table`, which has one row per running sequence. SLOT identifies the sequence. The next step's
# input is the token id TOKEN, at sequence position POSITION, and its key and value are stored at CACHE_INDEX. GENERATED
# is the number of answer tokens so far, and LIMIT is their maximum.
TOKEN, SLOT, POSITION, CACHE_INDEX, GENERATED, LIMIT = range(6)
COLUMN_COUNT = 6
# Add sequences to the batch only in groups of at least this fraction of its size, since each prefill has a fixed cost.
_MIN_ADMISSION_SHARE = 1 / 16
# Before any token is generated, answers are assumed to use this share of their token limit.
_INITIAL_LENGTH_SHARE = 1 / 3
# The minimum free KV cache space, in tokens, to reserve per running answer, even one already longer than estimated.
_MIN_RESERVED_TOKENS = 16


class SequenceState(NamedTuple):
    output_index: int
    request: Request
    key: np.uint64
    # The prompt's ids except the last, as int64 bytes: the part whose KV cache other sequences can share.
    shareable_ids: bytes
    # The tokens generated so far, if the sequence was evicted from the batch to free KV cache space.
    preempted: TokenCompletion = TokenCompletion([])


class Prefill(NamedTuple):
    """The input of one prefill pass, which fills the KV cache for the sequences that are joining the batch."""

    slots: np.ndarray
    # For each sequence in `slots`, the KV cache index of each of its tokens.
    cache_indices: np.ndarray
    # For each sequence that needs prefilling, the KV cache indices of all its tokens, including those already cached.
    sequences: list[np.ndarray]
    # The KV cache index and the token id of each token to prefill.
    new_cache_indices: list[int]
    new_ids: list[int]
    # Whether each token to prefill is at or after the prompt's last token, which is where steering applies.
    answer_mask: list[bool]


class Scheduler:
    def __init__(self, requests: Iterable[Request], capacity: Capacity, stops: StopCriteria) -> None:
        self._unread = _iter_sequences(requests)
        self._waiting: deque[SequenceState] = deque()
        self._capacity, self._stops = capacity, stops
        self._end_ids = np.array(sorted(stops.end_ids))
        self._cache = KvAllocator(capacity.rows, capacity.cache_tokens, capacity.max_sequence_length)
        # The sampled token ids, indexed by KV cache index. `_top_logprobs` is indexed the same way.
        self._token_ids = np.empty(SCRATCH + capacity.cache_tokens, np.int64)
        self._top_logprobs: TopLogprobs | None = None
        # `_running` is keyed by sequence slot, and `_finished` by the answer's position in the output.
        self._running: dict[int, SequenceState] = {}
        self._finished: dict[int, TokenCompletion] = {}
        self._released_count = self._generated_count = 0
        self.table = np.empty((0, COLUMN_COUNT), np.int64)
        self.keys = np.empty(0, np.uint64)

    def schedule(self, prefill: Callable[[Prefill], None]) -> bool:
        """Evict or add sequences so that the next step fits the KV cache. Return False once all have finished."""
        while self._cache.free_count < len(self.table):
            newest = self.table[-1].tolist()
            self._waiting.appendleft(self._running[newest[SLOT]]._replace(preempted=self._remove_sequence(newest)))
            self.table, self.keys = self.table[:-1], self.keys[:-1]
        finished_count = self._released_count + len(self._finished)
        # Estimate the mean answer length. Include running answers' tokens, because short answers finish first.
        mean_length = self._generated_count / finished_count if finished_count else np.inf
        self._admit(prefill, self._capacity.rows, lambda limit: np.minimum(limit, mean_length))
        if not self._generated_count:
            self._admit(prefill, self._capacity.efficient_rows, lambda limit: limit * _INITIAL_LENGTH_SHARE)
        self.table[:, CACHE_INDEX] = self._cache.extend(self.table[:, SLOT], self.table[:, POSITION])
        return bool(len(self.table))

    def record(self, tokens: np.ndarray, top_logprobs: TopLogprobs | None) -> None:
        """Append each running sequence's new token, and remove the sequences that are now finished."""
        table, indices = self.table, self.table[:, CACHE_INDEX]
        self._token_ids[indices] = table[:, TOKEN] = tokens
        if top_logprobs:
            if self._top_logprobs is None:
                shape = (len(self._token_ids), top_logprobs.ids.shape[1])
                self._top_logprobs = TopLogprobs(np.empty(shape, np.int32), np.empty(shape, np.float16))
            self._top_logprobs.ids[indices], self._top_logprobs.logprobs[indices] = top_logprobs
        table[:, [POSITION, GENERATED]] += 1
        self._generated_count += len(table)
        is_finished = np.isin(tokens, self._end_ids) | (table[:, GENERATED] == table[:, LIMIT])
        if self._stops.strings:
            is_finished |= [self._stops.is_stop_string_complete(self._get_answer_ids(row)) for row in table.tolist()]
        if is_finished.any():
            for row in table[is_finished].tolist():
                output_index = self._running[row[SLOT]].output_index
                self._finished[output_index] = self._remove_sequence(row)
            self.table, self.keys = table[~is_finished], self.keys[~is_finished]

    def pop_completions(self) -> Iterator[TokenCompletion]:
        """Yield finished completions in output order, up to the first unfinished one."""
        while self._released_count in self._finished:
            self._released_count += 1
            yield self._finished.pop(self._released_count - 1)

    def _admit(self, prefill: Callable[[Prefill], None], max_rows: int, estimate_length: Callable) -> None:
        """Start waiting sequences while the cache has room for all answers to reach their estimated lengths."""

        def estimate_growth(limit: np.ndarray | int, length: np.ndarray | int) -> np.ndarray:
            return np.minimum(np.maximum(estimate_length(limit) - length, _MIN_RESERVED_TOKENS), limit - length)

        min_count = self._fill_waiting(1 + int(len(self.table) * _MIN_ADMISSION_SHARE))
        if not min_count or len(self.table) + min_count > max_rows:
            return
        reserved = estimate_growth(self.table[:, LIMIT], self.table[:, GENERATED]).sum()
        required = reserved + min_count * estimate_growth(self._waiting[0].request.max_tokens, 0)
        if self._running and required > self._cache.free_count:
            return
        rows: list[list[int]] = []
        prefill_counts: list[int] = []
        while len(self._running) < max_rows and self._fill_waiting(1):
            sequence = self._waiting[0]
            prompt, limit, answer_ids = sequence.request.prompt.ids, sequence.request.max_tokens, sequence.preempted.ids
            match = self._cache.match_prefix(sequence.shareable_ids)
            position = len(prompt) + len(answer_ids) - 1
            reserved += estimate_growth(limit, len(answer_ids))
            if self._running and reserved + position - match.length > self._cache.free_count:
                break
            slot = self._cache.add(sequence.shareable_ids, match, position)
            self._running[slot] = self._waiting.popleft()
            rows.append([(answer_ids or prompt)[-1], slot, position, 0, len(answer_ids), limit])
            prefill_counts.append(position - match.length)
        if rows:
            self._start(prefill, rows, prefill_counts)

    def _start(self, prefill: Callable[[Prefill], None], rows: list[list[int]], prefill_counts: list[int]) -> None:
        table = np.array(rows)
        slots = table[:, SLOT]
        batch = Prefill(slots, self._cache.cache_indices[slots, : table[:, POSITION].max()], [], [], [], [])
        sequences = [self._running[row[SLOT]] for row in rows]
        for sequence, indices, row, length in zip(sequences, batch.cache_indices, rows, prefill_counts, strict=True):
            if length:
                prompt, computed = sequence.request.prompt.ids, slice(row[POSITION] - length, row[POSITION])
                batch.sequences.append(indices[: row[POSITION]])
                batch.new_cache_indices.extend(indices[computed].tolist())
                batch.new_ids.extend([*prompt, *sequence.preempted.ids][computed])
                batch.answer_mask.extend([False] * (length - row[GENERATED]) + [True] * row[GENERATED])
        prefill(batch)
        self.table = np.concatenate([self.table, table])
        self.keys = np.concatenate([self.keys, [sequence.key for sequence in sequences]])

    def _fill_waiting(self, target_count: int) -> int:
        """Queue requests until `target_count` sequences are waiting. Return that count, or less if requests run out."""
        self._waiting.extend(islice(self._unread, max(target_count - len(self._waiting), 0)))
        return min(target_count, len(self._waiting))

    def _get_generated_indices(self, row: list[int]) -> np.ndarray:
        """Return the KV cache indices of the tokens that `row`'s sequence generated since it last joined the batch."""
        length = row[GENERATED] - len(self._running[row[SLOT]].preempted.ids)
        return self._cache.cache_indices[row[SLOT], row[POSITION] - length : row[POSITION]]

    def _get_answer_ids(self, row: list[int]) -> list[int]:
        return self._running[row[SLOT]].preempted.ids + self._token_ids[self._get_generated_indices(row)].tolist()

    def _remove_sequence(self, row: list[int]) -> TokenCompletion:
        ids, indices = self._get_answer_ids(row), self._get_generated_indices(row)
        top_logprobs = self._top_logprobs and TopLogprobs(*(part[indices] for part in self._top_logprobs))
        if top_logprobs and (previous := self._running[row[SLOT]].preempted.top_logprobs):
            top_logprobs = TopLogprobs(*map(np.concatenate, zip(previous, top_logprobs, strict=True)))
        del self._running[row[SLOT]]
        self._cache.remove(row[SLOT], row[POSITION])
        return TokenCompletion(ids, top_logprobs)


def _iter_sequences(requests: Iterable[Request]) -> Iterator[SequenceState]:
    output_indices = count()
    for request in requests:
        shareable_ids = np.array(request.prompt.ids[:-1], np.int64).tobytes()
        yield from (SequenceState(next(output_indices), request, key, shareable_ids) for key in request.keys)
