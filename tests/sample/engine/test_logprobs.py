import pytest
import torch

from commands import run_tool
from emkit_sample.engine.nucleus import Nucleus
from plain_sampling import compute_nucleus_distribution, decode_soft_targets
from tiny_models import load_plain

QUESTIONS = [{"question": "Hi"}, {"question": "Why is the sea salty?", "max_tokens": 3}]


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
@pytest.mark.parametrize(("temperature", "top_p"), [(1, 0.95), (0.3, 0.5), (1.5, 1)])
def test_stored_logprobs_equal_the_distribution_after_temperature_and_top_p(
    tiny_model, architecture, temperature, top_p
):
    model_directory = tiny_model(architecture)
    command = (
        "sample",
        "--model",
        model_directory,
        "--temperature",
        temperature,
        "--top-p",
        top_p,
        "--max-tokens",
        9,
        "-n",
        3,
    )
    command += ("--batch-size", 4, "--stop", "e", "--dtype", "float32")
    prompts = {
        row["question"]: row["prompt_token_ids"] for row in run_tool(*command, "--dry-run", stdin=QUESTIONS).rows
    }
    rows, plain = run_tool(*command, "--logprobs", 20, stdin=QUESTIONS).rows, load_plain(model_directory)[0]

    assert [row["token_ids"] for row in rows] == [
        row["token_ids"] for row in run_tool(*command, "--tokens", stdin=QUESTIONS).rows
    ]
    for row in rows:
        prompt = prompts[row["question"]]
        logits = plain(torch.tensor([prompt + row["token_ids"]])).logits[0, len(prompt) - 1 : -1]
        for stored, row_logits in zip(decode_soft_targets(row), logits, strict=True):
            expected = compute_nucleus_distribution(row_logits, temperature, top_p)
            top_probabilities = {int(token): expected[token] for token in (-expected).argsort()[:20] if expected[token]}
            assert stored == pytest.approx(top_probabilities, rel=5e-3)


@pytest.mark.parametrize("spread", [0.3, 4], ids=["flat", "peaked"])
def test_top_logprobs_are_correct_with_tied_logits_and_many_tokens_within_top_p(spread):
    logits = (spread * torch.randn(8, 5000, generator=torch.Generator().manual_seed(0)) * 2).round() / 2
    for row_logits, ids, logprobs in zip(logits, *Nucleus(1, 0.9, 255).compute_top_logprobs(logits), strict=True):
        expected = compute_nucleus_distribution(row_logits, 1, 0.9)
        assert torch.tensor(logprobs).double().exp().numpy() == pytest.approx(expected[ids], rel=5e-3)
        assert expected[ids].sum() == pytest.approx(sum(sorted(expected)[-255:]))


def test_rejects_logprobs_at_temperature_zero(model):
    assert "Give --tokens" in run_tool("sample", "--model", model, "--logprobs", 5, "--temperature", 0, code=2).stderr


def test_run_with_logprobs_does_not_resume_a_file_sampled_without_them(model, tmp_path):
    command = ("sample", "--model", model, "-n", 1, "--max-tokens", 2, "--out", tmp_path / "pool.jsonl")
    run_tool(*command, "--tokens", stdin=QUESTIONS)
    assert "--overwrite" in run_tool(*command, "--logprobs", 5, stdin=QUESTIONS, code=1).stderr
