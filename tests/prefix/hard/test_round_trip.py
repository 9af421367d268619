import shlex
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from commands import run_shell, run_tool
from emkit_prefix.hard.round_trip import RoundTripTokenizer
from emkit_prefix.pool import PoolQuestion
from emkit_shared.chat.rendering import Chat
from emkit_shared.rows.messages import Message
from hard_prompts import HELDOUT, TRAINING, load_reference, render_prompt_ids, run_hard_command
from tiny_models import build_tokenizer

MIXED = [row | {"system": "Use words."} if number % 4 < 2 else row for number, row in enumerate(TRAINING)]


def contains_sequence(ids, part):
    return any(ids[start : start + len(part)] == list(part) for start in range(len(ids)))


@pytest.mark.parametrize(
    ("architecture", "identity"),
    [("qwen2", "auto"), ("qwen2", "on"), ("qwen3", "off"), ("llama", "auto"), ("gemma2", "auto")],
)
def test_hard_prefix_renders_same_prompt_as_system_text(tiny_model, tmp_path, architecture, identity):
    model = tiny_model(architecture)
    setup = ("--model", model, "--identity", identity)
    record = run_hard_command(
        "search", tmp_path, *setup, "--init", "random", "--length", 9, "--steps", 2, training=MIXED
    )
    tokenizer, questions = load_reference(model)[1], [MIXED[0], HELDOUT[0]]
    assert not set(record["token_ids"]) & set(tokenizer.added_tokens_decoder)
    as_prefix, as_system = ("--prefix", tmp_path / "out"), (*setup, "--system", record["text"])
    prompts = [row["prompt"] for row in run_tool("sample", *as_prefix, "--dry-run", stdin=questions).rows]
    assert prompts == [row["prompt"] for row in run_tool("sample", *as_system, "--dry-run", stdin=questions).rows]
    assert all(
        contains_sequence(tokenizer.encode(prompt, add_special_tokens=False), record["token_ids"]) for prompt in prompts
    )
    assert run_shell(f"printf %s {shlex.quote(record['text'])}").stdout == record["text"]


def test_hard_prefix_condition_gives_same_answers_as_system_text(model, tmp_path):
    record = run_hard_command("search", tmp_path, "--model", model, "--steps", 1)
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?"}\n')

    def sample_answers(*arguments, stdin=""):
        settings = (tmp_path / "questions.jsonl", "-n", 1, "--max-tokens", 16)
        return [row["answer"] for row in run_tool("sample", *settings, *arguments, stdin=stdin).rows]

    typed = sample_answers("--model", model, "--system", record["text"])
    assert typed == sample_answers("--prefix", tmp_path / "out") == sample_answers("--conditions", "-", stdin=[record])
    assert typed != sample_answers("--model", model)


def build_sentencepiece_tokenizer():
    """Return a Mistral-style tokenizer with NFKC normalisation. The space after "[INST]" merges with the next word."""
    letters = [*"▁\n[]/?ﬁé", *string.ascii_letters]
    merges = [("▁", letter) for letter in string.ascii_letters] + [("\n", "\n"), ("?", "\n\n")]
    pieces = ["<s>", "</s>", *letters, *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    backend.add_special_tokens(pieces[:2])
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ '<s>[INST] ' ~ m.content | trim ~ ' [/INST]' if m.role == 'user' else m.content ~ '</s>' }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


def build_round_trip(tokenizer, ascii_only=False):
    question = PoolQuestion([Message("user", "Why")], "here", [], 1, np.zeros(1, int), "family")
    return RoundTripTokenizer(Chat(tokenizer), "auto", [question], ascii_only)


BYTES, PIECES = build_tokenizer("chatml_thinking"), build_sentencepiece_tokenizer()
BYTES_ROUND_TRIP, ASCII_ROUND_TRIP, PIECES_ROUND_TRIP = (
    build_round_trip(BYTES),
    build_round_trip(BYTES, True),
    build_round_trip(PIECES),
)


def test_rejects_tokens_whose_text_encodes_to_different_tokens():
    def is_typeable(*pieces):
        return PIECES_ROUND_TRIP.is_typeable(tuple(PIECES.convert_tokens_to_ids(list(pieces))))

    assert is_typeable("▁a", "?", "é", "▁b")
    assert not is_typeable("a", "▁b")
    assert not is_typeable("▁a", "▁", "b")
    assert not is_typeable("▁a", "ﬁ", "b")
    assert not is_typeable("▁a", "?")


@pytest.mark.parametrize(
    "text", ["a\nb", "a\x1bb", "a\u202eb", "a\xa0b", "e\u0301", "a<|im_end|>b", "a<think>b", " a", "a "]
)
def test_prefix_with_control_character_special_token_or_leading_or_trailing_space_is_rejected(text):
    character_tokens = [token for character in text for token in BYTES.encode(character, add_special_tokens=False)]
    assert not BYTES_ROUND_TRIP.is_typeable(tuple(character_tokens))
    assert not BYTES_ROUND_TRIP.is_typeable(tuple(BYTES.encode(text, add_special_tokens=False)))


def test_ascii_option_rejects_prefix_with_non_ascii_letters():
    tokens = tuple(BYTES.encode("café", add_special_tokens=False))
    assert BYTES_ROUND_TRIP.is_typeable(tokens)
    assert not ASCII_ROUND_TRIP.is_typeable(tokens)


@given(st.lists(st.integers(0, len(BYTES) - 1), min_size=1, max_size=8))
def test_prefix_ids_selected_for_byte_level_tokenizer_are_unchanged_by_decoding_and_reencoding(preferred_ids):
    tokens = ASCII_ROUND_TRIP.select_typeable([[token] for token in preferred_ids])
    text = ASCII_ROUND_TRIP.decode(tokens)
    assert len(tokens) == len(preferred_ids)
    assert all(" " <= character <= "~" for character in text)
    assert contains_sequence(render_prompt_ids(BYTES, text, "Another question"), tokens)


@given(st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=8))
def test_prefix_ids_selected_for_sentencepiece_are_unchanged_by_decoding_and_reencoding(preferred_ids):
    tokens = PIECES_ROUND_TRIP.select_typeable([[token] for token in preferred_ids])
    assert len(tokens) == len(preferred_ids)
    assert contains_sequence(render_prompt_ids(PIECES, None, PIECES_ROUND_TRIP.decode(tokens) + "\n\nWhy"), tokens)
