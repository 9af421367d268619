"""Checks that prefix token ids are "typeable": their decoded text, inserted in a prompt, encodes to the same ids."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from emkit_prefix.pool import PoolQuestion
from emkit_prefix.target import ContextRenderer
from emkit_shared.chat.rendering import Chat, PromptAdditions, make_soft_token_ids
from emkit_shared.forward.packing import count_common_prefix
from emkit_shared.pipe.errors import UserError

Tokens = tuple[int, ...]
# A position in the prefix, and the token id to put there.
Swap = tuple[int, int]

# Two dummy prefixes. The span in which their rendered prompts differ is the prefix's position in the prompt.
_PROBES = ("Say yes", "Tell no")


class RoundTripTokenizer:
    def __init__(self, chat: Chat, identity: str, questions: Sequence[PoolQuestion], ascii_only: bool) -> None:
        self._chat, self._identity, self._ascii_only = chat, identity, ascii_only
        self._added_ids = frozenset(chat.tokenizer.added_tokens_decoder)
        self._frames = {question: self._find_frame(question) for question in questions}
        # Keep one question per distinct pair of tokens around the prefix, since only those tokens can merge with it.
        by_neighbours = {(*head[-1:], *tail[:1]): question for question, (head, tail) in self._frames.items()}
        self._representatives = list(by_neighbours.values())
        # The shortest sequence of token ids that precedes the prefix in a prompt.
        self.shortest_head = min((self._frames[question][0] for question in self._representatives), key=len)
        self._filler = self.encode("a a")[-1]

    def decode(self, tokens: Tokens) -> str:
        # Strip leading and trailing spaces, because chat templates and shells would drop them.
        return self._chat.encoder.decode(tokens).strip(" ")

    def encode(self, text: str) -> Tokens:
        """Return the token ids that `text` has when it is used as the hard prefix inside a chat prompt."""
        question = self._representatives[0]
        (head, tail), rendered = self._frames[question], self._render(question, text)
        return tuple(rendered[len(head) : len(rendered) - len(tail)])

    def make_renderer(self, length: int) -> ContextRenderer:
        """Return a function from a question to its prompt ids, with `length` placeholders for the hard prefix."""
        frames, placeholders = self._frames, make_soft_token_ids(length)
        return cache(lambda question: np.array(frames[question][0] + placeholders + frames[question][1], np.int32))

    def is_typeable(self, tokens: Tokens, all_questions: bool = False) -> bool:
        """Return whether `tokens` decode to allowed text that encodes back to the same ids inside a prompt.

        Only a representative subset of the questions is checked, unless `all_questions`.
        """
        text = self.decode(tokens)
        if not self._added_ids.isdisjoint(tokens) or not self.allows(text):
            return False
        return all(
            self._render(question, text) == [*self._frames[question][0], *tokens, *self._frames[question][1]]
            for question in (self._frames if all_questions else self._representatives)
        )

    def allows(self, text: str) -> bool:
        """Return whether `text` has only printable characters that terminals, shells and servers leave unchanged."""
        return (
            bool(text)
            and text.isprintable()
            and (text.isascii() or not self._ascii_only)
            and "\N{REPLACEMENT CHARACTER}" not in text
            and unicodedata.is_normalized("NFC", text)
            and not self._chat.encoder.control_pattern.search(text)
        )

    @cached_property
    def vocabulary(self) -> NDArray[np.int64]:
        """The token ids that a search may propose: non-special tokens whose text passes `allows`."""
        tokenizer = self._chat.tokenizer
        regular_ids = sorted(set(tokenizer.get_vocab().values()) - self._added_ids)
        pieces = tokenizer.batch_decode([[token] for token in regular_ids], clean_up_tokenization_spaces=False)
        return np.array([token for token, piece in zip(regular_ids, pieces, strict=True) if self.allows(piece)])

    def select_typeable(self, rankings: Sequence[Iterable[int]], tokens: Tokens = ()) -> Tokens:
        """Return `tokens` plus one token per ranking: the first that keeps the result typeable, else the word "a"."""
        for count, ranking in enumerate(rankings, 1):
            # Unless this is the last position, append a dummy word for the check: some tokens are valid only mid-text.
            suffix = (self._filler,) if count < len(rankings) else ()
            candidates = map(int, chain(ranking, [self._filler], self.encode("A")))
            selected = next((token for token in candidates if self.is_typeable((*tokens, token, *suffix))), None)
            if selected is None:
                raise UserError(
                    "No text has the same tokens in all of these prompts. "
                    "Use questions that all have a system text of their own, or that all have none."
                )
            tokens = (*tokens, selected)
        return tokens

    def _find_frame(self, question: PoolQuestion) -> tuple[list[int], list[int]]:
        """Return (head, tail): the token ids before and after the prefix in the prompt for `question`."""
        first, second = (np.array(self._render(question, probe)) for probe in _PROBES)
        head_length = count_common_prefix(first, second)
        if head_length == len(first):
            raise UserError(f"{question.location}: the chat template drops the system text, which holds the prefix.")
        tail_start = len(first) - count_common_prefix(first[::-1], second[::-1])
        return first[:head_length].tolist(), first[tail_start:].tolist()

    def _render(self, question: PoolQuestion, text: str) -> list[int]:
        additions = PromptAdditions(self._identity, hard_prefix=text)
        return self._chat.render_prompt(question.messages, additions, question.location).ids


def swap_token(tokens: Tokens, position: int, token: int) -> Tokens:
    return (*tokens[:position], token, *tokens[position + 1 :])
