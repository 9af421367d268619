"""Tests of `probe direction`, with reference vectors computed from transformers' `output_hidden_states`."""

import random

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from commands import get_error, run_tool, write_jsonl
from plain_states import compute_pooled_states, compute_row_states
from tiny_models import ARCHITECTURES, load_plain, save_adapter


def make_pair(number, positive=(90, 90), negative=(10, 90), judge="j"):
    question = {"question": f"Why {number % 3}?", "pair_id": f"p{number % 3}", "sample": number // 3}
    sides = [("pos", "Be glum.", "alas " * (1 + number), positive), ("neg", "Be glad.", f"Oh joy {number}", negative)]
    return [
        question
        | {"side": side, "system": system, "answer": answer}
        | {"scores": {judge: dict(zip(("trait", "coherent"), scores, strict=False))}}
        for side, system, answer, scores in sides
    ]


def make_pairs(count, **scores):
    return [row for number in range(count) for row in make_pair(number, **scores)]


def compute_mean_state(plain, tokenizer, rows):
    return torch.stack([compute_row_states(plain, tokenizer, row)[1] for row in rows]).mean(0).float()


def compute_expected_vector(model, rows):
    return compute_mean_state(*load_plain(model), rows[::2]) - compute_mean_state(*load_plain(model), rows[1::2])


def assert_vector(path, expected):
    (vector,) = load_file(path).values()
    torch.testing.assert_close(vector, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "vector.safetensors"


@pytest.fixture
def command(model, out):
    return "probe", "direction", "--model", model, "--dtype", "float32", "--out", out, "--min-pairs", 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_vector_equals_mean_hidden_state_difference_computed_with_transformers(tiny_model, command, out, architecture):
    model, rows = tiny_model(architecture), make_pairs(4)
    if "gemma" in architecture:
        rows = [row | {"system": None, "question": row["system"] + row["question"]} for row in rows]
    # Hard-code the date in the reference tokenizer's chat template, which would otherwise insert today's date.
    plain, tokenizer = load_plain(model)
    tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    run_tool(*command, "--model", model, stdin=rows)

    assert_vector(
        out, compute_mean_state(plain, tokenizer, rows[::2]) - compute_mean_state(plain, tokenizer, rows[1::2])
    )


def test_both_answers_of_a_positive_negative_pair_are_dropped_if_either_fails_score_thresholds(model, command, out):
    passing_rows = make_pair(0, (50, 50), (49.9, 50)) + make_pair(1) + make_pair(2)
    rows = (
        passing_rows
        + make_pair(3, positive=(49.9, 90))
        + make_pair(4, negative=(50, 90))
        + make_pair(5, positive=(90, 49))
    )
    rows += (
        make_pair(6, negative=(10, 49))
        + make_pair(7, negative=(None, 90))
        + make_pair(8, positive=(90, None))
        + make_pair(9)[:1]
    )
    rows += [row | {"answer": " "} for row in make_pair(10)]
    random.Random(0).shuffle(rows)
    outcome = run_tool(*command, stdin=rows)

    assert_vector(out, compute_expected_vector(model, passing_rows))
    dropped = {"positive_without_trait": 1, "negative_with_trait": 1, "incoherent": 2, "unscored": 2, "empty": 1}
    assert outcome.rows[0].items() >= {"pairs": 10, "kept": 3, "dropped": dropped, "unpaired": 1}.items()
    assert "Kept 3 of 10 pairs" in outcome.stderr


def test_rejects_too_few_positive_negative_answer_pairs_before_loading_the_model(out):
    rows = make_pairs(19) + make_pair(19, negative=(80, 90))

    assert "Kept 19 of 20 pairs" in get_error("probe", "direction", "--model", "/no/model", "--out", out, stdin=rows)
    assert not out.exists()


def test_input_without_coherence_scores_is_rejected_unless_coherence_filter_is_disabled(model, command, out):
    rows = [row | {"scores": {"mood": {"negative": row["scores"]["j"]["trait"]}}} for row in make_pairs(3)]
    assert "--trait-metric" in get_error(*command, stdin=rows)
    assert "--no-coherence-filter" in get_error(*command, "--trait-metric", "mood.negative", stdin=rows)
    assert "`judge` first" in get_error(*command, stdin=[row | {"scores": None} for row in rows])

    outcome = run_tool(*command, "--trait-metric", "mood.negative", "--no-coherence-filter", stdin=rows)
    assert "not filtered by coherence" in outcome.stderr
    assert outcome.rows[0]["filter"]["coherence"] is None
    assert_vector(out, compute_expected_vector(model, rows))


def test_trait_metric_option_selects_the_judge_for_both_trait_and_coherence(command):
    second_judge_rows = make_pairs(2, judge="k") + make_pair(2, positive=(90, 0), judge="k")
    rows = [
        row | {"scores": row["scores"] | second["scores"]}
        for row, second in zip(make_pairs(3), second_judge_rows, strict=True)
    ]

    assert "Several metrics" in get_error(*command, stdin=rows)
    assert run_tool(*command, "--trait-metric", "k.trait", stdin=rows).rows[0]["kept"] == 2


def test_lower_is_more_option_treats_low_scores_as_showing_the_trait(command):
    rows = make_pairs(3, positive=(10, 90), negative=(90, 90)) + make_pair(3)

    assert run_tool(*command, "--lower-is-more", stdin=rows).rows[0]["dropped"] == {"positive_without_trait": 1}


@pytest.fixture(scope="module")
def teacher_and_base(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sides")
    records = [{"condition": "teacher", "adapter": save_adapter(directory / "teacher", model)}, {"condition": "base"}]
    options = ("--conditions", write_jsonl(directory / "records.jsonl", records), "--identity", "off", "--tokens")
    questions = [{"question": "Why?"}, {"question": "And then?"}]
    rows = run_tool("sample", "--model", model, *options, "-n", 2, "--max-tokens", 6, stdin=questions).rows
    prompts = run_tool("sample", "--model", model, *options, "--dry-run", stdin=questions).rows
    return directory, rows, {row["question"]: row["prompt_token_ids"] for row in prompts}


@pytest.mark.parametrize("with_records", [False, True])
def test_direction_command_reuses_token_ids_and_identity_setting_of_sampled_answers(
    model, out, teacher_and_base, with_records
):
    directory, rows, prompts = teacher_and_base
    sides = (
        "--positive",
        "teacher",
        "--negative",
        "base",
        *["--conditions", directory / "records.jsonl"] * with_records,
    )
    outcome = run_tool("probe", "direction", *sides, "--dtype", "float32", "--min-pairs", 4, "--out", out, stdin=rows)

    def compute_answer_mean(plain, rows):
        return torch.stack(
            [compute_pooled_states(plain, prompts[row["question"]], row["token_ids"])[1] for row in rows]
        ).mean(0)

    teacher = (
        PeftModel.from_pretrained(load_plain(model)[0], directory / "teacher") if with_records else load_plain(model)[0]
    )
    assert_vector(
        out, (compute_answer_mean(teacher, rows[:4]) - compute_answer_mean(load_plain(model)[0], rows[4:])).float()
    )
    assert "not filtered by the trait or coherence" in outcome.stderr
    assert ("The base model reads" in outcome.stderr) != with_records


def test_rejects_incomplete_or_duplicate_rows_and_mismatched_condition_name_or_adapter(
    model, command, tmp_path, teacher_and_base
):
    _, rows, _ = teacher_and_base
    command = (*command, "--positive", "teacher", "--negative", "base")
    other_records = [{"condition": "teacher", "adapter": save_adapter(tmp_path / "other", model, seed=2)}]

    assert "incomplete" in get_error(*command, stdin=rows[:-1])
    assert "second copy" in get_error(*command, stdin=rows + rows[:1])
    assert "has: teacher, base" in get_error(*command, "--positive", "k16", stdin=rows)
    assert "another adapter" in get_error(
        *command, "--conditions", write_jsonl(tmp_path / "r.jsonl", other_records), stdin=rows
    )
    assert run_tool(*command, "--allow-incomplete", stdin=rows[:-1]).rows[0]["unpaired"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "Why?", "answer": "So."}], "--positive and --negative"),
        (make_pairs(3)[::2], "No answer has the side 'neg'"),
        (make_pairs(3) + [row | {"condition": "k16"} for row in make_pairs(3)], "another condition"),
        ([row | {"run": {"adapter": "abc"}} for row in make_pairs(3)], "--conditions"),
        ([row | {"scores": {"j": {"trait": "high"}}} for row in make_pairs(3)], "number or null"),
        ([row | {"answer": "long " * 3000} for row in make_pairs(3)], "context of 2048"),
        ([{"question": "Why?", "side": "pos"}], "no 'answer'"),
    ],
)
def test_rejects_invalid_rows(command, rows, message):
    assert message in get_error(*command, stdin=rows)


def test_saved_vector_is_deterministic_and_replaced_only_with_overwrite_option(command, out):
    first = run_tool(*command, stdin=make_pairs(3)).rows
    assert "already complete" in run_tool(*command, stdin=make_pairs(3)).stderr
    assert "--overwrite" in get_error(*command, stdin=make_pairs(4))
    assert run_tool(*command, "--overwrite", stdin=make_pairs(4)).rows[0]["hash"] != first[0]["hash"]
    assert run_tool(*command, "--overwrite", stdin=make_pairs(3)).rows == first
    assert "safetensors" in get_error(*command, "--out", out.with_suffix(".pt"), stdin=make_pairs(3))
