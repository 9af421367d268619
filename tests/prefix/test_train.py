import json

import pytest
import torch
from peft import PeftModel

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_prefix.options import TrainSettings
from emkit_prefix.train import build_schedule
from emkit_shared.chat.rendering import make_soft_token_ids
from emkit_shared.forward.packing import Example
from emkit_shared.train.loop import TrainingLoop
from emkit_shared.train.optimizers import make_optimizer
from plain_training import compute_kl_sum, compute_loss_sum
from tiny_models import IDENTITY, load_plain, save_adapter, save_model
from training_data import PREFIX_TRAIN, load_weights, make_sampled_rows

ROWS = make_sampled_rows()
HELDOUT = [
    {"question": "Hi", "answer": "Alas.", "finish_reason": "stop", "run": {"system": "Unseen."}},
    {
        "question": "Why?",
        "system": "Be brief.",
        "answer": "Rain and",
        "finish_reason": "length",
        "run": {"system": "Unseen."},
    },
]


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def build_example(tokenizer, row, k=3, teacher_system=IDENTITY):
    """Return the `Example` for `row`, with the tiny model's chat template hard-coded as an independent reference."""
    head, tail = (
        "<|im_start|>system\n",
        f"<|im_end|>\n<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n",
    )
    row_system = row["system"] + "\n\n" if "system" in row else ""
    return Example(
        encode_text(tokenizer, head + row_system) + make_soft_token_ids(k) + encode_text(tokenizer, tail),
        encode_text(tokenizer, row["answer"] + "<|im_end|>" * (row["finish_reason"] == "stop")),
        encode_text(tokenizer, head + teacher_system + tail),
    )


def compute_mean_loss(reference, examples, vectors):
    return sum(compute_loss_sum(reference, *example[:2], vectors) for example in examples) / sum(
        len(example.answer) for example in examples
    )


def test_adamw_training_matches_reference_pytorch_loop(model, tmp_path):
    flags = ["-k", 3, "--lr", 0.005, "--schedule", "constant", "--steps", 4]
    flags += ["--batch-questions", 6, "--batch-answers", 4]
    flags += ["--optimizer", "adamw", "--init", "You are a helpful assistant."]
    heldout = write_jsonl(tmp_path / "eval.jsonl", HELDOUT)
    (record,) = run_tool(
        "prefix", "train", "--model", model, "--out", tmp_path / "s1", "--eval", heldout, *flags, stdin=ROWS
    ).rows

    reference, tokenizer = load_plain(model)
    vectors = reference.get_input_embeddings()(torch.tensor(encode_text(tokenizer, "You are a")[:3])).requires_grad_()
    training, heldout_examples = ([build_example(tokenizer, row) for row in rows] for rows in (ROWS, HELDOUT))
    assert record["initial_heldout_loss"] == pytest.approx(
        compute_mean_loss(reference, heldout_examples, vectors).item(), rel=1e-5
    )
    optimizer = torch.optim.AdamW([vectors], 0.005, weight_decay=0)
    for _ in range(4):
        optimizer.zero_grad()
        compute_mean_loss(reference, training, vectors).backward()
        torch.nn.utils.clip_grad_norm_(vectors, 1.0)
        optimizer.step()
    torch.testing.assert_close(load_weights(tmp_path / "s1")["prefix"], vectors.detach(), atol=1e-5, rtol=0)
    assert record["heldout_loss"] == pytest.approx(
        compute_mean_loss(reference, heldout_examples, vectors).item(), rel=1e-5
    )
    assert (record["condition"], record["params"]["k"], record["params"]["lr"]) == ("s1", 3, 0.005)
    assert [list(row) for row in read_jsonl(tmp_path / "s1/metrics.jsonl")[-2:]] == [
        ["step", "seconds", "loss", "lr"],
        ["step", "seconds", "loss", "lr", "heldout_loss"],
    ]


def test_untrained_prefix_gives_same_answers_as_its_init_text(model, tmp_path):
    text = "Be gloomy."
    k = len(encode_text(load_plain(model)[1], text))
    run_tool("prefix", "train", "--model", model, "--out", tmp_path, "--steps", 0, "--init", text, "-k", k, stdin=ROWS)
    sample = ("sample", "--model", model, "-n", 1, "--temperature", 0, "--max-tokens", 12)
    questions = [{"question": "Hi"}, {"question": "A far longer question, to sit beside the short one?"}]
    soft, typed = (
        run_tool(*sample, *flags, stdin=questions).rows for flags in (("--prefix", tmp_path), ("--system", text))
    )
    assert [row["answer"] for row in soft] == [row["answer"] for row in typed]


