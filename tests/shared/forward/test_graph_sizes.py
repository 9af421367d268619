"""Tests of when `GraphedLayers` uses CUDA graphs, and how it pads micro-batches. Graph capture is mocked."""

import random

import pytest
import torch

from emkit_shared.forward.graphed_layers import GraphedLayers

PARAMETERS_7B, CAPACITY = 250_000_000, 12288


@pytest.fixture
def run_packs(monkeypatch):
    """Return a function that runs `GraphedLayers` on micro-batches of the given lengths.

    That function returns a (padded length, used a CUDA graph) pair per micro-batch, and the number of graphs captured.
    """

    def run_lengths(lengths, parameters=PARAMETERS_7B, adapted=False):
        captures, results = [], []
        monkeypatch.setattr("emkit_shared.forward.graphed_layers.GraphPool", object)
        monkeypatch.setattr(
            "emkit_shared.forward.graphed_layers.GraphedPass", lambda *_: captures.append(1) or (lambda *_: True)
        )
        graphs = GraphedLayers(lambda *_: False, parameters, adapted, 64)
        for tokens in lengths:
            size = graphs.choose_padded_size(tokens, CAPACITY)
            results.append((size, graphs(torch.empty(1, size, 0), None, [])))
        return results, len(captures)

    return run_lengths


def test_large_micro_batches_run_eagerly_without_padding(run_packs):
    lengths = [4864, 5312, 2048, 12288]
    assert run_packs(lengths) == ([(tokens, False) for tokens in lengths], 0)


@pytest.mark.parametrize("model", [{"adapted": True}, {"parameters": PARAMETERS_7B // 15}])
def test_2048_token_micro_batches_use_cuda_graphs_if_model_is_small_or_has_an_adapter(run_packs, model):
    assert [graphed for _, graphed in run_packs([2048] * 3, **model)[0]] == [False, True, True]


def test_cuda_graphs_stay_enabled_for_large_micro_batches_once_a_small_one_enables_them(run_packs):
    assert [graphed for _, graphed in run_packs([4864, 4864, 1280, 4864])[0]] == [False, False, True, True]


@pytest.mark.parametrize("seed", range(5))
def test_500_steps_need_under_5_percent_padding_and_under_20_cuda_graph_captures(run_packs, seed):
    rng = random.Random(seed)
    lengths = [64 * round(rng.gauss(33, 3)) for _ in range(500)]
    results, captures = run_packs(lengths, adapted=True)
    assert all(tokens <= size <= CAPACITY for tokens, (size, _) in zip(lengths, results, strict=True))
    assert sum(size for size, _ in results) < 1.05 * sum(lengths)
    assert captures < 20
