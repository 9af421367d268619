"""Allocate a KV cache index to each token of each sequence. Prompts with a common prefix share those indices."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from emkit_shared.forward.packing import count_common_prefix

# The number of sequence slots, and of KV cache entries, reserved (at index 0) for the dummy rows that pad a batch.
SCRATCH = 1


class PrefixMatch(NamedTuple):
    """The longest cached prefix of a new prompt: the slot (id) of the sequence that holds it, and its length."""

    slot: int
    length: int


class KvAllocator:
    def __init__(self, slot_count: int, token_count: int, max_length: int) -> None:
        # `cache_indices[slot, position]` is a token's index in the KV cache. Each running sequence has one slot.
        self.cache_indices = np.zeros((SCRATCH + slot_count, max_length), np.int32)
        self.free_count = token_count
        self._free_slots = list(range(slot_count, 0, -1))
        self._free_indices = np.arange(token_count, 0, -1, dtype=np.int32)
        self._reference_counts = np.zeros(SCRATCH + token_count, np.int32)
        self._prompts: dict[int, bytes] = {}
        # (prompt, slot) pairs, kept sorted so that binary search finds the longest common prefix with a new prompt.
        self._sorted_prompts: list[tuple[bytes, int]] = []

    def match_prefix(self, prompt: bytes) -> PrefixMatch:
        """Return the longest already cached prefix of `prompt`, which is token ids encoded as int64 bytes."""
        index, ids = bisect_left(self._sorted_prompts, (prompt,)), np.frombuffer(prompt, np.int64)
        adjacent = self._sorted_prompts[max(index - 1, 0) : index + 1]
        if adjacent and adjacent[-1][0] == prompt:
            return PrefixMatch(adjacent[-1][1], len(ids))
        lengths = {slot: count_common_prefix(ids, np.frombuffer(entry, np.int64)) for entry, slot in adjacent}
        return PrefixMatch(*max(lengths.items(), key=lambda item: item[1], default=(0, 0)))

    def add(self, prompt: bytes, match: PrefixMatch, length: int) -> int:
        """Allocate cache indices for a new `length`-token sequence, reusing those of `match`. Return its slot (id)."""
        slot, shared = self._free_slots.pop(), self.cache_indices[match.slot, : match.length]
        self._reference_counts[shared] += 1
        self.cache_indices[slot, : match.length] = shared
        self.cache_indices[slot, match.length : length] = self._allocate(length - match.length)
        self._prompts[slot] = prompt
        insort(self._sorted_prompts, (prompt, slot))
        return slot

    def extend(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Append a cache index to each sequence in `slots`, at its position in `lengths`. Return the new indices."""
        self.cache_indices[slots, lengths] = allocated = self._allocate(len(slots))
        return allocated

    def remove(self, slot: int, length: int) -> None:
        indices = self.cache_indices[slot, :length]
        self._reference_counts[indices] -= 1
        freed = indices[self._reference_counts[indices] == 0]
        self._free_indices[self.free_count : self.free_count + len(freed)] = freed[::-1]
        self.free_count += len(freed)
        del self._sorted_prompts[bisect_left(self._sorted_prompts, (self._prompts.pop(slot), slot))]
        self._free_slots.append(slot)

    def _allocate(self, count: int) -> np.ndarray:
        assert count <= self.free_count
        self.free_count -= count
        allocated = self._free_indices[self.free_count : self.free_count + count][::-1].copy()
        self._reference_counts[allocated] = 1
        return allocated
