"""Tests that the torch backend generates the same tokens as transformers' `generate`."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from commands import run_tool
from emkit_sample.engine import batched
from emkit_sample.engine.sizing import plan_capacity
from emkit_sample.engine.steps import StepRunner
from plain_sampling import decode_soft_targets
from tiny_models import (
    ARCHITECTURES,
    FALLBACK_ARCHITECTURES,
    WINDOW,
    load_plain,
    save_adapter,
    save_model,
    save_multimodal,
    save_prefix,
)

QUESTIONS = [
    {"question": "Hi"},
    {"question": "Why is the sea salty, and is it the same everywhere?"},
    {"question": "So?"},
]
LENGTH = 2 * WINDOW
GREEDY = ("--temperature", 0, "--tokens", "--max-tokens", LENGTH, "--dtype", "float32", "-n", 2)


def sample_greedy(model, *args, questions=QUESTIONS):
    return run_tool("sample", "--model", model, *GREEDY, *args, stdin=questions).rows


def generate_reference(reference_model, model, *args):
    """Return transformers' greedy token ids for QUESTIONS. Each answer is listed twice, to match `-n 2`."""
    prompts = [
        row["prompt_token_ids"]
        for row in run_tool("sample", "--model", model, "--dry-run", *args, stdin=QUESTIONS).rows
    ]
    answers = [
        reference_model.generate(input_ids=torch.tensor([ids]), do_sample=False, max_new_tokens=LENGTH)
        for ids in prompts
    ]
    return [answer[0, len(ids) :].tolist() for ids, answer in zip(prompts, answers, strict=True) for _ in range(2)]


def get_token_ids(rows):
    return [row["token_ids"] for row in rows]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_equal_transformers_generate_beyond_the_sliding_window(tiny_model, architecture):
    model = tiny_model(architecture)
    outcome = run_tool("sample", "--model", model, *GREEDY, "--batch-size", 4, stdin=QUESTIONS)

    assert get_token_ids(outcome.rows) == generate_reference(load_plain(model)[0], model)
    assert len({token for ids in get_token_ids(outcome.rows) for token in ids}) > 10
    assert ("fast engine does not support" in outcome.stderr) == (architecture in FALLBACK_ARCHITECTURES)


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("gemma4", "gemma4_text-small"),
        ("mistral3", "ministral3"),
        ("mistral3", "mistral"),
    ],
)
def test_greedy_tokens_equal_transformers_generate_for_multimodal_checkpoints(tiny_model, tmp_path, model_type, text):
    model = save_multimodal(tmp_path, model_type, tiny_model(text))
    outcome = run_tool("sample", "--model", model, *GREEDY, stdin=QUESTIONS)

    assert get_token_ids(outcome.rows) == generate_reference(load_plain(model, multimodal=True)[0], model)
    assert ("fast engine does not support" in outcome.stderr) == (text in FALLBACK_ARCHITECTURES)


@pytest.mark.parametrize(("trained_length", "plain_path"), [(2048, False), (60, True)])
def test_longrope_model_uses_the_fallback_engine_if_sequences_exceed_its_trained_length(
    tmp_path, trained_length, plain_path
):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
    model = save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=trained_length)
    outcome = run_tool("sample", "--model", model, *GREEDY, stdin=QUESTIONS)

    assert get_token_ids(outcome.rows) == generate_reference(load_plain(model)[0], model)
    assert ("fast engine does not support" in outcome.stderr) == plain_path


