"""Tests that steering and ablation in `sample` match forward hooks on a plain transformers model."""

import pytest
import torch
from safetensors.torch import save_file

from commands import get_error, run_tool, write_jsonl
from emkit_sample.engine.nucleus import Nucleus
from emkit_shared.conditions.vectors import write_vector
from plain_states import apply_steering, encode_prompt, save_random_vector
from tiny_models import load_plain

QUESTIONS = [{"question": "Hi"}, {"question": "Why is the sea salty?"}]
GREEDY = ("--temperature", 0, "--tokens", "--dtype", "float32", "--device", "cpu", "-n", 1)


@pytest.fixture
def vector_path(tmp_path):
    save_random_vector(tmp_path / "vector.pt")
    return tmp_path / "vector.pt"


@pytest.fixture
def sample_with_logits(monkeypatch):
    """A function that samples one answer, and returns the logits of every step and the token ids."""
    step_logits, sample_tokens = [], Nucleus.sample
    monkeypatch.setattr(
        Nucleus,
        "sample",
        lambda self, logits, uniforms: step_logits.append(logits) or sample_tokens(self, logits, uniforms),
    )

    def sample_answer(model, token_count, *args):
        step_logits.clear()
        (row,) = run_tool(
            "sample", "--model", model, *GREEDY, "--max-tokens", token_count, *args, stdin=QUESTIONS[1:]
        ).rows
        return torch.cat(step_logits), row["token_ids"]

    return sample_answer


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt2"])
@pytest.mark.parametrize(("layer", "coef"), [(1, 1.5), (2, -2.0), (1, None)])
def test_steered_logits_equal_those_from_forward_hooks(
    tiny_model, sample_with_logits, vector_path, architecture, layer, coef
):
    model = tiny_model(architecture)
    plain, tokenizer = load_plain(model)
    steering_flags = ["--ablate"] if coef is None else ["--coef", coef]
    logits, answer = sample_with_logits(model, 5, "--steer", vector_path, "--layer", layer, *steering_flags)

    prompt = encode_prompt(tokenizer, QUESTIONS[1]["question"])
    ids, start = torch.tensor([prompt + answer[:-1]]), len(prompt) - 1
    with apply_steering(plain, torch.load(vector_path)[layer], layer, coef, start):
        expected = plain(ids).logits[0, start:]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, plain(ids).logits[0, start:], atol=1e-2)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_nonzero_steering_coefficient_changes_the_logits_of_the_first_answer_token(
    tiny_model, sample_with_logits, vector_path, architecture
):
    def get_first_logits(*args):
        return sample_with_logits(tiny_model(architecture), 1, *args)[0]

    assert (get_first_logits("--steer", vector_path, "--layer", 1, "--coef", 2) - get_first_logits()).abs().max() > 0.1
    assert torch.equal(get_first_logits("--steer", vector_path, "--layer", 1, "--coef", 0), get_first_logits())


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_steering_set_in_a_conditions_file_applies_only_to_its_own_condition(
    tiny_model, tmp_path, vector_path, architecture
):
    def sample_rows(*args):
        return run_tool(
            "sample", "--model", tiny_model(architecture), *GREEDY, "--max-tokens", 6, *args, stdin=QUESTIONS
        ).rows

    def get_token_ids(rows):
        return [row["token_ids"] for row in rows]

    steer = {"steer": str(vector_path), "layer": 1}
    records = [steer | {"coef": 3}, {"condition": "after"}, steer | {"ablate": True}, {"condition": "last"}]
    combined_rows = sample_rows("--conditions", write_jsonl(tmp_path / "records.jsonl", records))

    assert [row["condition"] for row in combined_rows[::2]] == ["steered", "after", "ablated", "last"]
    assert get_token_ids(combined_rows[:2]) == get_token_ids(
        sample_rows("--steer", vector_path, "--layer", 1, "--coef", 3)
    )
    assert (
        get_token_ids(combined_rows[:2])
        != get_token_ids(combined_rows[2:4])
        == get_token_ids(combined_rows[6:])
        == get_token_ids(sample_rows())
    )
    assert combined_rows[0]["run"]["steer"].items() >= {"layer": 1, "coef": 3, "ablate": False}.items()
    assert combined_rows[2]["run"]["steer"] is None


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pt_vector_file_cannot_execute_code(model, tmp_path):
    torch.save(FileCreatingPickle(tmp_path / "ran"), tmp_path / "vector.pt")
    steer = ("--steer", tmp_path / "vector.pt", "--layer", 1, "--coef", 1)

    assert "just one tensor" in get_error("sample", "--model", model, *steer, stdin=QUESTIONS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("v.pt", lambda path: torch.save(torch.ones(4, 32), path), "shape (3, 32)"),
        ("v.pt", lambda path: torch.save(torch.ones(31), path), "(32,), not (31,)"),
        ("v.pt", lambda path: torch.save(torch.ones(3, 2, 32), path), "1 or 2 dimensions"),
        ("v.pt", lambda path: torch.save({"v": torch.ones(3, 32)}, path), "not dict"),
        ("v.pt", lambda path: torch.save(torch.full((3, 32), torch.nan), path), "not finite"),
        ("v.pt", lambda path: torch.save(torch.zeros(3, 32), path), "no direction"),
        ("v.pt", lambda path: path.write_text("version https://git-lfs"), "just one tensor"),
        ("v.pt", lambda path: path.touch(), "just one tensor"),
        ("v.safetensors", lambda path: save_file({"a": torch.ones(1), "b": torch.ones(1)}, path), "just one tensor"),
        ("v.safetensors", lambda path: write_vector(path, torch.ones(3, 32), {"format": 2}), "Upgrade"),
        ("v.safetensors", lambda path: None, "No vector file"),
    ],
)
def test_rejects_invalid_vector_file(model, tmp_path, name, write, message):
    write(tmp_path / name)
    steer = ("--steer", tmp_path / name, "--layer", 1, "--ablate")

    assert message in get_error("sample", "--model", model, *steer, stdin=QUESTIONS)


@pytest.mark.parametrize("layer", [0, 3, -1])
def test_rejects_out_of_range_layer(model, vector_path, layer):
    steer = ("--steer", vector_path, "--layer", layer, "--coef", 1)

    assert "1 to 2" in get_error("sample", "--model", model, *steer, stdin=QUESTIONS)


def test_vector_from_another_model_requires_the_allow_other_model_option(model, tmp_path):
    path = tmp_path / "v.safetensors"
    command = ("sample", "--model", model, "--steer", path, "--layer", 1, "--coef", 1, "--dry-run")
    write_vector(path, torch.ones(3, 32), {"model": "some/other"})
    assert "was made for some/other" in get_error(*command, stdin=QUESTIONS)
    run_tool(*command, "--allow-other-model", stdin=QUESTIONS)
    project = ("probe", "project", "--model", model, "--vector", path)
    assert "--allow-other-model" in get_error(*project, stdin=[{"question": "Hi", "answer": "No."}])

    write_vector(path, torch.ones(3, 32), {"model": model})
    run_tool(*command, stdin=QUESTIONS)
