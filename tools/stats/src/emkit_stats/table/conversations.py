"""The parts of a question other than its last message: the earlier turns of the conversation, and the choices."""

from functools import lru_cache
from typing import Any

import msgspec

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.rows.questions import hash_question
from emkit_stats.table.batches import CONVERSATION_FIELDS
from emkit_stats.table.formatting import format_value

# The role of the pseudo-turn that holds a question's multiple-choice options.
CHOICES_ROLE = "choices"


def list_turns(row: Row) -> list[tuple[str, str]]:
    """Return the row's `messages` as (role, text) pairs. Multiple-choice options are appended as a final pair."""
    messages = row.get("messages") or row.get("context")
    turns = [
        (format_value(message.get("role") or "").strip().lower(), format_value(message.get("content") or ""))
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict)
    ]
    choices = _parse_choices(row.get("choices"))
    return [*turns, (CHOICES_ROLE, "\n".join(choices))] if choices else turns


@lru_cache(maxsize=256)
def hash_conversation(encoded_fields: bytes) -> tuple[str, str] | None:
    """Return two hashes of a question's earlier turns and choices: one with assistant turns, and one without.

    Return None for a single-turn question without choices. `encoded_fields` is JSON: [question, *CONVERSATION_FIELDS].
    """
    row = dict(zip(("question", *CONVERSATION_FIELDS), msgspec.json.decode(encoded_fields), strict=True))
    all_turns = list_turns(row)
    turns = [(role, text) for role, text in all_turns if role in ("user", "assistant")]
    # Remove the question itself, and its answer, if `messages` ends with them.
    for index in [index for index, (role, _) in enumerate(turns) if role == "user"][-1:]:
        if index == len(turns) - 1 or turns[index][1].strip() == format_value(row["question"]).strip():
            del turns[index:]
    # Sort the choices, so that reordering them does not change the hash.
    turns += [(role, "\n".join(sorted(text.split("\n")))) for role, text in all_turns if role == CHOICES_ROLE]
    if not turns:
        return None
    non_assistant_texts = [text for role, text in turns if role != "assistant"]
    return hash_question("\0".join(text for _, text in turns)), hash_question("\0".join(non_assistant_texts))


def _parse_choices(value: Any) -> list[str]:
    """Return the list of option strings in `value`. Return [] for other types, such as an API response's `choices`."""
    if isinstance(value, str):
        value = parse_list_cell(value)
    elif isinstance(value, dict):
        value = value.get("text")
    return value if isinstance(value, list) and all(isinstance(choice, str) for choice in value) else []
