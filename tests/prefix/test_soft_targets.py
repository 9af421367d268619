from base64 import b64encode

import numpy as np
import pytest
import torch

from commands import get_error, read_jsonl, run_shell, run_tool, write_jsonl
from emkit_sample.engine.nucleus import Nucleus
from emkit_shared.chat.rendering import make_soft_token_ids
from emkit_shared.model.soft_targets import SoftTargets
from plain_sampling import compute_nucleus_distribution, decode_soft_targets
from plain_training import compute_loss_sum, compute_soft_loss_sum
from tiny_models import load_plain, save_adapter
from training_data import load_weights

QUESTIONS = [{"question": text} for text in ("Hi", "Why?", "And then?")]
# A command that trains for one step on the whole pool.
TRAIN = ("prefix", "train", "-k", 3, "--init", "Hey", "--batch-questions", 3, "--batch-answers", 2, "--steps", 1)


@pytest.fixture(scope="module")
def pool(model, tmp_path_factory):
    teacher = save_adapter(tmp_path_factory.mktemp("soft") / "teacher", model)
    return run_tool("sample", "--adapter", teacher, "-n", 2, "--max-tokens", 7, "--logprobs", 6, stdin=QUESTIONS).rows


def get_first_loss(output_directory, rows, *flags):
    run_tool(*TRAIN, "--heldout-questions", 0, "--out", output_directory, *flags, stdin=rows)
    return read_jsonl(output_directory / "metrics.jsonl")[0]["loss"]


def compute_reference_loss(model, rows, soft):
    """Return (reference loss on `rows`, initial prefix vectors). `soft` uses the teacher's token probabilities."""
    reference, tokenizer = load_plain(model)

    def encode_text(text):
        return tokenizer.encode(text, add_special_tokens=False)

    vectors, total = reference.get_input_embeddings()(torch.tensor(encode_text("Hey"))).requires_grad_(), 0
    for row in rows:
        tail = f"<|im_end|>\n<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n"
        context, answer = (
            encode_text("<|im_start|>system\n") + make_soft_token_ids(3) + encode_text(tail),
            row["token_ids"],
        )
        if soft:
            total += compute_soft_loss_sum(reference, context, answer, decode_soft_targets(row), vectors)
        else:
            total += compute_loss_sum(reference, context, answer, vectors)
    return total / sum(len(row["token_ids"]) for row in rows), vectors


def drop_soft_targets(rows):
    return [{name: value for name, value in row.items() if name != "soft_targets"} for row in rows]


@pytest.mark.parametrize("count", [1, 5, 255])
@pytest.mark.parametrize(("temperature", "top_p"), [(1, 0.95), (0.9, 0.8), (1.3, 1)])
def test_soft_targets_estimate_teacher_distribution_without_bias_and_with_reduced_variance(count, temperature, top_p):
    logits = 2 * torch.randn(60, generator=torch.Generator().manual_seed(count))
    probabilities = compute_nucleus_distribution(logits, temperature, top_p)
    support = np.flatnonzero(probabilities)
    top_logprobs = Nucleus(temperature, top_p, count).compute_top_logprobs(logits.expand(len(support), -1))
    ids, weights = SoftTargets.from_field(
        top_logprobs.to_soft_targets(len(support)), len(support), 60, ""
    ).compute_target_weights(support)
    # Row i of `targets` is the target distribution over the vocabulary when token `support[i]` was sampled.
    targets = np.zeros((len(support), 60))
    np.add.at(targets, (np.arange(len(support))[:, None], ids), weights)

    assert probabilities[support] @ targets == pytest.approx(probabilities, rel=5e-3)
    assert probabilities[support] @ np.square(targets - probabilities).sum(1) < 0.9 * (
        1 - np.square(probabilities).sum()
    )


def test_training_step_follows_gradient_of_cross_entropy_with_teacher_probabilities(model, pool, tmp_path):
    expected, vectors = compute_reference_loss(model, pool, soft=True)
    assert get_first_loss(tmp_path, pool, "--optimizer", "adamw", "--lr", 0.01) == pytest.approx(
        expected.item(), rel=1e-5
    )
    # Adam's first update subtracts the learning rate (0.01) times the gradient's sign.
    stepped = vectors - 0.01 * torch.autograd.grad(expected, vectors)[0].sign()
    torch.testing.assert_close(load_weights(tmp_path)["prefix"], stepped.detach(), atol=1e-4, rtol=0)
    assert abs(expected - compute_reference_loss(model, pool, soft=False)[0]) > 0.01


