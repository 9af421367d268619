"""Accumulates a condition's hidden states as sums per group of questions, and as one projection per answer."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from emkit_probe.states.answers import AnswerSet
from emkit_probe.states.reader import POSITIONS, StateReader
from emkit_shared.pipe.files.storage import open_temporary_file

FOLD_COUNT = 32
MAX_PCA_QUESTIONS = 256
_CHUNKS_PER_TRANSFER = 8


class GroupSums:
    """Weighted sums of hidden states. `totals` has the shape (question groups, 2 for prompt/answer, layers, hidden)."""

    def __init__(self, group_count: int, shape: tuple[int, ...], device: torch.device) -> None:
        self.totals = torch.zeros(group_count, *shape, device=device)
        self.counts = torch.zeros(group_count, len(POSITIONS), dtype=torch.float64)

    def add(self, group: int, total: Tensor, counts: Tensor) -> None:
        self.totals[group] += total
        self.counts[group] += counts

    def compute_mean(self) -> Tensor:
        return self.totals.cpu().sum(0, dtype=torch.float64) / self.counts.sum(0).clamp(min=1)[:, None, None]


class StateAccumulator:
    """Accumulates one condition's hidden-state sums and projections. `subtract` makes them relative to the base's."""

    def __init__(self, answers: AnswerSet, reader: StateReader, layers: list[int], unit_vectors: Tensor | None) -> None:
        """`unit_vectors` is the persona vector at each of `layers`, scaled to length 1 (NaN where it is zero)."""
        self._answers, self._layers = answers, torch.tensor(layers, device=reader.device)
        self._unit_vectors = None if unit_vectors is None else unit_vectors.to(reader.device, torch.float32)
        shape = (len(POSITIONS), len(layers), reader.shape[-1])
        answer_counts = np.bincount(answers.question_indices)
        self.question_count = len(answer_counts)
        # Weight each answer by the inverse of its question's answer count, so that all questions count equally.
        self._weights = (answer_counts.max() / answer_counts).tolist()
        # (rows with a prompt state, rows with an answer state). Empty answers have no answer state.
        self.row_counts = (len(answers), answers.nonempty_count)
        self.folds = GroupSums(min(self.question_count, FOLD_COUNT), shape, reader.device)
        self.questions = GroupSums(min(self.question_count, MAX_PCA_QUESTIONS), shape, reader.device)
        with open_temporary_file() as file:
            # Fill the file now, because writing to a sparse memory map on a full disk would kill the process.
            file.writelines([bytes(4 * len(POSITIONS) * len(layers))] * len(answers))
            file.flush()
            self.projections = np.memmap(file, np.float32, "r+", shape=(len(answers), *shape[:2]))

    def add_chunks(self, chunks: Iterable[tuple[list[int], Tensor]]) -> None:
        """Add `chunks` of (answer indices, hidden states) to the sums, and store each answer's projections."""
        pending: list[tuple[list[int], Tensor]] = []
        for indices, all_states in chunks:
            states, start = all_states.index_select(2, self._layers), 0
            for question, group in groupby(indices, self._answers.question_indices.item):
                weight = self._weights[question]
                is_nonempty = [not self._answers.is_empty[index] for index in group]
                total = states[start : start + len(is_nonempty)].sum(0) * weight
                counts = torch.tensor([len(is_nonempty), sum(is_nonempty)], dtype=torch.float64) * weight
                self.folds.add(question % FOLD_COUNT, total, counts)
                if question < MAX_PCA_QUESTIONS:
                    self.questions.add(question, total, counts)
                start += len(is_nonempty)
            if self._unit_vectors is not None:
                pending.append((indices, states.mul_(self._unit_vectors).sum(-1)))
            # Copying to the CPU synchronises the GPU, so it is done for several chunks at once.
            if len(pending) == _CHUNKS_PER_TRANSFER:
                self._store_projections(pending)
        self._store_projections(pending)
        self.projections[self._answers.is_empty, POSITIONS.index("answer")] = np.nan

    def subtract(self, base: "StateAccumulator") -> None:
        self.folds.totals -= base.folds.totals
        self.questions.totals -= base.questions.totals
        self.projections -= base.projections

    def _store_projections(self, pending: list[tuple[list[int], Tensor]]) -> None:
        while pending:
            indices, projections = pending.pop()
            self.projections[indices] = projections.cpu().numpy()
