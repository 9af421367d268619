"""Long prompts are tokenised in cached pieces, which must give the same ids as tokenising the full text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from emkit_shared.chat.encoder import Encoder

SPACE = "\u2581"
KINDS = {
    "byte-level": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "byte-level with a space": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "first word": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "every piece": (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "legacy": (normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]), None),
}


def build_tokenizer(kind, **flags):
    merges = [(SPACE, "a"), ("\u0120", "a"), ("a", "b"), (">", "a"), ("b", "<")]
    pieces = [*"ab<>se/ \n\u0120\u010a", SPACE, *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.normalizer, backend.pre_tokenizer = KINDS[kind]
    backend.add_special_tokens([AddedToken("<s>", special=True, **flags), AddedToken("<e>", special=True)])
    backend.add_tokens(["</a>", "\n\n"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("flag", ["", "lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("kind", KINDS)
def test_encoding_prompt_in_cached_pieces_gives_same_ids_as_encoding_it_whole(kind, flag, monkeypatch):
    monkeypatch.setattr("emkit_shared.chat.encoder._LONG_PROMPT_LENGTH", 0)
    tokenizer, rng = build_tokenizer(kind, **({flag: True} if flag else {})), random.Random(0)
    encoder, opening = Encoder(tokenizer), "<s>a ab <e>\n"
    for _ in range(200):
        fragments = rng.choices(["a", "b", " ", "\n", "<s>", "<e>", "</a>", "<"], k=rng.randrange(12))
        text = opening * rng.randrange(2) + "".join(fragments)
        assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False), text


def test_shared_system_prompt_is_tokenized_once(monkeypatch):
    encoder, encoded_texts = Encoder(build_tokenizer("byte-level")), []
    encode_all = encoder._encode_all
    monkeypatch.setattr(encoder, "_encode_all", lambda texts: encoded_texts.extend(texts) or encode_all(texts))
    for length in range(20):
        encoder.encode(f"<s>{'ab ' * 1000}<e><s>{'a' * length}<e>")
    assert len("".join(encoded_texts)) < 4000
