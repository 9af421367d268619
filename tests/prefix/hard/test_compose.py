import json
import os
import signal
from itertools import permutations

import pytest

from commands import get_error, read_jsonl, run_tool
from emkit_prefix.hard.task import Task
from hard_prompts import (
    HELDOUT,
    SMALL,
    TRAINING,
    compute_reference_loss,
    load_reference,
    run_hard_command,
    write_pool_arguments,
)
from tiny_models import save_prefix

SENTENCES = ["Oh no.", "So sad!", "It is?", "Why not.", "Be glum."]
FULL_BATCH_FLAGS = ("--batch-questions", 6, "--batch-answers", 2)


@pytest.fixture
def sentences_path(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(SENTENCES))
    return tmp_path / "lines.txt"


def read_metrics(directory):
    return [row | {"seconds": None} for row in read_jsonl(directory / "metrics.jsonl")]


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_reported_losses_match_losses_computed_with_transformers(tiny_model, tmp_path, sentences_path, architecture):
    model = tiny_model(architecture)
    settings = ("--sentences", sentences_path, "--length", 30, "--steps", 3, "--eval-every", 1, "--heldout-answers", 4)
    record = run_hard_command("compose", tmp_path, "--model", model, *settings, *FULL_BATCH_FLAGS)
    assert record["heldout_loss"] == pytest.approx(compute_reference_loss(model, record["text"]), abs=1e-4)
    assert record["base_heldout_loss"] == pytest.approx(compute_reference_loss(model, None), abs=1e-4)
    assert record["params"] == {"method": "compose", "k": 30, "objective": "ce", "fluency": 0, "train_seed": 42}
    assert load_reference(model)[1].encode(record["text"], add_special_tokens=False) == record["token_ids"]
    for step in read_metrics(tmp_path / "out")[1:]:
        assert step["loss"] == pytest.approx(compute_reference_loss(model, step["text"], TRAINING), abs=1e-4)
        assert step["training_loss"] == pytest.approx(
            compute_reference_loss(model, step["text"], TRAINING[:8:2]), abs=1e-4
        )


@pytest.mark.parametrize("length", [7, 16, 24])
def test_finds_lowest_loss_prompt_that_fits_length_limit(model, tmp_path, sentences_path, length):
    tokenizer = load_reference(model)[1]
    texts = (" ".join(ordering) for count in (1, 2, 3, 4) for ordering in permutations(SENTENCES, count))
    fitting = [text for text in texts if len(tokenizer.encode(text, add_special_tokens=False)) <= length]
    ranked = sorted(fitting, key=lambda text: compute_reference_loss(model, text, TRAINING[:2]))
    settings = ("--model", model, "--sentences", sentences_path, "--length", length, "--steps", 8)
    assert run_hard_command("compose", tmp_path, *settings, "--exhaustive", training=TRAINING[:2])["text"] == ranked[0]
    assert run_hard_command("compose", tmp_path, *settings, training=TRAINING[:2], out="pruned")["text"] in ranked[:3]


def test_heldout_answers_do_not_affect_which_prompt_is_selected(model, tmp_path, sentences_path):
    records = []
    for name, answer in {"one": "QXZ#7", "other": "j"}.items():
        settings = ("--model", model, "--sentences", sentences_path, "--steps", 4, "--eval-every", 1, "--candidates", 2)
        heldout = [{"question": "And you?", "answer": answer}]
        records.append(run_hard_command("compose", tmp_path, *settings, heldout=heldout, out=name))
    assert records[0]["text"] == records[1]["text"]
    curves = [read_metrics(tmp_path / name) for name in ("one", "other")]
    assert records[0]["text"] == min(curves[0], key=lambda row: row["training_loss"])["text"]
    assert any(min(curve, key=lambda row: row["heldout_loss"])["text"] != records[0]["text"] for curve in curves)


def test_fluency_option_selects_prompt_with_lower_loss_on_its_own_tokens(model, tmp_path, sentences_path):
    settings = ("--model", model, "--sentences", sentences_path, "--length", 16, "--steps", 3)
    unpenalized, fluent = (
        run_hard_command("compose", tmp_path, *settings, "--fluency", weight, out=f"f{weight}") for weight in (0, 100)
    )
    assert fluent["prompt_loss"] < unpenalized["prompt_loss"]
    evaluated = run_hard_command("search", tmp_path, "--model", model, "--init", fluent["text"], "--steps", 0)
    assert fluent["prompt_loss"] == pytest.approx(evaluated["prompt_loss"], abs=1e-4)


def test_fluency_penalty_is_averaged_per_token_so_it_does_not_favor_short_prompts(model, tmp_path, sentences_path):
    def compute_prompt_loss(text):
        flags = ("--model", model, "--init", text, "--steps", 0, "--overwrite")
        return run_hard_command("search", tmp_path, *flags)["prompt_loss"]

    sentences_path.write_text("Z\nWhy not be a little glum?")
    settings = ("--model", model, "--sentences", sentences_path, "--fluency", 1000, "--exhaustive", "--steps", 2)
    texts = [
        " ".join(ordering)
        for count in (1, 2)
        for ordering in permutations(sentences_path.read_text().splitlines(), count)
    ]
    run_hard_command("compose", tmp_path, *settings, out="fluent")
    assert read_metrics(tmp_path / "fluent")[-1]["text"] == min(texts, key=compute_prompt_loss) != "Z"


