import numpy as np
import pytest
import torch
from scipy.stats import chisquare, kstest

from commands import run_tool
from emkit_sample.engine.nucleus import PROPOSAL_COUNT, UNIFORM_COUNT, Nucleus
from emkit_sample.randomness import derive_row_keys, generate_uniforms
from emkit_shared.pipe.errors import UserError
from plain_sampling import compute_nucleus_distribution
from tiny_models import load_plain


def assert_matches_distribution(tokens, distribution):
    counts, expected = np.bincount(tokens, minlength=len(distribution)), distribution * len(tokens)
    assert not counts[distribution == 0].any()
    is_frequent = expected >= 5
    assert counts[expected >= 15].all()
    rare = [[values[~is_frequent].sum()] if expected[~is_frequent].any() else [] for values in (counts, expected)]
    assert chisquare([*counts[is_frequent], *rare[0]], [*expected[is_frequent], *rare[1]]).pvalue > 1e-3


def make_uniforms(count):
    return torch.from_numpy(
        generate_uniforms(derive_row_keys(0, None, "p", range(count)), np.zeros(count), UNIFORM_COUNT)
    )


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 0.95), (0.6, 0.8), (1.5, 0.15), (1, 1)])
@pytest.mark.parametrize("step", [1e-6, 0.5], ids=["distinct", "tied"])
def test_samples_follow_the_exact_nucleus_distribution(temperature, top_p, step):
    logits = (1.5 * torch.randn(700, generator=torch.Generator().manual_seed(0)) / step).round() * step
    tokens = Nucleus(temperature, top_p).sample(logits.expand(20_000, -1), make_uniforms(20_000))

    assert_matches_distribution(tokens.numpy(), compute_nucleus_distribution(logits, temperature, top_p))


def test_first_sampled_token_follows_the_models_nucleus_distribution(model):
    question = [{"question": "Hi"}]
    (prompt_row,) = run_tool("sample", "--model", model, "--dry-run", stdin=question).rows
    logits = load_plain(model)[0](torch.tensor([prompt_row["prompt_token_ids"]])).logits[0, -1]
    rows = run_tool("sample", "--model", model, "-n", 8000, "--max-tokens", 1, "--tokens", stdin=question).rows

    assert_matches_distribution([row["token_ids"][0] for row in rows], compute_nucleus_distribution(logits, 1, 0.95))


def test_rejection_sampling_gives_the_same_tokens_with_batched_or_sequential_proposals():
    logits, nucleus = torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)), Nucleus(1, 0.4)
    proposed = nucleus.propose(logits, make_uniforms(300)[:, : 2 * PROPOSAL_COUNT])

    assert torch.equal(
        nucleus.resolve_undecided(proposed, logits, make_uniforms(300), PROPOSAL_COUNT),
        nucleus.sample(logits, make_uniforms(300)),
    )


@pytest.mark.parametrize("nucleus", [Nucleus(0, 0.95), Nucleus(1, 0.95), Nucleus(1, 1)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rejects_non_finite_logits(nucleus, value):
    logits = torch.zeros(3, 600)
    logits[1, 7] = value
    with pytest.raises(UserError, match="not finite"):
        nucleus.sample(logits, make_uniforms(3))


def test_random_numbers_are_uniform_and_uncorrelated_across_samples_steps_and_seeds():
    keys = np.concatenate([derive_row_keys(seed, None, "p", range(1000)) for seed in (5, 6)])
    first, second = (generate_uniforms(keys, np.full(2000, step), 3) for step in (0, 1))

    assert len(set(keys)) == 2000
    assert kstest(np.concatenate([first, second]).ravel(), "uniform").pvalue > 1e-3
    columns = np.hstack([first[:1000], second[:1000], first[1000:], first[1:1001]])
    assert np.abs(np.corrcoef(columns.T) - np.eye(12)).max() < 0.12


def test_logit_chunk_size_does_not_change_sampled_tokens_or_logprobs(monkeypatch):
    generator, nucleus = torch.Generator().manual_seed(0), Nucleus(1.0, 0.3, 3)
    logits, uniforms = torch.randn(40, 50, generator=generator), torch.rand(40, UNIFORM_COUNT, generator=generator)
    tokens, top_logprobs = nucleus.sample(logits, uniforms), nucleus.compute_top_logprobs(logits)

    monkeypatch.setattr("emkit_sample.engine.nucleus.CHUNK_ROWS", 7)
    assert torch.equal(nucleus.sample(logits, uniforms), tokens)
    assert all(
        (actual == expected).all()
        for actual, expected in zip(nucleus.compute_top_logprobs(logits), top_logprobs, strict=True)
    )
