"""Tests that the fallback engine (transformers' `generate`) gives the same tokens with and without batching."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from commands import run_tool
from emkit_sample.engine.plain import PlainEngine
from tiny_models import build_tokenizer, save_model, save_prefix

QUESTIONS = [{"question": "why " * (1 + 5 * i % 7), "max_tokens": 3 + 4 * i % 9} for i in range(5)]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, "tie_word_embeddings": False}
ATTENTION = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
# Maps each architecture to (config, expected batch size). BART cannot batch padded prompts, and RWKV cannot batch.
FAMILIES = {
    "bloom": ({"n_head": 4}, 10),
    "mixtral": (ATTENTION | {"num_local_experts": 4}, 10),
    "qwen3_5_text": (
        ATTENTION | LINEAR | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
        10,
    ),
    "bart": ({"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.2}, 2),
    "rwkv": ({}, 1),
}


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, generate = [], PlainEngine._generate
    monkeypatch.setattr(PlainEngine, "_generate", lambda *args: sizes.append(len(args[2])) or generate(*args))
    return sizes


def sample_tokens(model, *args, questions=QUESTIONS):
    rows = run_tool("sample", "--model", model, "-n", 2, "--tokens", *args, stdin=questions).rows
    return [row["token_ids"] for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_tokens_equal_unbatched_tokens(tmp_path, batch_sizes, family):
    (family_config, batch_size), tokenizer = FAMILIES[family], build_tokenizer("chatml_identity")
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **SHAPE, **family_config)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    batched_ids = sample_tokens(tmp_path)
    assert batch_sizes == [batch_size] * (10 // batch_size)
    assert batched_ids == sample_tokens(tmp_path, "--batch-size", 1)


def test_soft_prefix_is_inserted_at_the_right_position_in_padded_prompts(tiny_model, tmp_path):
    model = tiny_model("gpt2")
    assert sample_tokens(model, "--prefix", save_prefix(tmp_path, model)) == sample_tokens(
        model, "--system", "Be brief."
    )


def test_batching_a_long_prompt_with_a_long_answer_does_not_overflow_position_embeddings(tmp_path):
    model = save_model(tmp_path, "gpt2", max_position_embeddings=128)
    questions = [{"question": "why " * 20, "max_tokens": 2}, {"question": "Hi", "max_tokens": 70}]
    assert sample_tokens(model, questions=questions) == sample_tokens(model, "--batch-size", 1, questions=questions)


def test_halves_the_batch_size_when_out_of_memory(tiny_model, monkeypatch):
    expected, generate = sample_tokens(tiny_model("gpt2")), PlainEngine._generate

    def generate_with_memory_limit(engine, condition, batch, stops):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return generate(engine, condition, batch, stops)

    monkeypatch.setattr(PlainEngine, "_generate", generate_with_memory_limit)
    assert sample_tokens(tiny_model("gpt2")) == expected
