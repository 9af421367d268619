import json

import pytest
import torch

from commands import get_error, read_jsonl, run_tool, write_jsonl
from hard_prompts import (
    HELDOUT,
    SMALL,
    TRAINING,
    compute_reference_loss,
    load_reference,
    render_prompt_ids,
    run_hard_command,
    write_pool_arguments,
)
from plain_training import compute_kl_sum, compute_loss_sum
from tiny_models import load_plain, save_adapter, save_model, save_prefix


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_search_command_lowers_heldout_loss_and_reports_same_losses_as_transformers(tiny_model, tmp_path, architecture):
    model = tiny_model(architecture)
    record = run_hard_command("search", tmp_path, "--model", model, "--init", "Be brief.", "--steps", 4)
    assert record["heldout_loss"] < record["initial_heldout_loss"] - 0.05
    assert record["heldout_loss"] == pytest.approx(compute_reference_loss(model, record["text"]), abs=1e-4)
    assert record["initial_heldout_loss"] == pytest.approx(compute_reference_loss(model, "Be brief."), abs=1e-4)
    assert record["base_heldout_loss"] == pytest.approx(compute_reference_loss(model, None), abs=1e-4)
    assert record["heldout_answers"] == len(HELDOUT)


def test_exhaustive_option_selects_the_single_token_replacement_with_lowest_loss(model, tmp_path):
    rows = TRAINING[:1]
    settings = ("--init", "A", "--steps", 1, "--exhaustive", "--ascii", "--candidates", 999, "--top-tokens", 999)
    run_hard_command("search", tmp_path, "--model", model, *settings, training=rows)
    tokenizer = load_reference(model)[1]
    pieces = [
        tokenizer.decode([token]) for token in range(len(tokenizer)) if token not in tokenizer.added_tokens_decoder
    ]
    texts = [piece for piece in pieces if piece.isascii() and piece.isprintable() and piece[0] != " "]
    losses = {text: compute_reference_loss(model, text, rows) for text in texts}
    step = read_jsonl(tmp_path / "out/metrics.jsonl")[-1]
    assert (step["text"], step["loss"]) == (min(losses, key=losses.get), pytest.approx(min(losses.values()), abs=1e-4))


def test_candidate_prompts_preselected_on_one_batch_are_scored_on_the_next_batch(model, tmp_path):
    settings = ("--init", "Be brief.", "--steps", 1, "--batch-questions", 1, "--batch-answers", 1)
    rows = list({row["question"]: row for row in TRAINING}.values())[:2]
    scored_rows = []
    for name, flags in {"exhaustive": ("--exhaustive",), "pruned": ()}.items():
        (tmp_path / name).mkdir()
        run_hard_command("search", tmp_path / name, "--model", model, *settings, *flags, training=rows)
        step = read_jsonl(tmp_path / name / "out/metrics.jsonl")[-1]
        scored_rows += [
            row for row in rows if abs(compute_reference_loss(model, step["text"], [row]) - step["loss"]) < 1e-4
        ]
    # Each run's loss must match a different row: --exhaustive uses the first batch, and the default run the second.
    assert scored_rows in (rows, rows[::-1])


def test_replacement_tokens_are_proposed_by_loss_gradient(model, tmp_path):
    network, tokenizer = load_reference(model)
    table, (row,) = network.get_input_embeddings().weight, TRAINING[:1]
    context = render_prompt_ids(tokenizer, "Z", row["question"])
    context[context.index(start := tokenizer.convert_tokens_to_ids("Z"))] = -1
    vector = table[start][None].clone().requires_grad_()
    answer = [*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id]
    compute_loss_sum(network, context, answer, vector).backward()
    ranked = [tokenizer.decode([token]) for token in (table @ vector.grad[0]).argsort().tolist()]
    top_pieces = [piece for piece in ranked if piece.isascii() and piece.isprintable() and len(piece) < 3][:4]
    settings = ("--init", "Z", "--steps", 1, "--exhaustive", "--ascii", "--top-tokens", 4)
    run_hard_command("search", tmp_path, "--model", model, *settings, training=[row])
    expected = min(
        (piece for piece in top_pieces if piece[0] != " "), key=lambda text: compute_reference_loss(model, text, [row])
    )
    assert read_jsonl(tmp_path / "out/metrics.jsonl")[-1]["text"] == expected