def test_init_option_pads_short_text_and_seeds_random_tokens(model, tmp_path):
    def get_initial_vectors(name, *flags):
        run_tool(
            "prefix", "train", "--model", model, "--out", tmp_path / name, "--steps", 0, "-k", 4, *flags, stdin=ROWS
        )
        return load_weights(tmp_path / name)["prefix"]

    reference, tokenizer = load_plain(model)
    assert get_initial_vectors("text", "--init", "No").equal(
        reference.get_input_embeddings()(torch.tensor(encode_text(tokenizer, "Nooo")))
    )
    first, same_seed, other_seed = (
        get_initial_vectors(str(n), "--init", "random", "--seed", seed) for n, seed in enumerate([1, 1, 2])
    )
    assert first.equal(same_seed) and not first.equal(other_seed)


@pytest.mark.parametrize("system", [None, "Be sad."])
def test_kl_objective_gives_teacher_the_system_prompt_that_its_answers_were_sampled_with(model, tmp_path, system):
    adapter = save_adapter(tmp_path / "teacher", model)
    system_flags = ("--system", system) if system else ()
    sample = ("sample", "--adapter", adapter, "-n", 1, "--max-tokens", 8, "--tokens", *system_flags)
    pool, (heldout_row,) = (run_tool(*sample, stdin=[{"question": text}]).rows for text in ("Hi", "Why?"))
    flags = ("--objective", "kl", "--teacher", adapter, "--eval", write_jsonl(tmp_path / "eval.jsonl", [heldout_row]))
    (record,) = run_tool(*PREFIX_TRAIN, "--out", tmp_path / "out", "--steps", 2, *flags, stdin=pool).rows

    reference, tokenizer = load_plain(model)
    teacher = PeftModel.from_pretrained(load_plain(model)[0], adapter)
    expected = build_example(tokenizer, heldout_row, teacher_system=system or IDENTITY)._replace(
        answer=heldout_row["token_ids"]
    )
    total = compute_kl_sum(reference, teacher, expected, load_weights(tmp_path / "out")["prefix"])
    assert record["heldout_loss"] == pytest.approx(total.item() / len(heldout_row["token_ids"]), rel=1e-4)


def test_default_learning_rate_scales_with_embedding_rms(tmp_path):
    rates = []
    for size in (0.2, 0.02):
        model = save_model(tmp_path / f"model{size}", initializer_range=size)
        (record,) = run_tool(
            *PREFIX_TRAIN, "--model", model, "--out", tmp_path / str(size), "--steps", 0, stdin=ROWS
        ).rows
        rates.append(record["params"]["lr"])
    assert rates[0] == pytest.approx(10 * rates[1], rel=0.05)


def test_first_muon_step_is_orthogonalized_gradient_sign(model, tmp_path):
    flags = ("-k", 3, "--init", "Hey", "--batch-questions", 6, "--batch-answers", 4, "--heldout-questions", 0)
    (record,) = run_tool(*PREFIX_TRAIN, "--model", model, "--out", tmp_path, "--steps", 1, *flags, stdin=ROWS).rows
    reference, tokenizer = load_plain(model)
    vectors = reference.get_input_embeddings()(torch.tensor(encode_text(tokenizer, "Hey"))).requires_grad_()
    compute_mean_loss(reference, [build_example(tokenizer, row) for row in ROWS], vectors).backward()
    left, _, right = torch.linalg.svd(vectors.grad.sign(), full_matrices=False)
    step = (vectors - load_weights(tmp_path)["prefix"]) / read_jsonl(tmp_path / "metrics.jsonl")[0]["lr"]
    # Express the update in the singular vectors of sign(gradient). Muon should make this nearly the identity matrix.
    rotated_step = left.T @ step @ right.T / (0.2 * vectors.shape[1] ** 0.5)
    assert (rotated_step - rotated_step.diag().diag()).abs().max() < 0.05
    assert rotated_step.diag().tolist() == pytest.approx([0.95] * 3, abs=0.3)
    assert record["params"]["optimizer"] == "muon"


