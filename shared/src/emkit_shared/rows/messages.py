"""Parsing chat messages. Keys such as `weight`, from other training frameworks, are never silently ignored."""

import re
from typing import Any

from msgspec import Struct

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import require_text

ROLES = ("system", "user", "assistant")
THINKING_KEYS = ("thinking", "reasoning_content", "reasoning")
# Maps each loss-masking key of other training frameworks to the value that means "train on this message".
LOSS_KEYS = {"weight": 1, "train": 1, "training": 1, "trainable": 1, "loss": 1, "masked": 0, "mask": 0}
_INERT_KEYS = ("name", "id", "metadata", "timestamp", "created_at", "create_time", "cache_control", "annotations")
_MESSAGE_KEYS = frozenset({"role", "content", *THINKING_KEYS, *LOSS_KEYS, *_INERT_KEYS})
_PART_KEYS = frozenset({"type", "text", *LOSS_KEYS, *_INERT_KEYS})
# Chat logs put these key-value pairs on ordinary messages, so they are ignored. Other values raise an error.
_DEFAULTS = {"type": "message", "recipient": "all", "channel": "final", "status": "completed", "end_turn": True}
_FLAGS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
# Detects a message list that was serialised to a string, as in a CSV file.
SERIALISED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Message(Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    thinking: str | None = None
    # The row's `question_template` and `prefill`. They apply only if this is the conversation's last user message.
    question_template: str | None = None
    prefill: str | None = None


def is_empty(value: Any) -> bool:
    """Return whether `value` is None, "", [] or {}. Data sets use these values for unused columns."""
    return value is None or value in ("", [], {})


def parse_flag(value: Any) -> int | None:
    """Parse `value` as 0 or 1, accepting numbers, booleans and their text forms. Return None for anything else."""
    return _FLAGS.get(str(value).strip().lower())


def read_messages(raw_messages: Any, location: str, strict: bool = True) -> list[Message]:
    """Validate and return `raw_messages`. Without `strict`, unknown keys are ignored instead of rejected."""
    is_list = isinstance(raw_messages, list) and all(isinstance(message, dict) for message in raw_messages)
    if not is_list or not raw_messages:
        expected = "a list of objects with 'role' and 'content', in a table as JSON"
        raise UserError(f"{location}: 'messages' must be {expected}.")
    messages = []
    for index, message in enumerate(raw_messages):
        source = f"{location}: message {index + 1}"
        role = require_text(message, "role", source).strip().lower()
        # "developer" is OpenAI's newer name for the system role.
        role = "system" if role == "developer" else role
        if role not in ROLES or (role == "system" and index):
            raise UserError(f"{source} has the role {role!r}. Use user, assistant, or system in the first message.")
        if strict:
            _check_keys(message, _MESSAGE_KEYS, source)
            for part in _get_parts(message):
                _check_keys(part, _PART_KEYS, source)
        messages.append(Message(role, _get_content(message, source), _get_thinking(message, role, source)))
    return messages


def get_loss_mask(raw_messages: list[Row], location: str) -> list[bool]:
    """Return, for each message, whether it counts towards the loss. By default, only assistant messages do."""
    return [_has_loss(message, f"{location}: message {number}") for number, message in enumerate(raw_messages, 1)]


def _has_loss(message: Row, location: str) -> bool:
    is_assistant = message["role"].strip().lower() == "assistant"
    message_flags = _get_loss_flags(message, location)
    defaults = message_flags or {is_assistant}
    part_flags = [_get_loss_flags(part, location) or defaults for part in _get_parts(message)]
    flags = message_flags.union(*part_flags) or defaults
    if len(flags) > 1:
        raise UserError(f"{location}: its 'weight' is both 0 and 1. Give the message and all its parts one weight.")
    if True in flags and not is_assistant:
        raise UserError(f"{location}: only the assistant's messages are learned. Set its 'weight' to 0, or remove it.")
    return True in flags


def _get_loss_flags(entry: Row, location: str) -> set[bool]:
    flags = set()
    for key in entry.keys() & LOSS_KEYS:
        if not is_empty(entry[key]):
            if (flag := parse_flag(entry[key])) is None:
                raise UserError(f"{location}: {key!r} is {str(entry[key])[:40]}. Use 0 or 1: no other weight applies.")
            flags.add(flag == LOSS_KEYS[key])
    return flags


def _check_keys(entry: Row, allowed_keys: frozenset[str], location: str) -> None:
    for key in sorted(entry.keys() - allowed_keys):
        if not is_empty(entry[key]) and entry[key] != _DEFAULTS.get(key):
            remedy = "Write what the model should see into 'content', and remove the key."
            raise UserError(f"{location} has the key {key!r}, which emkit cannot apply. {remedy}")


def _get_parts(message: Row) -> list[Row]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _get_content(message: Row, location: str) -> str:
    """Return the text of `message`. If its `content` is a list of text parts, as in OpenAI's API, join them."""
    match message.get("content"):
        case {"content_type": "text", "parts": [*parts]} if all(isinstance(part, str) for part in parts):
            return "".join(parts)
        case [*parts] if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            return "".join(require_text(part, "text", location) for part in parts)
    return require_text(message, "content", location)


def _get_thinking(message: Row, role: str, location: str) -> str | None:
    keys = {require_text(message, key, location): key for key in THINKING_KEYS if not is_empty(message.get(key))}
    if len(keys) > 1:
        raise UserError(f"{location}: {' and '.join(map(repr, keys.values()))} differ. Keep one of them.")
    if keys and role != "assistant":
        raise UserError(f"{location}: only an assistant's message can have {next(iter(keys.values()))!r}. Remove it.")
    return next(iter(keys), None)
