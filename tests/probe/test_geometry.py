"""Tests of the split-half cosine estimates of `probe shift`, on noisy synthetic vectors with known directions."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from emkit_probe.geometry import Resampler

FOLDS, HIDDEN = 32, 4000


def compare_folds(first, second):
    return Resampler(FOLDS).compare(first @ second.T, first @ first.T, second @ second.T)


def sample_noise(generator, noise_norm):
    return torch.randn(FOLDS, HIDDEN, generator=generator, dtype=torch.float64) * noise_norm / math.sqrt(HIDDEN)


@settings(max_examples=10)
@given(st.floats(-1, 1), st.floats(0.5, 4), st.integers(0, 99))
def test_split_half_cosine_divided_by_noise_ceiling_recovers_the_true_cosine(true_cosine, noise_norm, seed):
    generator, axes = torch.Generator().manual_seed(seed), torch.eye(2, HIDDEN, dtype=torch.float64)
    first = axes[0] + sample_noise(generator, noise_norm)
    second = true_cosine * axes[0] + math.sqrt(1 - true_cosine**2) * axes[1] + sample_noise(generator, noise_norm)
    result = compare_folds(first, second)

    assert result["ceiling"] == pytest.approx(1 / (1 + noise_norm**2 / (FOLDS / 2)), abs=0.02)
    assert result["cross_half"] / result["ceiling"] == pytest.approx(true_cosine, abs=0.05)
    assert compare_folds(7 * second, first) == pytest.approx(result)


def test_noise_shared_by_two_vectors_inflates_full_data_cosine_but_not_split_half_cosine():
    shared_noise, axes = sample_noise(torch.Generator().manual_seed(0), 6), torch.eye(2, HIDDEN, dtype=torch.float64)
    result = compare_folds(axes[0] + shared_noise, axes[1] + shared_noise)

    assert result["cosine"] > 0.45
    assert abs(result["cross_half"]) < 0.03