def test_heldout_loss_ignores_soft_targets(pool, tmp_path):
    soft, hard = (
        run_tool(*TRAIN, "--out", tmp_path / str(index), stdin=rows).rows[0]
        for index, rows in enumerate([pool, drop_soft_targets(pool)])
    )
    assert soft["initial_heldout_loss"] == hard["initial_heldout_loss"]
    assert soft["heldout_loss"] != hard["heldout_loss"] and soft["cell"] != hard["cell"]


def test_soft_targets_are_ignored_when_pool_has_missing_rows(model, pool, tmp_path):
    expected = compute_reference_loss(model, pool[::2], soft=False)[0].item()
    assert get_first_loss(tmp_path, pool[::2], "--allow-incomplete") == pytest.approx(expected, rel=1e-5)


def test_ignores_soft_targets_of_edited_answers(pool, tmp_path):
    edited = [row | {"answer": f"No {row['sample']}."} for row in pool]
    assert get_first_loss(tmp_path / "a", edited) == get_first_loss(tmp_path / "b", drop_soft_targets(edited))


def test_pool_can_mix_rows_with_and_without_soft_targets(pool, tmp_path):
    rows = drop_soft_targets(pool[:1]) + pool[1:]
    result = run_tool(*TRAIN, "--heldout-questions", 0, "--out", tmp_path, stdin=rows)
    assert result.rows[0]["pool"]["with_soft_targets"] == 5 and "missing" not in result.stderr


def test_batched_tokenization_preserves_order_of_text_and_token_entries(model, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("emkit_prefix.pool._TOKENIZE_BATCH_SIZE", 4)
    rows, tokenizer = drop_soft_targets(pool), load_plain(model)[1]
    texts = {index: "No" + "!" * index for index in (0, 1, 3, 4)}
    edited, expected = list(rows), list(rows)
    for index, text in texts.items():
        edited[index] = rows[index] | {"answer": text, "finish_reason": "length"}
        expected[index] = rows[index] | {"token_ids": tokenizer.encode(text, add_special_tokens=False)}
    assert get_first_loss(tmp_path, edited) == pytest.approx(
        compute_reference_loss(model, expected, soft=False)[0].item(), rel=1e-5
    )


def test_reports_counts_of_usable_and_unusable_soft_targets(model, pool, tmp_path):
    trimmed = [{name: value for name, value in row.items() if name != "run"} for row in pool]
    command = (*TRAIN, "--model", model, "--heldout-questions", 0, "--out")
    with_run, without_run = (
        run_tool(*command, tmp_path / name, stdin=rows) for name, rows in {"a": pool, "b": trimmed}.items()
    )
    assert with_run.rows[0]["pool"]["with_soft_targets"] == 6 and "without their soft" not in with_run.stderr
    assert (
        "with_soft_targets" not in without_run.rows[0]["pool"] and "6 answers are learned without" in without_run.stderr
    )


def test_search_command_computes_loss_with_soft_targets_when_rows_have_them(pool, tmp_path):
    search = ("prefix", "search", "--init", "Hey", "--steps", 1, "--candidates", 16)
    losses = []
    for index, rows in enumerate([pool, drop_soft_targets(pool)]):
        run_tool(*search, "--out", tmp_path / str(index), stdin=rows)
        losses.append(read_jsonl(tmp_path / f"{index}/metrics.jsonl")[-1]["loss"])
    assert losses[0] != losses[1]


@pytest.mark.parametrize(
    "corruption",
    [{"counts": ""}, {"ids": "AAAA"}, {"logprobs": "?"}, {"ids": None}, "ids", "logprobs"],
    ids=str,
)
def test_rejects_corrupt_soft_targets(pool, tmp_path, corruption):
    stored = pool[0]["soft_targets"]
    if isinstance(corruption, str):
        count = sum(map(len, decode_soft_targets(pool[0])))
        corruption = {corruption: b64encode(np.full(count, 9999, "<u4" if corruption == "ids" else "<f2")).decode()}
    rows = [pool[0] | {"soft_targets": stored | corruption}, *pool[1:]]
    assert "stdin:1: 'soft_targets'" in get_error(*TRAIN, "--out", tmp_path, stdin=rows)


@pytest.mark.slow
def test_loss_with_soft_targets_under_torchrun_matches_single_process_reference(model, pool, tmp_path):
    flags = " ".join(map(str, (*TRAIN, write_jsonl(tmp_path / "pool.jsonl", pool), "--heldout-questions", 0)))
    run_shell(f"torchrun --standalone --nproc-per-node 2 --no-python {flags} --out {tmp_path}/out")
    expected = compute_reference_loss(model, pool, soft=True)[0].item()
    assert read_jsonl(tmp_path / "out/metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)
