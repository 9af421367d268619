"""Tests that `probe`, `logprob`, `sft` and `prefix` tokenise an answer in the same way."""

import pytest
import torch

from commands import get_error, read_jsonl, run_tool, write_jsonl
from plain_likelihood import compute_token_logprobs
from plain_states import compute_pooled_states, encode_prompt, save_random_vector
from tiny_models import load_plain

QUESTION = {"question": "Why?"}
PREFILL = "It is "


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def remove_token_ids(rows):
    return [{name: value for name, value in row.items() if name != "token_ids"} for row in rows]


@pytest.fixture
def project(model, tmp_path):
    """Return (a random vector's layer-1 unit direction, a function that runs `probe project` with that vector)."""
    unit = torch.nn.functional.normalize(save_random_vector(tmp_path / "vector.pt").double())[1]
    command = ("probe", "project", "--model", model, "--vector", tmp_path / "vector.pt", "--layers", 1)
    return unit, lambda rows, *options: run_tool(*command, *options, stdin=rows).rows


def test_probe_project_command_excludes_stop_string_tokens_from_the_answer(model, project):
    unit, run_project = project
    plain, tokenizer = load_plain(model)
    options = ("--model", model, "-n", 40, "--max-tokens", 12, "--stop", " ", "--tokens")
    rows = run_tool("sample", *options, stdin=[QUESTION]).rows
    stopped = [pair for pair in zip(rows, run_project(rows), strict=True) if "stop_string" in pair[0]]
    assert {bool(row["answer"]) for row, _ in stopped} == {True, False}

    for row, projected in stopped:
        states = compute_pooled_states(plain, encode_prompt(tokenizer, "Why?"), encode_text(tokenizer, row["answer"]))
        expected = pytest.approx((states[1, 1] @ unit).item(), abs=1e-4) if row["answer"] else None
        assert projected["scores"]["probe"]["answer_1"] == expected


def test_probe_ignores_token_ids_sampled_with_a_different_thinking_setting(tiny_model, tmp_path):
    model = tiny_model("qwen3")
    options = ("--model", model, "--no-thinking", "-n", 3, "--max-tokens", 6, "--tokens")
    rows = run_tool("sample", *options, stdin=[QUESTION]).rows
    save_random_vector(tmp_path / "vector.pt")
    command = ("probe", "project", "--vector", tmp_path / "vector.pt", "--thinking")
    with_ids, without_ids = (run_tool(*command, stdin=input_rows).rows for input_rows in (rows, remove_token_ids(rows)))
    assert [row["scores"] for row in with_ids] == [row["scores"] for row in without_ids]


@pytest.mark.parametrize(("options", "fields"), [(("--prefill", PREFILL), {}), ((), {"prefill": PREFILL})])
def test_trailing_space_of_prefill_is_scored_as_part_of_the_answer(model, project, options, fields):
    plain, tokenizer = load_plain(model)
    prompt = encode_prompt(tokenizer, "Why?") + encode_text(tokenizer, "It is")
    answer, choices = QUESTION | {"answer": "late"} | fields, QUESTION | {"choices": ["late", "42"]} | fields

    scored_answer, scored_choices = run_tool("logprob", "--model", model, *options, stdin=[answer, choices]).rows

    continuations = (" late<|im_end|>", " late", " 42")
    expected = [
        compute_token_logprobs(plain, prompt, encode_text(tokenizer, text)).sum().item() for text in continuations
    ]
    actual = [scored_answer["scores"]["lm"]["logprob"], *scored_choices["choice_logprobs"]]
    assert actual == pytest.approx(expected, abs=2e-4)

    unit, run_project = project
    (projected,) = run_project([answer], *options)
    expected = compute_pooled_states(plain, prompt, encode_text(tokenizer, " late"))[:, 1] @ unit
    assert list(projected["scores"]["probe"].values()) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("trainer", [("sft",), ("prefix", "train", "--heldout-questions", 0)], ids=["sft", "prefix"])
def test_training_loss_is_equal_whether_space_ends_prefill_or_starts_answer(model, tmp_path, trainer):
    losses = []
    for name, (prefill, answer) in {"trailing": (PREFILL, "late"), "leading": ("It is", " late")}.items():
        options = ("--model", model, "--prefill", prefill, "--steps", 1, "--out", tmp_path / name)
        run_tool(*trainer, *options, stdin=[QUESTION | {"answer": answer}])
        losses.append(read_jsonl(tmp_path / name / "metrics.jsonl")[-1]["loss"])
    assert losses[0] == losses[1]


def test_probe_shift_command_rejects_conditions_if_only_one_has_prefill_ending_in_a_space(model, tmp_path):
    conditions = write_jsonl(tmp_path / "conditions.jsonl", [{"prefill": PREFILL}])
    command = ("probe", "shift", "--model", model, "--conditions", conditions)
    assert "Move the space" in get_error(*command, stdin=[QUESTION | {"answer": "late"}])


def test_job_id_differs_from_older_releases_only_if_prefill_ends_in_a_space(model, monkeypatch):
    """Older releases tokenised a prefill's trailing space with the prompt, so their jobs must not be resumed."""

    def get_job_id(prefill):
        (row,) = run_tool("logprob", "--model", model, "--prefill", prefill, stdin=[QUESTION | {"answer": "x"}]).rows
        return row["run"]["job"]

    current = [get_job_id(PREFILL), get_job_id("It is")]
    monkeypatch.setattr("emkit_logprob.job.get_prefill_revision", lambda prefills: [])
    assert get_job_id(PREFILL) != current[0] and get_job_id("It is") == current[1]