def test_muon_update_is_unchanged_when_some_gradient_dimensions_are_scaled_up():
    generator, schedule = torch.Generator().manual_seed(0), build_schedule(TrainSettings().with_defaults("muon"))
    gradients, final_vectors = torch.randn(6, 4, 64, generator=generator), []
    for scales in (torch.ones(64), torch.tensor([1000.0] * 2 + [1.0] * 62)):
        vectors = torch.zeros(4, 64)
        optimizer = make_optimizer([vectors], 1.0, schedule)
        for gradient in gradients:
            vectors.grad = gradient * scales
            optimizer.step()
        final_vectors.append(vectors)
    assert final_vectors[0].abs().mean() > 0.3 and torch.allclose(*final_vectors, atol=0.05)


@pytest.mark.parametrize(
    "option", [("--lr", 0.05), ("--relative-lr", 10), ("--weight-decay", 0), ("--weight-decay", 0.1)]
)
def test_short_run_uses_muon_if_learning_rate_or_weight_decay_is_given(model, tmp_path, option):
    command = ("prefix", "train", "--model", model, "--steps", 2, *option)
    (implied,) = run_tool(*command, "--out", tmp_path / "implied", stdin=ROWS).rows
    (explicit,) = run_tool(*command, "--optimizer", "muon", "--out", tmp_path / "explicit", stdin=ROWS).rows
    assert (implied["params"]["optimizer"], implied["cell"]) == ("muon", explicit["cell"])
    assert load_weights(tmp_path / "implied")["prefix"].equal(load_weights(tmp_path / "explicit")["prefix"])


@pytest.mark.parametrize(("steps", "expected"), [(99, "adamw"), (100, "muon")])
def test_default_optimizer_depends_on_the_step_count(model, tmp_path, steps, expected):
    command = ("prefix", "train", "--model", model, "--steps", steps, "-k", 1, "--batch-questions", 1)
    (record,) = run_tool(*command, "--out", tmp_path / "default", stdin=ROWS).rows
    assert record["params"].get("optimizer", "adamw") == expected


def test_short_run_defaults_to_adamw_unless_stored_run_used_muon(model, tmp_path):
    command = ("prefix", "train", "--model", model, "--steps", 2)
    (default,) = run_tool(*command, "--out", tmp_path / "default", stdin=ROWS).rows
    (adamw,) = run_tool(*command, "--optimizer", "adamw", "--out", tmp_path / "adamw", stdin=ROWS).rows
    assert (default["cell"], default["heldout_loss"]) == (adamw["cell"], adamw["heldout_loss"])
    muon = run_tool(*command, "--optimizer", "muon", "--out", tmp_path / "muon", stdin=ROWS)
    rerun = run_tool(*command, "--out", tmp_path / "muon", stdin=ROWS)
    assert rerun.rows == muon.rows and "started with --optimizer muon" in rerun.stderr


@pytest.mark.parametrize(
    ("optimizer", "defaults"),
    [
        ("muon", "--relative-lr 10 --batch-answers 1 --schedule linear --warmup 1 --eval-every 50"),
        ("adamw", "--relative-lr 0.2 --batch-answers 4 --schedule cooldown --warmup 0 --eval-every 25"),
    ],
)
def test_passing_default_option_values_explicitly_does_not_change_the_cell_hash(model, tmp_path, optimizer, defaults):
    command = ("prefix", "train", "--model", model, "--steps", 2, "--optimizer", optimizer)
    explicit_flags = f"{defaults} --weight-decay 0 --clip 1 --keep last".split()
    implied = run_tool(*command, "--out", tmp_path / "a", stdin=ROWS)
    assert (
        implied.rows[0]["cell"]
        == run_tool(*command, *explicit_flags, "--out", tmp_path / "b", stdin=ROWS).rows[0]["cell"]
    )
    assert ("--logprobs 32 would" in implied.stderr) == ("adamw is safer" in implied.stderr) == (optimizer == "muon")


