"""Packs examples into one sequence: a prefix tree in depth-first order, which stores each shared prefix once.

The soft prefix and each question are thus computed once, without padding. Token k is an ancestor of token q exactly
when `k <= q < ends[k]`, which defines the attention mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int] | NDArray[np.integer]
Indices = NDArray[np.int64]


class Example(NamedTuple):
    """The non-empty token ids of a prompt (`context`) and its `answer`. Negative ids denote soft prefix vectors."""

    context: Ids
    answer: Ids
    # The teacher's prompt token ids for the KL loss, or None if they equal `context`.
    teacher_context: Ids | None = None
    # Optional (token ids, weights) to train on instead of one-hot targets. Each array has one row per answer token.
    soft_targets: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None

    @property
    def length(self) -> int:
        """The number of input tokens. The last answer token is only a target, so it is not counted."""
        return len(self.context) + len(self.answer) - 1

    def get_input_ids(self) -> Indices:
        return np.concatenate([self.context, self.answer], dtype=np.int64)[:-1]


@dataclass(frozen=True)
class Pack:
    # `ids`, `positions` and `ends` have one entry per token. Tokens k to `ends[k] - 1` can attend to token k.
    ids: Indices
    positions: Indices
    ends: Indices
    # For each answer token, in example order, the index of the token whose logits predict it.
    sources: Indices

    def pad(self, size: int) -> "Pack":
        """Return this packed sequence padded to `size` tokens. Each padding token attends only to itself."""
        padding = (0, size - len(self.ids))
        ends = np.append(self.ends, np.arange(len(self.ids), size) + 1)
        return Pack(np.pad(self.ids, padding), np.pad(self.positions, padding), ends, self.sources)


@dataclass(frozen=True)
class PaddedBatch:
    # `ids` and `attention_mask` have shape (examples, tokens), and are padded on the right.
    ids: Indices
    attention_mask: Indices
    # For each answer token, the index into the flattened batch of the token whose logits predict it.
    sources: Indices

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> "PaddedBatch":
        ids, mask, is_source = np.zeros((3, len(examples), max(example.length for example in examples)), np.int64)
        for row, example in enumerate(examples):
            ids[row, : example.length], mask[row, : example.length] = example.get_input_ids(), 1
            is_source[row, len(example.context) - 1 : example.length] = 1
        return cls(ids, mask, np.flatnonzero(is_source))


def pack_examples(examples: Sequence[Example], multiple: int = 1, min_length: int = 0) -> Pack:
    """Pack `examples` into one sequence, padded to a multiple of `multiple` and to at least `min_length` tokens."""
    inputs = [example.get_input_ids() for example in examples]
    order = list(_iter_depth_first(inputs))
    ids, positions, ends = np.empty((3, sum(len(inputs[index]) - shared for index, shared in order)), np.int64)
    path, sources, stop = np.empty(max(map(len, inputs)), np.int64), {}, 0
    for index, shared in order:
        length = len(inputs[index])
        start, stop = stop, stop + length - shared
        ids[start:stop], positions[start:stop] = inputs[index][shared:], np.arange(shared, length)
        path[shared:length] = np.arange(start, stop)
        ends[path[:length]] = stop
        sources[index] = path[len(examples[index].context) - 1 : length].copy()
    tree = Pack(ids, positions, ends, np.concatenate([sources[index] for index in range(len(examples))]))
    return tree.pad(max(min_length, ceil(stop / multiple) * multiple))


def split_examples(examples: Sequence[Example], capacity: int) -> list[list[int]]:
    """Return the example indices of each micro-batch. Micro-batches have similar sizes of at most `capacity` tokens.

    A shared prefix counts once. A micro-batch exceeds `capacity` only if one of its examples does.
    """
    inputs = [example.get_input_ids() for example in examples]
    order = list(_iter_depth_first(inputs))
    remaining = sum(len(inputs[index]) - shared for index, shared in order)
    groups: list[list[int]] = []
    size = target_size = 0
    for index, shared in order:
        added = len(inputs[index]) - shared
        if not groups or (added and (size >= target_size or size + added > capacity)):
            groups.append([])
            size, target_size = shared, ceil((remaining + shared) / ceil((remaining + shared) / capacity))
        groups[-1].append(index)
        size, remaining = size + added, remaining - added
    return groups


def count_common_prefix(first: Indices, second: Indices) -> int:
    shorter = min(len(first), len(second))
    differences = (first[:shorter] != second[:shorter]).nonzero()[0]
    return int(differences[0]) if len(differences) else shorter


def _iter_depth_first(inputs: Sequence[Indices]) -> Iterator[tuple[int, int]]:
    """Yield (index, number of leading tokens shared with the previous sequence) for `inputs` in sorted order."""
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        yield index, count_common_prefix(previous, inputs[index])
        previous = inputs[index]
