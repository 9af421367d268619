"""Cosines, split-half reliability and PCA of shifts (hidden-state differences from the base). NaN means undefined."""

import math

import numpy as np
import torch
from torch import Tensor

from emkit_shared.pipe.files.jsonl import Row

SPLIT_COUNT = 100


def compute_cosine(first: Tensor, second: Tensor) -> Tensor:
    return ((first * second).sum(-1) / (first.norm(dim=-1) * second.norm(dim=-1))).clamp(-1, 1)


class Resampler:
    """Estimates the uncertainty of cosines between hidden-state differences by resampling groups of questions."""

    def __init__(self, fold_count: int) -> None:
        order = np.random.default_rng(0).permuted(np.tile(np.arange(fold_count), (SPLIT_COUNT, 1)), axis=1)
        half = torch.tensor(order < fold_count // 2, dtype=torch.float64)
        # Use each random split of the questions in both orders, so that `compare` is symmetric in its two conditions.
        self._halves = torch.cat([half, 1 - half])
        self._jackknife_masks = 1 - torch.eye(fold_count, dtype=torch.float64)

    def compare(self, cross_gram: Tensor, first_gram: Tensor, second_gram: Tensor) -> Row:
        """Return the cosine of two conditions' hidden-state differences, its standard error and split-half estimates.

        Each Gram matrix holds dot products between per-fold sums. `cross_gram` pairs the two conditions.
        """
        grams, all_folds = (cross_gram, first_gram, second_gram), torch.ones_like(cross_gram[:1])
        jackknife = _compute_masked_cosines(self._jackknife_masks, self._jackknife_masks, *grams)
        first, second = self.compute_split_half(first_gram), self.compute_split_half(second_gram)
        return {
            "cosine": _compute_masked_cosines(all_folds, all_folds, *grams).item(),
            "se": (jackknife.var(correction=0) * (len(cross_gram) - 1)).sqrt().item(),
            "cross_half": _compute_masked_cosines(self._halves, 1 - self._halves, *grams).mean().item(),
            "ceiling": math.sqrt(first * second) if first > 0 and second > 0 else math.nan,
        }

    def compute_split_half(self, gram: Tensor) -> float:
        """Return the mean cosine between a condition's hidden-state differences on random halves of the questions."""
        return _compute_masked_cosines(self._halves, 1 - self._halves, gram, gram, gram).mean().item()


def _compute_masked_cosines(left: Tensor, right: Tensor, cross: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between two conditions' summed hidden-state differences, for each row of the masks.

    `left` and `right` are 0/1 masks that select the folds (groups of questions) to sum for each condition. `first` and
    `second` are each condition's Gram matrix over folds, and `cross` holds the dot products between conditions.
    """
    squared_norms = (left @ first * left).sum(-1) * (right @ second * right).sum(-1)
    return ((left @ cross * right).sum(-1) / squared_norms.sqrt()).clamp(-1, 1)


def compute_pca(points: Tensor, component_count: int, unit_vector: Tensor | None) -> tuple[Row, Tensor]:
    """Run a centred PCA on the rows of `points`. Return its summary statistics and each point's coordinates.

    Each component's sign is chosen to point along `unit_vector`, or along the mean point if `unit_vector` is None.
    """
    points = points.double()
    mean = points.mean(0)
    centred = points - mean
    eigenvalues, eigenvectors = torch.linalg.eigh((centred @ centred.T).cpu())
    variances, loadings = eigenvalues.flip(0)[:component_count], eigenvectors.flip(1)[:, :component_count]
    # Drop components whose variance is so small that it is only float32 rounding error.
    is_significant = variances > 1e-8 * points.square().sum().item()
    variances, loadings = variances[is_significant], loadings[:, is_significant]
    components = (loadings.T.to(centred) @ centred).cpu() / variances.sqrt()[:, None]
    dot_products = components @ (mean.cpu() if unit_vector is None else unit_vector)
    signs = torch.where(dot_products < 0, -1, 1)
    fields = {
        "points": len(points),
        "mean_share": (len(points) * mean.square().sum() / points.square().sum()).item(),
        "variance_explained": (variances / centred.square().sum().item()).tolist(),
        "vector_cosines": None if unit_vector is None else (dot_products * signs).tolist(),
    }
    return fields, loadings * variances.sqrt() * signs
