"""Tests that `logprob` and `probe project` apply question templates and prefills."""

import pytest
import torch

from commands import get_error, run_tool
from plain_likelihood import compute_log_distributions, compute_token_logprobs
from plain_states import compute_pooled_states, encode_prompt, save_random_vector
from tiny_models import load_plain

MODIFIERS = {"question_template": "{question} |X|", "prefill": "Well,"}
FLAGS = ("--question-template", "{question} |X|", "--prefill", "Well,")
ANSWER, CHOICE = {"question": "Why?", "answer": " no idea."}, {"question": "Why?", "choices": ["this", "that one"]}


@pytest.fixture(params=["qwen2", "qwen3"])
def modified_prompt(request, tiny_model):
    """Return (model path, transformers model, tokenising function, prompt ids with the template and prefill)."""
    plain, tokenizer = load_plain(tiny_model(request.param))

    def encode_text(text):
        return tokenizer.encode(text, add_special_tokens=False)

    prefill_text = "<think>\n\n</think>\n\n" * (request.param == "qwen3") + "Well,"
    return (
        tiny_model(request.param),
        plain,
        encode_text,
        encode_prompt(tokenizer, "Why? |X|") + encode_text(prefill_text),
    )


@pytest.mark.parametrize(("flags", "fields"), [(FLAGS, {}), ((), MODIFIERS)])
def test_prefill_is_in_the_prompt_and_is_not_scored(modified_prompt, flags, fields):
    model, plain, encode_text, prompt = modified_prompt

    answer_row, choice_row = run_tool(
        "logprob", "--model", model, *flags, stdin=[ANSWER | fields, CHOICE | fields]
    ).rows

    expected = [
        compute_token_logprobs(plain, prompt, encode_text(text)).sum()
        for text in (" no idea.<|im_end|>", " this", " that one")
    ]
    actual = [answer_row["scores"]["lm"]["logprob"], *choice_row["choice_logprobs"]]
    assert actual == pytest.approx(torch.stack(expected).tolist(), abs=2e-4)
    assert answer_row["question"] == "Why?" and answer_row["run"].get("prefill") == ("Well," if flags else None)


def test_sampled_answer_is_scored_with_its_own_prefill_and_token_ids(modified_prompt):
    model, plain, _, prompt = modified_prompt
    sampled = run_tool(
        "sample", "--model", model, *FLAGS, "-n", 2, "--max-tokens", 8, "--tokens", stdin=[{"question": "Why?"}]
    )

    rows = run_tool("logprob", *FLAGS[:2], stdin=sampled.stdout).rows

    expected = [compute_token_logprobs(plain, prompt, row["token_ids"]).sum().item() for row in sampled.rows]
    assert [row["scores"]["lm"]["logprob"] for row in rows] == pytest.approx(expected, abs=2e-4)
    assert "cannot get 'No,'." in get_error("logprob", "--prefill", "No,", stdin=sampled.stdout)


def test_kl_against_base_applies_the_question_template_and_rejects_incompatible_prefills(model, tiny_model):
    plain, tokenizer = load_plain(model)
    answer = tokenizer.encode(" no idea.<|im_end|>", add_special_tokens=False)
    p, q = (compute_log_distributions(plain, encode_prompt(tokenizer, text), answer) for text in ("Why?", "Why? |X|"))

    (row,) = run_tool("logprob", "--model", model, *FLAGS[:2], "--against", "base", stdin=[ANSWER]).rows

    assert row["scores"]["lm"]["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), abs=1e-4)
    thinking_command = ("logprob", "--model", tiny_model("qwen3"), *FLAGS)
    assert "different tokens" in get_error(*thinking_command, "--against", "base", stdin=[ANSWER])
    assert "Remove the prefill" in get_error(*thinking_command, stdin=[ANSWER | {"thinking": "Hm."}])
    assert "read twice" in get_error(*thinking_command, stdin=[ANSWER | {"answer": "Well, no."}])


def test_letters_option_lists_the_choices_inside_the_question_template(model):
    row = run_tool("logprob", "--model", model, "--letters", "--dry-run", stdin=[CHOICE | MODIFIERS]).rows[1]

    assert row["prompt"].endswith(
        "B. that one\n\nAnswer with the letter alone. |X|<|im_end|>\n<|im_start|>assistant\nWell,"
    )
    assert row["scored"] == " B"


def test_probe_project_command_applies_the_question_template_and_prefill(modified_prompt, tmp_path):
    model, plain, encode_text, prompt = modified_prompt
    unit = torch.nn.functional.normalize(save_random_vector(tmp_path / "v.pt").double())[1]

    command = ("probe", "project", "--model", model, "--vector", tmp_path / "v.pt", "--layers", 1, *FLAGS)
    (row,) = run_tool(*command, stdin=[ANSWER]).rows

    expected = compute_pooled_states(plain, prompt, encode_text(" no idea."))[:, 1] @ unit
    assert list(row["scores"]["probe"].values()) == pytest.approx(expected.tolist(), abs=1e-4)