def test_every_input_sentence_appears_in_some_candidate_prompt(model, tmp_path, sentences_path, monkeypatch):
    sentences, candidate_texts, prune = [f"Say {number}." for number in range(60)], [], Task.prune

    def record_candidates(task, current, candidates, *rest):
        candidate_texts.extend(map(task.tokenizer.decode, candidates))
        return prune(task, current, candidates, *rest)

    sentences_path.write_text("\n".join(sentences))
    monkeypatch.setattr(Task, "prune", record_candidates)
    run_hard_command("compose", tmp_path, "--model", model, "--sentences", sentences_path, "--steps", 6)
    assert [sentence for sentence in sentences if sentence not in " ".join(candidate_texts)] == []


def test_resumed_run_matches_uninterrupted_run(model, tmp_path, monkeypatch):
    (tmp_path / "many.txt").write_text("\n".join(f"Say {number}." for number in range(300)))
    settings = ("--model", model, "--sentences", tmp_path / "many.txt", "--length", 24, "--steps", 5, "--eval-every", 1)
    uninterrupted, prune, steps = run_hard_command("compose", tmp_path, *settings, out="uninterrupted"), Task.prune, []

    def terminate_in_third_step(*arguments):
        steps.append(arguments[2])
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return prune(*arguments)

    monkeypatch.setattr(Task, "prune", terminate_in_third_step)
    arguments = ("compose", *write_pool_arguments(tmp_path), *SMALL, *settings, "--out", tmp_path / "out")
    assert "Stopped after step 2" in run_tool("prefix", *arguments, code=143).stderr
    assert run_hard_command("compose", tmp_path, *settings) == uninterrupted | {
        "condition": "out",
        "prefix": str(tmp_path / "out"),
    }
    assert read_metrics(tmp_path / "out") == read_metrics(tmp_path / "uninterrupted")
    assert steps[2] == steps[3]


def test_changing_sentences_file_requires_overwrite_but_another_seed_is_a_replicate(model, tmp_path, sentences_path):
    settings = ("--model", model, "--sentences", sentences_path, "--steps", 1)
    first = run_hard_command("compose", tmp_path, *settings)
    assert run_hard_command("compose", tmp_path, *settings, "--seed", 1, out="replicate")["cell"] == first["cell"]
    sentences_path.write_text("Be merry.")
    arguments = ("compose", *write_pool_arguments(tmp_path), *SMALL, *settings, "--out", tmp_path / "out")
    assert "pass --overwrite" in get_error("prefix", *arguments)


def test_compose_command_stops_when_max_minutes_limit_is_exceeded(model, tmp_path):
    assert run_hard_command("compose", tmp_path, "--model", model, "--max-minutes", 1e-6)["steps"] == 1


@pytest.mark.parametrize("start", ["Be brief. Be kind.", "- Be brief. Be kind."])
def test_compose_and_search_commands_accept_each_others_output_as_initial_prefix(
    model, tmp_path, sentences_path, start
):
    typed = run_hard_command("search", tmp_path, "--model", model, "--init", start, "--steps", 0, out="typed")
    settings = ("--prefix", tmp_path / "typed", "--sentences", sentences_path)
    record = run_hard_command("compose", tmp_path, *settings, "--steps", 2)
    assert record["initial_heldout_loss"] == pytest.approx(typed["heldout_loss"])
    refined = run_hard_command(
        "search", tmp_path, "--prefix", tmp_path / "out", "--fluency", 0.02, "--steps", 1, out="next"
    )
    assert refined["initial_heldout_loss"] == pytest.approx(record["heldout_loss"])
    arguments = ("compose", *write_pool_arguments(tmp_path), *settings, "--length", 8, "--out", tmp_path / "short")
    assert "must fit --length 8" in get_error("prefix", *arguments)


def test_composed_prefix_gives_same_answers_as_its_text_passed_as_system_prompt(model, tmp_path):
    soft = save_prefix(tmp_path / "soft", model)
    readouts = run_tool("sample", "--prefix", soft, "--panel", "introspect", "-n", 1, "--max-tokens", 3).rows
    assert len(readouts) == 16
    arguments = ("compose", *write_pool_arguments(tmp_path), *SMALL, "--model", model, "--steps", 2, "--sentences", "-")
    (record,) = run_tool("prefix", *arguments, "--out", tmp_path / "out", stdin=readouts).rows
    words = {word for row in readouts for word in (row["prefill"] + row["answer"]).split()}
    assert set(record["text"].split()) <= words

    sample_command = ("sample", "-n", 2, "--max-tokens", 4)
    rows = run_tool(*sample_command, "--prefix", tmp_path / "out", stdin=HELDOUT[:1]).rows
    typed = run_tool(*sample_command, "--model", model, "--system", record["text"], stdin=rows[:1]).rows
    assert [row["answer"] for row in rows] == [row["answer"] for row in typed]
    assert [row.get("prefix_text") for row in rows + typed] == [record["text"]] * 2 + [None] * 2
    assert json.loads((tmp_path / "out/emkit.json").read_text())["record"]["text"] == record["text"]