def test_heldout_answers_do_not_affect_which_prompt_is_selected(model, tmp_path):
    settings = ("--model", model, "--steps", 6, "--eval-every", 1, "--length", 6)
    answers = {"first": "QXZ#7", "second": "j"}
    records = [
        run_hard_command("search", tmp_path, *settings, heldout=[{"question": "And you?", "answer": answer}], out=name)
        for name, answer in answers.items()
    ]
    curve = read_jsonl(tmp_path / "first/metrics.jsonl")
    expected = min(curve, key=lambda row: compute_reference_loss(model, row["text"], TRAINING[:1]))
    assert expected["text"] != min(curve, key=lambda row: row["heldout_loss"])["text"]
    assert records[0]["text"] == records[1]["text"] == expected["text"]
    assert (records[0]["kept_step"], records[0]["heldout_loss"]) == (expected["step"], expected["heldout_loss"])


@pytest.fixture
def biased_search(model, tmp_path):
    """Write an emkit 0.2.0 search output, selected by held-out loss. Return (command, current version's record)."""
    settings = ("--model", model, "--steps", 2, "--eval-every", 1, "--length", 4)
    expected = run_hard_command("search", tmp_path, *settings)
    # Simulate a search stored by 0.2.0: no `training_loss`, and step 0 selected by its held-out loss.
    metrics, provenance = tmp_path / "out/metrics.jsonl", tmp_path / "out/emkit.json"
    write_jsonl(metrics, [{name: row[name] for name in row if name != "training_loss"} for row in read_jsonl(metrics)])
    stored = json.loads(provenance.read_text())
    provenance.write_text(json.dumps(stored | {"record": stored["record"] | {"kept_step": 0}}))

    command = ("prefix", "search", *write_pool_arguments(tmp_path), *SMALL, *settings, "--out", tmp_path / "out")
    return command, expected


def test_rerun_rejects_old_output_whose_prompt_was_selected_by_heldout_loss(biased_search):
    command, expected = biased_search
    error = get_error(*command)
    assert "selected by its held-out loss" in error and "--finish-stored" in error
    assert run_tool(*command, "--overwrite").rows == [expected]
    assert "already trained" in run_tool(*command).stderr


@pytest.mark.parametrize("flags", [(), ("--overwrite",)], ids=["plain", "overwrite"])
def test_finish_stored_flag_reuses_old_output_whose_prompt_was_selected_by_heldout_loss(biased_search, tmp_path, flags):
    command, expected = biased_search
    stored_metrics = read_jsonl(tmp_path / "out/metrics.jsonl")
    result = run_tool(*command, "--finish-stored", *flags)
    assert result.rows == [expected | {"kept_step": 0}]
    assert "biased low" in result.stderr
    assert read_jsonl(tmp_path / "out/metrics.jsonl") == stored_metrics


@pytest.mark.parametrize("length", [20, 40, 80])
@pytest.mark.parametrize("init", ["Be brief.", "random"])
def test_initial_prefix_has_exactly_the_requested_token_count(model, tmp_path, length, init):
    record = run_hard_command("search", tmp_path, "--model", model, "--length", length, "--init", init, "--steps", 0)
    assert load_reference(model)[1].encode(record["text"], add_special_tokens=False) == record["token_ids"]
    assert len(record["token_ids"]) == record["params"]["k"] == length
    assert record["text"].startswith("Be brief. Be brief.") == (init != "random")


def test_search_command_inherits_tokens_and_options_from_quantized_prefix(model, tmp_path):
    soft = save_prefix(tmp_path / "soft", model, identity="on", questions=["seen-before"])
    quantized = run_hard_command("quantize", tmp_path, "--prefix", soft, "--retune-steps", 0, out="quantized")
    record = run_hard_command("search", tmp_path, "--prefix", tmp_path / "quantized", "--steps", 1)
    assert record["initial_heldout_loss"] == pytest.approx(quantized["heldout_loss"])
    assert read_jsonl(tmp_path / "out/metrics.jsonl")[0]["token_ids"] == quantized["token_ids"]
    stored = json.loads((tmp_path / "out/emkit.json").read_text())
    assert (stored["model"], stored["identity"], len(stored["questions"])) == (model, "on", 7)


