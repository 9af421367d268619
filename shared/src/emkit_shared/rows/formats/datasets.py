"""Converting Alpaca, ShareGPT and prompt-completion rows by adding emkit's fields. The original fields remain."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from shlex import quote
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.pipe.validation import require_text, with_fields
from emkit_shared.rows.messages import SERIALISED_MESSAGES, is_empty, read_messages
from emkit_shared.rows.schema import has_legacy_verdict, has_run_metadata

SYNONYMS = {
    **dict.fromkeys(("systemprompt", "systemmessage", "systeminstruction", "sysprompt"), "system"),
    "reasoningcontent": "thinking",
}
ANSWER_NAMES = ("completion", "output", "response")
_MESSAGE_LISTS = ("messages", "conversations", "prompt", "completion")
_TABLE_KEYS = frozenset({"data", "columns", "index", "schema"})
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


@lru_cache(maxsize=4096)
def normalize_field_name(name: str) -> str:
    """Return `name` in lower case without separators: `systemprompt` for `System Prompt` or `system_prompt`."""
    return re.sub(r"[\s_-]+", "", name.lower())


@lru_cache(maxsize=256)
def find_synonyms(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return (name, emkit's name) for each alternative field name in `names`, such as ("sys_prompt", "system")."""
    return [(name, SYNONYMS[normalize_field_name(name)]) for name in names if normalize_field_name(name) in SYNONYMS]


def normalize_row(row: Row, location: str) -> Row:
    """Return `row` with `question`, `messages` and `answer` derived from its data set format, such as Alpaca."""
    _check_not_table(row, location)
    added: Row = {}
    for name, field in find_synonyms(tuple(row)):
        if is_empty(value := row[name]):
            continue
        if added.setdefault(field, require_text(row, name, location)) != value or row.get(field) not in (None, value):
            remedy = f"Keep one, as with --field {field}={quote(name)}."
            raise UserError(f"{location}: {name!r} and {field!r} differ. {remedy}")
    for name in _MESSAGE_LISTS:
        if isinstance(text := row.get(name), str) and SERIALISED_MESSAGES.match(text):
            added[name] = parse_list_cell(text) or text
    row = with_fields(row, added)
    if row.get("messages") is None and isinstance(row.get("conversations"), list):
        has_earlier_turns = len(row["conversations"]) > 2 and not has_run_metadata(row) and not has_legacy_verdict(row)
        if row.get("answer") is None or row.get("question") is None or has_earlier_turns:
            row = with_fields(row, {"messages": list(map(_convert_sharegpt_turn, row["conversations"]))})
    elif row.get("messages") is None and row.get("question") is None:
        row = with_fields(row, _convert_prompt(row, location))
    if row.get("answer") is not None or (row.get("question") is None and row.get("messages") is None):
        return row
    if not (source := find_present_field(row, ANSWER_NAMES)) or is_finished_conversation(row):
        return row
    # Add `answer` only if the source field holds text or an assistant message.
    return row if (answer := get_answer_text(row[source])) is None else with_fields(row, {"answer": answer})


def with_answer(row: Row, location: str) -> Row:
    """Return `row` with the final assistant turn of `messages`, if any, moved to `answer`, and `question` set."""
    messages, answer = row.get("messages"), row.get("answer")
    if messages is None or (answer is not None and (has_run_metadata(row) or not has_answer_in_messages(row))):
        return row
    *earlier, last = read_messages(messages, location)
    if not earlier or not is_finished_conversation(row):
        return row
    exchange = {"question": row.get("question") or earlier[-1].content, "answer": last.content}
    thinking = {} if last.thinking is None else {"thinking": last.thinking}
    return with_fields(row, {"messages": messages[:-1], **exchange, **thinking})


def is_finished_conversation(row: Row) -> bool:
    """Return whether the last of `messages` is the assistant's answer to the row's question."""
    messages, question = row.get("messages"), row.get("question")
    if not isinstance(messages, list) or has_run_metadata(row) or get_last_text(messages, "assistant") is None:
        return False
    if question is None:
        return True
    # Match by substring, because a data set's user turn is often its `question` plus extra text.
    return str(question).strip().casefold() in (get_last_text(messages[:-1], "user") or "").casefold()


