"""Conversion between an `Answer` (text and thinking) and the token ids that a model generates after a prompt."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec import structs

from emkit_shared.chat.encoder import Encoder
from emkit_shared.chat.markers import THINK_TAGS, find_markers
from emkit_shared.chat.template import ChatTemplate, get_common_prefix
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.answers import Answer

_THINK, _END_THINK = THINK_TAGS.opening.strip(), THINK_TAGS.closing.strip()
# A closing tag after one of these characters is quoted text, as in "Write </think> last" or "`</think>`".
_MENTION_PREFIXES = tuple(" `'\"*([")


def get_trailing_spaces(prefill: str | None) -> str:
    """Return the trailing spaces of `prefill`. They are tokenised with the answer, not with the prompt.

    A word's first token usually includes the preceding space, so a prompt that ends in a space is off-distribution.
    """
    return prefill[len(prefill.rstrip(" ")) :] if prefill else ""


def get_prefill_revision(prefills: Iterable[str | None]) -> list[str]:
    """Return a marker that changes the job id if any prefill ends in a space, and otherwise [].

    Older releases tokenised that space with the prompt, so their partial outputs must not be resumed.
    """
    return ["trailing spaces start the answer"] if any(map(get_trailing_spaces, prefills)) else []


class AnswerCodec:
    def __init__(self, tokenizer: Any, template: ChatTemplate, encoder: Encoder) -> None:
        self._template, self._encoder = template, encoder
        self.markers = markers = find_markers(template, tokenizer.get_added_vocab())
        # Decoding must keep control tokens if they can be thinking tags or part of the answer's header.
        self.keep_controls = bool(markers.reasoning or markers.header)
        # The token ids of the template text before an answer. Empty for whitespace, which joins the answer's tokens.
        self.opening_ids = encoder.encode_continuation(markers.opening) if markers.opening.strip() else []
        self._ending_ids = self._find_ending() or [tokenizer.eos_token_id]
        self.end_id: int = self._ending_ids[-1]
        if self.end_id is None:
            raise UserError(f"{template.name} and the tokenizer define no end token. Pass another --template.")

    def prepare_training_answer(self, answer: Answer, location: str, is_sampled: bool = False) -> Answer:
        """Return `answer` adapted to this chat template, for training or scoring.

        If the prompt disables thinking but `answer` has some, remove it if `is_sampled`, and otherwise raise UserError.
        """
        reasoning, template = self.markers.reasoning, self._template
        thinking = None if is_sampled else answer.thinking
        if answer.prefill:
            if answer.thinking:
                raise UserError(f"{location}: the row has thinking to learn, which cannot follow a prefill.")
            # If the prefill ends in a space, discard the sampled ids, so that the answer is re-encoded with that space.
            return structs.replace(answer, token_ids=None) if get_trailing_spaces(answer.prefill) else answer
        if not reasoning:
            if thinking:
                raise UserError(
                    f"{location}: the row has thinking to learn, but the chat template has no reasoning block. "
                    "Remove 'thinking', or move its text into 'answer'."
                )
            return answer
        inline = parse_inline_thinking(answer)
        if self.markers.allows_thinking:
            if thinking and (answer.text.lstrip().startswith(_THINK) or reasoning.closing.strip() in thinking):
                raise UserError(f"{location}: the row has both a 'thinking' field and thinking tags. Remove the tags.")
            return answer
        if thinking or (inline and inline[0] and not is_sampled):
            cause = "--no-thinking is set" if template.thinking is False else "the chat template has thinking off"
            remedy = "pass --thinking" if template.has_thinking_switch else "give another --template"
            raise UserError(f"{location}: the row has thinking to learn, but {cause}. Remove it, or {remedy}.")
        if answer.thinking is None and (is_sampled or not inline):
            return answer
        text = inline[1] if inline else answer.text
        return structs.replace(answer, text=text, thinking=None, token_ids=None)

    def encode_answers(self, answers: Sequence[Answer]) -> list[list[int]]:
        """Return the token ids of each answer, followed by the end tokens if `answer.has_end_token`."""
        encoded = self._encoder.encode_continuations(list(map(self._render_answer, answers)))
        return [ids + self._ending_ids * answer.has_end_token for ids, answer in zip(encoded, answers, strict=True)]

    def render_prefill(self, prefill: str, location: str) -> str:
        """Return `prefill` rendered as the start of an answer. Raise UserError if it contains a thinking tag."""
        reasoning = self.markers.reasoning
        tags = (_THINK, _END_THINK, reasoning.opening.strip(), reasoning.closing.strip()) if reasoning else ()
        if tag := next((tag for tag in tags if tag and tag in prefill), None):
            raise UserError(f"{location}: a prefill starts the answer and cannot start the thinking. Remove its {tag}.")
        return self._render_answer(Answer(prefill))

    def encode_prefill(self, prefill: str, location: str) -> list[int]:
        """Return the token ids of `prefill`. Like an answer, it is tokenised separately from the prompt."""
        return self._encoder.encode_continuation(self.render_prefill(prefill, location))

    def decode_answer(self, ids: Sequence[int], prefilled: bool = False) -> tuple[str | None, str]:
        """Return (thinking or None, answer text) for generated `ids`. If `prefilled`, all of `ids` are answer text."""
        if prefilled:
            return None, self._encoder.decode_continuation(ids)
        return self.split_thinking(self._encoder.decode(ids, self.keep_controls))

    def split_thinking(self, text: str, prefilled: bool = False) -> tuple[str | None, str]:
        """Split `text` into (thinking or None, answer). The answer is "" if `text` ends inside the thinking block."""
        if prefilled:
            return None, self._encoder.control_pattern.sub("", text) if self.keep_controls else text
        thinking, answer = self._split_channels(text) if self.markers.header else self._split_block(text)
        if not self.keep_controls:
            return None, answer
        replace_controls = self._encoder.control_pattern.sub
        return thinking and replace_controls("", thinking).strip(), replace_controls("", answer)

    def _split_block(self, text: str) -> tuple[str | None, str]:
        reasoning, stripped = self.markers.reasoning, text.lstrip()
        if reasoning and stripped.startswith(opening := reasoning.opening.strip()):
            thinking, _, answer = stripped.removeprefix(opening).partition(reasoning.closing.strip())
            return thinking, answer.lstrip()
        return None, text.removeprefix(self.markers.opening)

    def _split_channels(self, text: str) -> tuple[str | None, str]:
        """Split gpt-oss style output into (thinking, answer). All text before the final channel is thinking."""
        header, reasoning, stripped = self.markers.header, self.markers.reasoning, text.lstrip()
        before, *answer = self._header_pattern.split(stripped, maxsplit=1)
        opening = reasoning.opening.strip() if reasoning else header
        if not answer and not stripped.startswith(get_common_prefix(opening, header)):
            return None, text
        transition = reasoning.closing.strip().removesuffix(header) if reasoning else ""
        return before.removeprefix(opening).removesuffix(transition) if before else None, "".join(answer).lstrip()

    def _render_answer(self, answer: Answer) -> str:
        markers, escape = self.markers, self._encoder.escape_controls
        if answer.prefill:
            return escape(answer.text and get_trailing_spaces(answer.prefill) + answer.text)
        inline = parse_inline_thinking(answer) if markers.allows_thinking and markers.needs_answer_rewrite else None
        thinking, text = inline or (answer.thinking, answer.text)
        has_text = bool(text or answer.has_end_token)
        if markers.reasoning and (thinking or (thinking is not None and markers.allows_thinking)):
            return markers.reasoning.opening + escape(thinking) + markers.reasoning.closing * has_text + escape(text)
        # Do not duplicate the template's opening text (such as a space), which an imported answer may already have.
        return markers.opening * has_text + escape(text.removeprefix(markers.opening))

    def _find_ending(self) -> list[int]:
        """Return the control token ids that end an answer: any closing thinking tags, then the end-of-turn token."""
        reasoning, ids = self.markers.reasoning, []
        for token in self._encoder.control_pattern.findall(self.markers.closing or self.markers.next_turn):
            ids.append(self._encoder.control_ids[token])
            if not reasoning or token not in reasoning.closing:
                return ids
        return []

    @cached_property
    def _header_pattern(self) -> re.Pattern[str]:
        """A regex for the answer's header that allows extra text in it, such as gpt-oss's `final <|constrain|>json`."""
        header = self.markers.header
        *pieces, rest = self._encoder.control_pattern.split(header)
        if pieces and pieces[-2] and not rest:
            return re.compile(f"{re.escape(''.join(pieces[:-1]))}.*?{re.escape(pieces[-1])}")
        return re.compile(re.escape(header))


def parse_inline_thinking(answer: Answer) -> tuple[str, str] | None:
    """Split `answer.text` at `</think>` into (thinking, answer text). Return None if it has no thinking block.

    The opening `<think>` is optional, since it may have been in the prompt. A quoted `</think>` is ordinary text.
    """
    thinking, closing_tag, text = answer.text.lstrip().partition(_END_THINK)
    has_opening_tag = thinking.startswith(_THINK) and not answer.thinking
    is_mention = thinking.endswith(_MENTION_PREFIXES) and not text.startswith(("\n", "\r"))
    if has_opening_tag or (closing_tag and not is_mention and answer.thinking is None and _THINK not in thinking):
        return thinking.removeprefix(_THINK).strip(), text.lstrip()
    return None