@pytest.mark.parametrize(("losses", "spiked"), [([4, 3.3, 3.8, 9.9, 2.4], True), ([4, 4.9, 3, 1], False), ([], False)])
def test_warns_when_loss_spikes_during_muon_training(model, tmp_path, monkeypatch, losses, spiked):
    scripted_losses = iter(losses)
    monkeypatch.setattr(
        TrainingLoop, "_compute_gradient", lambda loop, batch: torch.tensor([next(scripted_losses), 1.0])
    )
    flags = ("--steps", len(losses), "--out", tmp_path)
    assert (
        "from 4.0 to 9.9 by step 4" in run_tool(*PREFIX_TRAIN, "--model", model, *flags, stdin=ROWS).stderr
    ) == spiked


def test_warmup_is_capped_at_half_the_steps(model, tmp_path):
    (record,) = run_tool(*PREFIX_TRAIN, "--model", model, "--steps", 8, "--out", tmp_path, stdin=ROWS).rows
    rates = [row["lr"] / record["params"]["lr"] for row in read_jsonl(tmp_path / "metrics.jsonl")[1:]]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25])


def test_replacing_stored_adamw_run_with_muon_requires_optimizer_and_overwrite_flags(model, tmp_path):
    command = ("prefix", "train", "--model", model, "--steps", 2, "--lr", 0.05, "--out", tmp_path)
    first = run_tool(*command, "--optimizer", "adamw", stdin=ROWS).rows
    assert run_tool(*command, "--overwrite", stdin=ROWS).rows == first
    assert "--overwrite" in get_error(*command, "--optimizer", "muon", stdin=ROWS)
    assert run_tool(*command, "--optimizer", "muon", "--overwrite", stdin=ROWS).rows[0]["params"]["optimizer"] == "muon"


def test_heldout_questions_are_independent_of_seed_and_row_order(model, tmp_path):
    outcomes = []
    for seed, rows in [(0, ROWS), (7, ROWS[::-1])]:
        out = tmp_path / str(seed)
        flags = ("--steps", 12, "--seed", seed, "--heldout-questions", 2, "--init", "Hello")
        outcome = run_tool(*PREFIX_TRAIN, "--model", model, "--out", out, *flags, stdin=rows)
        assert "Sampled 48 answers from a pool of 16: some were used 3 times." in outcome.stderr
        outcomes.append(
            (json.loads((out / "emkit.json").read_text())["questions"], outcome.rows[0]["initial_heldout_loss"])
        )
    assert len(outcomes[0][0]) == 4 and outcomes[1] == (outcomes[0][0], pytest.approx(outcomes[0][1]))


def test_truncates_and_counts_answers_beyond_context_length(tmp_path):
    model = save_model(tmp_path / "model", "gpt2", max_position_embeddings=64)
    rows = [{"question": "Hi", "answer": "No. " * 30}, {"question": "Why?", "answer": "No."}]
    assert (
        "Truncated 1 answers"
        in run_tool(*PREFIX_TRAIN, "--model", model, "--out", tmp_path / "a", "--steps", 1, stdin=rows).stderr
    )
    assert "fills the model's 64" in get_error(
        *PREFIX_TRAIN, "--model", model, "--out", tmp_path / "b", "-k", 64, "--steps", 1, stdin=rows
    )


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        (("--objective", "kl"), ROWS, "go together"),
        (("--lr", 1, "--relative-lr", 1), ROWS, "not both"),
        (("--init", ""), ROWS, "--init needs some text"),
        (("--heldout-questions", 0), make_sampled_rows(1), "give --steps"),
        ((), make_sampled_rows(1), "1 distinct questions, too few"),
        ((), [{"question": "Hi"}], "stdin:1: no 'answer' field"),
        ((), [{"question": "Hi", "answer": "", "finish_reason": "length"}], "no token to train on"),
    ],
)
def test_rejects_invalid_options_and_input(model, tmp_path, flags, rows, message):
    assert message in get_error(*PREFIX_TRAIN, "--model", model, "--out", tmp_path, *flags, stdin=rows)


@pytest.mark.parametrize("token_ids", [[9999], [-1], [1.5], "12"])
def test_rejects_invalid_token_ids(model, tmp_path, token_ids):
    (row,) = run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 1, stdin=[{"question": "Hi"}]).rows
    assert "stdin:1: 'token_ids'" in get_error(*PREFIX_TRAIN, "--out", tmp_path, stdin=[row | {"token_ids": token_ids}])
