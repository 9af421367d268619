"""Tests of steering vectors from other tools, which hold either one direction or one per transformer block."""

import pytest
import torch

from commands import get_error, run_tool
from plain_likelihood import compute_token_logprobs, tokenize_row
from plain_states import compute_row_states
from tiny_models import load_plain

ROW = {"question": "Why?", "answer": "No idea."}
# A vector file's content: one direction for each of the tiny model's two transformer blocks.
BLOCK_ROWS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
SHAPES = {"per-block": lambda row: BLOCK_ROWS, "flat": lambda row: row, "single-row": lambda row: row[None]}


@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize("build_tensor", SHAPES.values(), ids=SHAPES)
def test_layer_number_means_same_layer_for_single_direction_and_per_block_vector_files(
    model, tmp_path, build_tensor, layer
):
    plain, tokenizer = load_plain(model)
    direction, path = BLOCK_ROWS[layer - 1], tmp_path / "vector.pt"
    torch.save(build_tensor(direction), path)

    records = run_tool("probe", "sweep", "--vector", path, "--layers", layer, "--coef", 2).stdout
    (tmp_path / "sweep.jsonl").write_text(records)
    _, steered = run_tool("logprob", "--model", model, "--conditions", tmp_path / "sweep.jsonl", stdin=[ROW]).rows
    expected = compute_token_logprobs(plain, *tokenize_row(tokenizer, ROW), (direction, layer, 2)).sum().item()
    assert steered["scores"]["lm"]["logprob"] == pytest.approx(expected, abs=2e-4)

    (projected,) = run_tool("probe", "project", "--model", model, "--vector", path, "--layers", layer, stdin=[ROW]).rows
    expected = compute_row_states(plain, tokenizer, ROW)[:, layer] @ (direction / direction.norm()).double()
    assert list(projected["scores"]["probe"].values()) == pytest.approx(expected.tolist(), abs=1e-4)


def test_vector_file_with_a_single_direction_requires_an_explicit_layer(model, tmp_path):
    path = tmp_path / "vector.pt"
    torch.save(BLOCK_ROWS[0], path)
    assert "Pass --layers" in get_error("probe", "sweep", "--vector", path)
    assert "Pass --layers" in get_error("probe", "project", "--model", model, "--vector", path, stdin=[ROW])
    assert "needs a layer" in get_error("logprob", "--model", model, "--steer", path, "--coef", 1, stdin=[ROW])