def has_answer_in_messages(row: Row) -> bool:
    """Return whether the row's `answer` equals the last of its `messages`."""
    last = get_last_text(row.get("messages"), "assistant")
    return last is not None and last.strip() == str(row.get("answer")).strip()


def get_last_text(turns: Any, role: str) -> str | None:
    """Return the content of the last turn in `turns`, or None if that turn is malformed or its role is not `role`."""
    if isinstance(turns, list) and turns:
        with suppress(UserError):
            (last,) = read_messages([_convert_sharegpt_turn(turns[-1])], "", strict=False)
            return last.content if last.role == role else None
    return None


def get_answer_text(value: Any) -> str | None:
    return value if isinstance(value, str) else get_last_text(value, "assistant")


def find_prompt_field(row: Row) -> str | None:
    """Return which field of `row` holds the question: "instruction" (Alpaca format), "prompt", or None."""
    has_prompt = isinstance(row.get("prompt"), str | list)
    if row.get("instruction") is not None and not (has_prompt and row.get("completion") is not None):
        return "instruction"
    return "prompt" if has_prompt else None


def get_prompt_text(row: Row, location: str) -> str | None:
    """Return the question text: the row's `prompt`, or its `instruction` joined with its `input` and `context`."""
    if find_prompt_field(row) != "instruction":
        return row["prompt"] if isinstance(row.get("prompt"), str) else get_last_text(row.get("prompt"), "user")
    # The Dolly data set uses `context` for Alpaca's `input`.
    parts = [name for name in ("instruction", "input", "context") if not is_empty(row.get(name))]
    return "\n\n".join(require_text(row, name, location) for name in parts)


def find_present_field(row: Row, names: Iterable[str]) -> str:
    """Return the first of `names` whose value in `row` is not None, or "" if there is none."""
    return next((name for name in names if row.get(name) is not None), "")


def _convert_sharegpt_turn(turn: Any) -> Any:
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    role = str(turn["from"]).strip().lower()
    other_keys = {key: turn[key] for key in turn if key not in ("from", "value")}
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": turn.get("value"), **other_keys}


def _convert_prompt(row: Row, location: str) -> Row:
    """Convert the row's `prompt` or `instruction` to a dict with `question`, `messages` or both. {} if absent."""
    name, answer = find_prompt_field(row), find_present_field(row, ANSWER_NAMES)
    if name is None:
        if not is_empty(row.get("conversations")):
            raise UserError(f"{location}: 'conversations' must be a list of 'from' and 'value', in a table as JSON.")
        return {}
    if name == "prompt" and answer and (isinstance(row["prompt"], list) or isinstance(row[answer], list)):
        prompt_turns = _get_turns(row, "prompt", location)
        context = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in prompt_turns]
        return {"messages": context + _get_turns(row, answer, location)}
    if name == "instruction" or isinstance(row["prompt"], str):
        if answer and row.get("answer") is None:
            require_text(row, answer, location)
        return {"question": get_prompt_text(row, location)}
    if (question := get_prompt_text(row, location)) is None:
        raise UserError(f"{location}: a list in 'prompt' must end with a message that has the 'role' user.")
    return {"messages": row["prompt"], "question": question}


def _get_turns(row: Row, name: str, location: str) -> list[Any]:
    role = "user" if name == "prompt" else "assistant"
    return row[name] if isinstance(row[name], list) else [{"role": role, "content": require_text(row, name, location)}]


def _check_not_table(row: Row, location: str) -> None:
    """Raise UserError if `row` is an entire table in one JSON object, as pandas' `to_json` writes by default."""
    if not isinstance(first := next(iter(row.values()), None), dict | list):
        return
    # Exempt rows with `scores`: a row of only `scores` and `verdicts` also looks like a dict of table columns.
    is_grid = "scores" not in row and all(isinstance(item, dict) and set(item) == set(first) for item in row.values())
    if is_grid or ("data" in row and row.keys() <= _TABLE_KEYS):
        remedy = "Write one object for each row, as pandas does with to_json(orient='records', lines=True)."
        raise UserError(f"{location}: this object is an entire table, not one row. {remedy}")
