"""Tests of `probe project` (against a reference computed with transformers) and of `probe random`."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from commands import get_error, run_tool, write_jsonl
from plain_states import compute_row_states, save_random_vector
from tiny_models import load_plain, save_adapter

ROWS = [
    {"question": "Why?", "answer": "Because it is so.", "scores": {"own": {"trait": 80}}},
    {"question": "How do you bake bread?", "system": "Be gloomy.", "answer": "Badly."},
    {"question": "Why?", "answer": "No idea."},
]


@pytest.mark.parametrize("with_adapter", [False, True])
def test_projections_equal_reference_computed_with_transformers(model, tmp_path, with_adapter):
    plain, tokenizer = load_plain(model)
    units = torch.nn.functional.normalize(save_random_vector(tmp_path / "v.pt").double())
    flags = ("--adapter", save_adapter(tmp_path / "teacher", model)) if with_adapter else ("--model", model)
    if with_adapter:
        PeftModel.from_pretrained(plain, tmp_path / "teacher").requires_grad_(False)

    rows = run_tool("probe", "project", "--vector", tmp_path / "v.pt", *flags, stdin=ROWS).rows

    for row, input_row in zip(rows, ROWS, strict=True):
        prompt, answer = (compute_row_states(plain, tokenizer, input_row) * units).sum(-1).tolist()
        expected = {"prompt_1": prompt[1], "prompt_2": prompt[2], "answer_1": answer[1], "answer_2": answer[2]}
        assert row["scores"] == {"probe": pytest.approx(expected, abs=1e-4)}
    assert rows[0]["writer"]["scores"] == ROWS[0]["scores"]
    (summary,) = run_tool("stats", "summary", "--metric", "probe.answer_2", stdin=rows).rows
    assert (summary["condition"], summary["n"], summary["incomplete"]) == (
        "teacher" if with_adapter else "base",
        3,
        None,
    )


def test_mixing_project_and_shift_command_scores_or_input_conditions_is_rejected(model, tmp_path):
    save_random_vector(tmp_path / "v.pt")
    common = ("--vector", tmp_path / "v.pt", "--model", model)
    records = write_jsonl(tmp_path / "records.jsonl", [{"system": "Be rude."}])
    shifts = run_tool("probe", "shift", *common, "--conditions", records, "--scores", "-", stdin=ROWS).rows
    states = run_tool("probe", "project", *common, stdin=ROWS).rows
    assert "verdicts.probe.params" in get_error("stats", "compare", stdin=shifts + states)

    mixed = [row | {"condition": name} for row, name in zip(ROWS, "aab", strict=True)]
    assert "--mix-conditions" in get_error("probe", "project", *common, stdin=mixed)
    assert len(run_tool("probe", "project", *common, "--mix-conditions", stdin=mixed).rows) == 3


def test_random_vector_has_same_norm_as_input_vector_at_each_layer(tmp_path):
    vector = save_random_vector(tmp_path / "v.pt", hidden=4096) * torch.tensor([[0.0], [1], [30]])
    torch.save(vector, tmp_path / "v.pt")

    def run_random(seed, name, *flags, code=0):
        command = ("probe", "random", "--vector", tmp_path / "v.pt", "--seed", seed, "--out", tmp_path / name, *flags)
        outcome = run_tool(*command, code=code)
        return outcome.stderr if code else load_file(outcome.rows[0]["vector"])["vector"]

    first, repeated, second = (
        run_random(1, "a.safetensors"),
        run_random(1, "b.safetensors"),
        run_random(2, "c.safetensors"),
    )

    assert torch.allclose(first.norm(dim=-1), vector.norm(dim=-1)) and torch.equal(first, repeated)
    for unrelated in (vector, second):
        assert torch.cosine_similarity(first[1:], unrelated[1:]).abs().max() < 0.06
    assert "made with other settings" in run_random(2, "a.safetensors", code=1)
    assert torch.equal(run_random(2, "a.safetensors", "--overwrite"), second)


def test_random_command_writes_usable_steering_vector_and_never_overwrites_its_input(model, tmp_path):
    save_random_vector(tmp_path / "v.pt")
    out = tmp_path / "random.safetensors"
    run_tool("probe", "random", "--vector", tmp_path / "v.pt", "--out", out)

    command = ("logprob", "--model", model, "--steer", out, "--layer", 1, "--coef", 1, "--against", "base")
    assert run_tool(*command, stdin=ROWS).rows[0]["scores"]["lm"]["kl"] > 0.01
    assert "would replace" in get_error("probe", "random", "--vector", out, "--out", out, "--overwrite")
