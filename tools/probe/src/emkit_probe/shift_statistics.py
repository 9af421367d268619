"""Computes the output rows of `probe shift`: norms, projections, cosines and PCA, per token position and layer."""

import math
from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor

from emkit_probe.geometry import Resampler, compute_cosine, compute_pca
from emkit_probe.projections import ProjectionJob
from emkit_probe.states.accumulator import StateAccumulator
from emkit_probe.states.reader import POSITIONS
from emkit_shared.pipe.files.jsonl import Row

# A hidden-state difference below this fraction of the base state's norm is rounding error, and is treated as zero.
MIN_RELATIVE_NORM = 1e-6


class ShiftStatistics:
    def __init__(self, job: ProjectionJob, base: StateAccumulator, base_name: str, component_count: int) -> None:
        self._job, self._base_name, self._component_count = job, base_name, component_count
        self._base_mean, self._counts = base.folds.compute_mean(), base.folds.counts
        self._resampler = Resampler(len(self._counts))
        self._fold_sums: dict[str, Tensor] = {}

    def add_condition(self, name: str, shift: StateAccumulator) -> Iterator[Row]:
        """Yield statistics rows for `shift`, the hidden states of condition `name` minus the base's. Store its sums."""
        means = shift.folds.compute_mean()
        is_nonzero = means.norm(dim=-1) > MIN_RELATIVE_NORM * self._base_mean.norm(dim=-1)
        self._fold_sums[name] = shift.folds.totals.cpu() * is_nonzero[..., None]
        for index, labels, unit_vector in self._iter_positions_and_layers():
            mean, base = means[index] * is_nonzero[index], self._base_mean[index]
            folds = self._fold_sums[name][:, *index].double()
            yield {
                "kind": "shift",
                "condition": name,
                **labels,
                "norm": mean.norm().item(),
                "base_norm": base.norm().item(),
                "projection": math.nan if unit_vector is None else (mean @ unit_vector).item(),
                "base_projection": math.nan if unit_vector is None else (base @ unit_vector).item(),
                "vector_cosine": math.nan if unit_vector is None else compute_cosine(mean, unit_vector).item(),
                "split_half": self._resampler.compute_split_half(folds @ folds.T),
                "n": shift.row_counts[index[0]],
                "n_questions": shift.question_count,
            }
            counts = shift.questions.counts[:, index[0]].to(shift.questions.totals)
            points = (shift.questions.totals[:, *index] / counts[:, None])[counts > 0] * bool(is_nonzero[index])
            pca_fields, _ = compute_pca(points, self._component_count, unit_vector)
            yield {"kind": "pca", "condition": name, **labels, **pca_fields}

    def compare_conditions(self) -> Iterator[Row]:
        """Yield a "cosine" row per condition pair, and a "map" row with a PCA of the mean hidden-state differences."""
        for index, labels, unit_vector in self._iter_positions_and_layers():
            folds = {name: sums[:, *index].double() for name, sums in self._fold_sums.items()}
            grams = {name: sums @ sums.T for name, sums in folds.items()}
            for first, second in combinations(folds, 2):
                cosines = self._resampler.compare(folds[first] @ folds[second].T, grams[first], grams[second])
                yield {"kind": "cosine", "condition": first, "other": second, **labels, **cosines}
            if len(folds) > 1:
                means = [sums.sum(0) / self._counts[:, index[0]].sum() for sums in folds.values()]
                points = torch.stack([torch.zeros_like(means[0]), *means])
                pca_fields, coordinates = compute_pca(points, self._component_count, unit_vector)
                del pca_fields["mean_share"]
                by_name = dict(zip([self._base_name, *folds], coordinates.tolist(), strict=True))
                yield {"kind": "map", **labels, **pca_fields, "coordinates": by_name}

    def _iter_positions_and_layers(self) -> Iterator[tuple[tuple[int, int], Row, Tensor | None]]:
        """Yield (tensor index, output fields, unit persona vector) per layer, for the prompt and the answer state."""
        for position_index, position in enumerate(POSITIONS):
            for layer_index, layer in enumerate(self._job.layers):
                labels = {"against": self._base_name, "position": position, "layer": layer}
                unit_vector = None if self._job.unit_vectors is None else self._job.unit_vectors[layer_index]
                yield (position_index, layer_index), labels, unit_vector
