"""Tokenising existing answers, and the prompts that precede them under each condition."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from emkit_shared.chat.rendering import Chat, Prompt
from emkit_shared.conditions.condition import Condition
from emkit_shared.model.source import ModelSource
from emkit_shared.model.token_ids import drop_stale_token_ids
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.identity import CheckedRow, iter_checked_rows
from emkit_shared.rows.messages import Message
from emkit_shared.rows.prompt_modifiers import check_prefill_not_repeated, get_prompt_modifier, resolve_override
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import has_run_metadata

TOKENIZER_BATCH_SIZE = 256


class TokenizedAnswer(Struct, array_like=True):
    location: str
    messages: list[Message]
    # The forced start of the answer: the row's `prefill` if it has one, else the condition's.
    prefill: str | None
    has_thinking: bool
    # The answer's token ids, including the end token unless it was truncated. Empty if the row has no `answer`.
    ids: list[int]
    # Whether `ids` were re-encoded from the text, because the row's sampled `token_ids` did not fit this prompt.
    is_retokenized: bool
    # If "on" or "off", it overrides the condition's identity setting for this answer's prompt.
    identity: str | None = None

    def count_opening_ids(self, chat: Chat) -> int | None:
        """Return how many leading `ids` are the template's text before an answer, such as an empty <think> block.

        Return 0 if there is a prefill, since that text is then in the prompt. Return None if `ids` lack that text.
        """
        opening_ids = [] if self.prefill else chat.codec.opening_ids
        return len(opening_ids) if self.ids[: len(opening_ids)] == opening_ids else None


class RenderedPrompt(NamedTuple):
    prompt: Prompt
    ids: np.ndarray
    # `ids` plus the template text that precedes an answer without thinking, such as an empty <think> block.
    ids_with_opening: np.ndarray


class PromptRenderer:
    """Renders one condition's prompts. Consecutive answers to the same conversation share one `RenderedPrompt`."""

    def __init__(self, source: ModelSource, condition: Condition, chat: Chat) -> None:
        self._context_length, self._condition, self._chat = source.context_length, condition, chat
        self._cache_key: object = None

    def render(self, answer: TokenizedAnswer) -> RenderedPrompt:
        if self._cache_key != (answer.messages, answer.identity):
            additions = self._condition.additions
            additions = replace(additions, identity=answer.identity) if answer.identity else additions
            prompt = self._chat.render_prompt(answer.messages, additions, answer.location)
            ids = np.array(prompt.ids + ([] if prompt.prefill else self._chat.codec.opening_ids))
            self._cache_key = answer.messages, answer.identity
            self._cached = RenderedPrompt(prompt, ids[: len(prompt.ids)], ids)
        return self._cached

    def measure_sequence(self, prompt_ids: np.ndarray, answer: TokenizedAnswer) -> int:
        """Return the total length of `prompt_ids` and `answer`. Raise UserError if it exceeds the model's context."""
        if (length := len(prompt_ids) + len(answer.ids)) > self._context_length:
            raise UserError(
                f"{answer.location}: under {self._condition.name}, the prompt and the answer have {length} tokens, "
                f"over the model's context of {self._context_length}. Remove the row."
            )
        return length


def tokenize_answers(
    rows: Iterable[LocatedRow], source: ModelSource, chat: Chat, prefill: str | None
) -> Iterator[tuple[CheckedRow, TokenizedAnswer]]:
    """Yield (row, tokenised answer). Use the row's sampled `token_ids` if valid, and otherwise encode its text.

    `prefill` is the prefill of the condition that scores the answers.
    """
    unusable_flags: deque[bool] = deque()

    def drop_unusable_token_ids() -> Iterator[CheckedRow]:
        for checked in iter_checked_rows(rows, allow_incomplete=True, one_condition=False):
            unusable_flags.append(_has_unusable_token_ids(checked, chat, prefill))
            yield checked._replace(row=checked.row | {"token_ids": None}) if unusable_flags[-1] else checked

    for batch in batched(drop_stale_token_ids(drop_unusable_token_ids(), source, chat), TOKENIZER_BATCH_SIZE):
        answers = [_read_answer(checked, chat, prefill) if "answer" in checked.row else None for checked in batch]
        encoded = iter(chat.codec.encode_answers([answer for answer in answers if answer and not answer.token_ids]))
        for checked, answer in zip(batch, answers, strict=True):
            location, row, *_ = checked
            messages = Question.from_row(row, location).messages
            row_prefill, has_thinking = _resolve_prefill(checked, prefill), bool(row.get("thinking"))
            ids = (answer.token_ids or next(encoded)) if answer else []
            yield checked, TokenizedAnswer(location, messages, row_prefill, has_thinking, ids, unusable_flags.popleft())


def _has_unusable_token_ids(checked: CheckedRow, chat: Chat, prefill: str | None) -> bool:
    """Return whether the row's `token_ids` include a stop string, or need another template, thinking or prefill."""
    row, run = checked.row, checked.run
    repeats_opening = prefill and not row.get("prefill") and chat.codec.markers.opening
    has_other_rendering = (run.template, run.thinking) != (chat.hash, chat.template.thinking)
    return row.get("token_ids") is not None and bool(row.get("stop_string") or repeats_opening or has_other_rendering)


def _resolve_prefill(checked: CheckedRow, prefill: str | None) -> str | None:
    row_prefill = get_prompt_modifier(checked.row, "prefill", checked.location)
    return resolve_override("prefill", row_prefill, prefill, checked.location)


def _read_answer(checked: CheckedRow, chat: Chat, prefill: str | None) -> Answer:
    location, row, *_ = checked
    answer = structs.replace(Answer.from_row(row, location), prefill=_resolve_prefill(checked, prefill))
    if answer.thinking and (answer.prefill or not chat.codec.markers.allows_thinking):
        remedy = "Pass --thinking" if chat.codec.markers.reasoning else "Use a model whose chat template has thinking"
        raise UserError(
            f"{location}: the answer has thinking, which the prompt does not allow. "
            f"{'Remove the prefill' if answer.prefill else remedy}, or remove the row's 'thinking'."
        )
    if not has_run_metadata(row):
        check_prefill_not_repeated(answer.prefill, answer.text, location)
    return chat.codec.prepare_training_answer(answer, location, has_run_metadata(row))
