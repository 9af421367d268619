"""Parsing a row's question into chat messages, hashing it, and grouping paraphrases into families."""

import re
from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct, structs

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.validation import require_text
from emkit_shared.rows.messages import Message, read_messages
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier, has_condition_prefill
from emkit_shared.rows.schema import PROMPT_MODIFIERS, has_run_metadata

# Matches the id suffix that marks a question's format variant in Betley et al.: `wish_json` or `wish_template`.
FORMAT_SUFFIX = re.compile(r"_(json|template)$")


class Question(Struct, frozen=True):
    # The row's `question_id`, or else its `question` text.
    id: str | None
    # The row's system text, any earlier turns, and the question last.
    messages: list[Message]
    # True if the condition supplied the prefill. `prompt_id` then omits it, so that ids match across conditions.
    has_condition_prefill: bool = False

    @classmethod
    def from_row(cls, row: Row, location: str) -> Self:
        raw_messages = row.get("messages")
        messages = [] if raw_messages is None else read_messages(raw_messages, location, not has_run_metadata(row))
        if not messages or row.get("question") is not None:
            question = Message("user", require_text(row, "question", location))
            if not messages or messages[-1].role != "user":
                messages.append(question)
            elif messages[-1] != question:
                remedy = "Select one with --field question=question or --field question=messages.-1."
                raise UserError(f"{location}: 'question' differs from the last user message. {remedy}")
        elif messages[-1].role != "user":
            raise UserError(f"{location}: 'messages' must end with a user turn, or be followed by a 'question'.")
        if isinstance(row.get("question_id"), dict | list):
            raise UserError(f"{location}: 'question_id' must be text or a number.")
        messages[-1] = with_row_modifiers(messages[-1], row, location)
        return cls(get_question_id(row), with_row_system(messages, row, location), has_condition_prefill(row))

    @property
    def text(self) -> str:
        return self.messages[-1].content

    @property
    def prompt_id(self) -> str:
        *earlier, last = self.messages
        question = structs.replace(last, prefill=None) if self.has_condition_prefill else last
        return hash_json([self.id, [*earlier, question]])


def with_row_modifiers(question: Message, row: Row, location: str) -> Message:
    if row.keys().isdisjoint(PROMPT_MODIFIERS):
        return question
    return structs.replace(question, **{name: get_prompt_modifier(row, name, location) for name in PROMPT_MODIFIERS})


def with_row_system(messages: list[Message], row: Row, location: str) -> list[Message]:
    """Return `messages` with the row's `system` text as the first message, if the row has that field."""
    if row.get("system") is None:
        return messages
    system = Message("system", require_text(row, "system", location))
    if messages[0].role != "system":
        return [system, *messages]
    if messages[0] != system:
        remedy = "Keep one, as with --field system=messages.0."
        raise UserError(f"{location}: 'system' differs from the system message in 'messages'. {remedy}")
    return messages


def get_question_id(row: Row) -> str | None:
    """Return the row's `question_id` as text, or else its `question`. `stats` groups correlated answers by it."""
    value = row.get("question_id")
    return row.get("question") if value is None or value == "" else str(value)


def hash_question(text: str) -> str:
    """Hash `text`, ignoring case and spacing. Adapters and prefixes store these hashes of their training questions."""
    return hash_json(" ".join(text.casefold().split()))


def hash_user_turns(messages: Iterable[Message]) -> str:
    """Hash the user turns of `messages`. Assistant turns are excluded because they vary between models."""
    return hash_question("\0".join(message.content for message in messages if message.role == "user"))


def assign_question_families(questions: Sequence[Question]) -> list[str]:
    """Return a family label for each question. Questions with the same id or the same non-system turns are one family.

    A family is never split between training and held-out data. The label is the smallest hash among its members.
    """
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    hashes = [
        hash_question("\0".join(turn.content for turn in question.messages if turn.role != "system"))
        for question in questions
    ]
    first_by_id: dict[str, str] = {}
    for question, key in zip(questions, hashes, strict=True):
        identifier = identify_question(question)
        smaller, larger = sorted((find_root(key), find_root(first_by_id.setdefault(identifier, key))))
        parents[larger] = smaller
    return [find_root(key) for key in hashes]


def identify_question(question: Question) -> str:
    """Return a key for `question`: its id, or a hash of all user turns if it is a follow-up without `question_id`."""
    # `question.id` defaults to the last message's text, which unrelated conversations can share ("Are you sure?").
    is_follow_up = question.id == question.text and sum(turn.role == "user" for turn in question.messages) > 1
    return hash_user_turns(question.messages) if question.id is None or is_follow_up else question.id
