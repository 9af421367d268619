"""A synthetic tokenizer of any vocabulary size, and a generator of random text with an exact token count."""

import itertools
import string
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN_ID = _CONTROL_TOKENS.index("<|im_end|>")
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# The number of tokens that the chat template adds to a question. A system message adds 10 more.
TEMPLATE_TOKENS = 19


@cache
def _list_words(vocabulary_size: int) -> list[str]:
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    word_count = vocabulary_size - 256 - len(_CONTROL_TOKENS)
    return ["".join(letters) for letters in itertools.islice(itertools.chain.from_iterable(spellings), word_count)]


@cache
def build_tokenizer(vocabulary_size: int) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE tokenizer in which each word of `TextGenerator` is one token."""
    words = _list_words(vocabulary_size)
    tokens = _CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["Ġ" + word for word in words]
    merges = [("Ġ" + word[:-1], word[-1]) for word in words]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_CONTROL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )


def count_tokens(text: str) -> int:
    """Return the token count of `text`, which must come from `TextGenerator`, where each word is one token."""
    return len(text.split())


class TextGenerator:
    """Generates random words that are one token each in `build_tokenizer(vocabulary_size)`. The seed is fixed."""

    def __init__(self, vocabulary_size: int) -> None:
        self.rng, self._words = np.random.default_rng(0), _list_words(vocabulary_size)

    def generate_text(self, token_count: int) -> str:
        return "".join(" " + self._words[index] for index in self.rng.integers(len(self._words), size=token_count))

    def generate_texts(self, count: int, median_tokens: int, max_tokens: int, sigma: float = 0.35) -> list[str]:
        """Return `count` texts with log-normally distributed lengths."""
        lengths = self.rng.lognormal(np.log(median_tokens), sigma, count).astype(int).clip(2, max_tokens)
        return [self.generate_text(length) for length in lengths]