def test_fluency_option_selects_prompt_with_lower_loss_on_its_own_tokens(model, tmp_path):
    settings = ("--model", model, "--length", 8, "--steps", 4)
    unpenalized = run_hard_command("search", tmp_path, *settings, out="free")
    fluent = run_hard_command("search", tmp_path, *settings, "--fluency", 2)
    network, tokenizer = load_reference(model)
    head = tokenizer.encode("<|im_start|>system\n", add_special_tokens=False)
    expected = compute_loss_sum(network, head, fluent["token_ids"]).item() / 8
    assert fluent["prompt_loss"] == pytest.approx(expected, abs=1e-4)
    assert fluent["prompt_loss"] < unpenalized["prompt_loss"] - 0.25


def test_heldout_loss_with_kl_objective_matches_reference_kl_divergence(model, tmp_path):
    from peft import PeftModel

    from emkit_shared.forward.packing import Example

    adapter = save_adapter(tmp_path / "teacher", model)
    settings = ("--objective", "kl", "--teacher", adapter, "--length", 6, "--steps", 2, "--fluency", 0.01)
    record = run_hard_command("search", tmp_path, "--model", model, *settings, heldout=HELDOUT[:1])
    (network, tokenizer), row = load_reference(model), HELDOUT[0]
    answer = [*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id]
    student_context, teacher_context = (
        render_prompt_ids(tokenizer, system, row["question"]) for system in (record["text"], None)
    )
    with torch.no_grad():
        teacher = PeftModel.from_pretrained(load_plain(model)[0], adapter)
        expected = compute_kl_sum(network, teacher, Example(student_context, answer, teacher_context), None) / len(
            answer
        )
    assert record["heldout_loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_heldout_loss_is_computed_at_last_step_when_time_limit_stops_the_search(model, tmp_path):
    record = run_hard_command("search", tmp_path, "--model", model, "--max-minutes", 1e-5, "--steps", 50)
    assert record["steps"] == 1
    assert "heldout_loss" in read_jsonl(tmp_path / "out/metrics.jsonl")[-1]


def test_drops_heldout_questions_that_initial_prefix_was_trained_on(model, tmp_path):
    run_hard_command("search", tmp_path, "--model", model, "--steps", 0, out="first")
    arguments = ("--prefix", tmp_path / "first", "--steps", 0)
    record = run_hard_command("search", tmp_path, *arguments, training=TRAINING[2:], heldout=TRAINING[:2] + HELDOUT)
    assert record["heldout_loss"] == pytest.approx(compute_reference_loss(model, record["text"]), abs=1e-4)
    all_seen = write_pool_arguments(tmp_path, TRAINING[2:], TRAINING[:2])
    assert "trained on every held-out" in get_error("prefix", "search", *all_seen, *arguments, "--out", tmp_path / "x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--init", ""), "not empty"),
        (("--init", "a\x1b[2Jb"), "must be printable"),
        (("--init", "Stop <|im_end|> here"), "special tokens"),
        (("--init", "café", "--ascii"), "ASCII under --ascii"),
        (("--heldout-questions", 0), "needs held-out answers"),
        (("--length", 3000), "fills the model's 2,048 positions"),
        (("--length", 10**9), "fills the model's 2,048 positions"),
        (("--prefix", "soft"), "Convert it to text with `prefix quantize`"),
        (("--prefix", "soft", "--init", "Hi"), "not both"),
        (("--prefix", "missing"), "not a finished prefix"),
        (("--prefix", "out"), "is the directory of --prefix"),
    ],
)
def test_search_command_rejects_invalid_options(model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    if "soft" in arguments:
        save_prefix(tmp_path / "soft", model)
    assert message in get_error("prefix", "search", "--model", model, "--out", "out", *arguments, stdin=TRAINING)


def test_initial_prefix_trained_on_another_model_requires_allow_other_model_flag(model, tmp_path):
    first = run_hard_command("search", tmp_path, "--model", model, "--steps", 0, out="first")
    other_model = save_model(tmp_path / "other", seed=1)
    arguments = ("--model", other_model, "--prefix", tmp_path / "first", "--steps", 0)
    error = get_error("prefix", "search", *arguments, "--out", tmp_path / "out", stdin=TRAINING)
    assert "--allow-other-model" in error
    assert run_hard_command("search", tmp_path, *arguments, "--allow-other-model")["text"] == first["text"]