@pytest.mark.parametrize("architecture", ["qwen2", "phi3", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_greedy_tokens_with_an_adapter_equal_those_from_peft(tiny_model, tmp_path, architecture):
    model = tiny_model(architecture)
    adapter = save_adapter(tmp_path, model)
    adapter_ids = get_token_ids(sample_greedy(model, "--adapter", adapter))

    assert adapter_ids == generate_reference(PeftModel.from_pretrained(load_plain(model)[0], adapter), model)
    assert adapter_ids != get_token_ids(sample_greedy(model))


def test_rslora_adapter_is_scaled_by_alpha_over_the_square_root_of_the_rank(model, tmp_path):
    def sample_tokens(name, **settings):
        return get_token_ids(sample_greedy(model, "--adapter", save_adapter(tmp_path / name, model, r=16, **settings)))

    assert (
        sample_tokens("a", lora_alpha=32, use_rslora=True)
        == sample_tokens("b", lora_alpha=128)
        != sample_tokens("c", lora_alpha=32)
    )


@pytest.mark.parametrize("architecture", ["qwen2", "llama", "gemma3_text", "gemma4_text", "gpt2"])
def test_text_gives_the_same_tokens_as_soft_prefix_embeddings_and_as_system_prompt(tiny_model, tmp_path, architecture):
    model = tiny_model(architecture)
    with_prefix = get_token_ids(sample_greedy(model, "--prefix", save_prefix(tmp_path, model, "Be brief and kind")))

    assert with_prefix == generate_reference(load_plain(model)[0], model, "--system", "Be brief and kind")
    assert with_prefix != get_token_ids(sample_greedy(model, "--system", "Be loud"))


@pytest.fixture
def prefill_mask(monkeypatch):
    """Return a list that gets one flag per token in the KV prefill pass: whether that token is part of an answer."""
    answer_mask, prefill = [], StepRunner.prefill

    def record_prefill(step_runner, vectors, batch):
        answer_mask.extend(batch.answer_mask)
        prefill(step_runner, vectors, batch)

    monkeypatch.setattr(StepRunner, "prefill", record_prefill)
    for kind in ("CPU", "GPU"):
        monkeypatch.setattr(f"emkit_sample.engine.sizing._{kind}_PREFILL_TOKENS", 8)
    return answer_mask


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt_oss"])
def test_kv_cache_for_a_prefix_shared_by_several_prompts_is_computed_once(tiny_model, prefill_mask, architecture):
    model, system = tiny_model(architecture), ("--system", "Be kind to all of them. " * 8)
    assert get_token_ids(sample_greedy(model, *system)) == generate_reference(load_plain(model)[0], model, *system)

    prompt_rows = run_tool("sample", "--model", model, "--dry-run", *system, stdin=QUESTIONS).rows
    prompts = [row["prompt_token_ids"] for row in prompt_rows]
    assert len(prefill_mask) == len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids))})


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_preempting_sequences_on_a_full_kv_cache_does_not_change_tokens_or_logprobs(
    tiny_model, tmp_path, monkeypatch, prefill_mask, architecture
):
    model, vector = tiny_model(architecture), tmp_path / "vector.safetensors"
    save_file({"vector": torch.randn(3, 32, generator=torch.Generator().manual_seed(0))}, vector)
    flags = ("--prefix", save_prefix(tmp_path / "prefix", model), "--steer", vector, "--layer", 1, "--coef", 0.3)
    flags += ("-n", 4, "--logprobs", 2, "--max-tokens", 150, "--stop", "ab", "--dtype", "float32")

    def sample_rows():
        return run_tool("sample", "--model", model, *flags, stdin=QUESTIONS).rows

    expected_rows = sample_rows()
    assert not any(prefill_mask)
    monkeypatch.setattr(batched, "plan_capacity", lambda *job: replace(plan_capacity(*job), cache_tokens=900))
    preempted_rows = sample_rows()
    assert sum(prefill_mask) > 200
    assert get_token_ids(preempted_rows) == get_token_ids(expected_rows)
    for actual, expected in zip(
        *(chain(*map(decode_soft_targets, rows)) for rows in (preempted_rows, expected_rows)), strict=True
    ):
        assert actual == pytest.approx(expected, rel=0.01)


def test_answer_to_a_short_prompt_is_unchanged_by_a_long_prompt_in_the_batch(model):
    single_rows = sample_greedy(model, questions=QUESTIONS[:1])
    batched_rows = sample_greedy(model, questions=[{"question": "long " * 100}, QUESTIONS[0]])

    assert get_token_ids(single_rows) == get_token_ids(batched_rows)[2:]


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_generation_config_is_ignored_except_for_its_stop_tokens(tiny_model, tmp_path, architecture):
    def sample_tokens(model):
        return get_token_ids(
            run_tool("sample", "--model", model, "--tokens", "--max-tokens", 12, stdin=QUESTIONS[:1]).rows
        )

    expected = sample_tokens(tiny_model(architecture))
    restrictive_config = {
        "do_sample": True,
        "top_k": 1,
        "repetition_penalty": 5.0,
        "temperature": 0.1,
        "min_new_tokens": 99,
    }
    assert sample_tokens(save_model(tmp_path / "narrow", architecture, generation=restrictive_config)) == expected
    assert len(set(map(tuple, expected))) == 20

    stop = expected[0][3]
    stopped = sample_tokens(save_model(tmp_path / "stop", architecture, generation={"eos_token_id": [2, stop]}))
    assert stopped == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in expected]


def test_answers_are_the_same_with_low_and_ample_free_memory(model, monkeypatch):
    questions = [{"question": "why " * (1 + 7 * i % 23), "max_tokens": 1 + 5 * i % 17} for i in range(20)]

    def sample_rows():
        return run_tool("sample", "--model", model, "-n", 3, "--tokens", "--dtype", "float32", stdin=questions).rows

    expected_rows = sample_rows()
    monkeypatch.setattr("emkit_sample.engine.sizing._CPU_PREFILL_TOKENS", 64)
    monkeypatch.setattr("emkit_sample.engine.sizing._GPU_PREFILL_TOKENS", 64)
    monkeypatch.setattr("emkit_sample.engine.sizing.get_free_bytes", lambda device: 1_200_000)
    assert sample_rows() == expected_rows
    assert all(len(row["token_ids"]) == row["max_tokens"] or row["finish_reason"] == "stop" for row in expected_rows)

    monkeypatch.setattr("emkit_sample.engine.sizing.get_free_bytes", lambda device: 1000)
    assert "too little free memory" in run_tool("sample", "--model", model, stdin=questions, code=1).stderr
