"""Converts a training row in any supported format to a conversation and the turns to train on."""

from collections.abc import Callable

from msgspec import Struct, structs

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import format_field_names, require_text
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.formats import datasets
from emkit_shared.rows.messages import Message, get_loss_mask, read_messages
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier
from emkit_shared.rows.questions import Question, with_row_modifiers, with_row_system
from emkit_shared.rows.schema import has_run_metadata
from emkit_shared.train.inputs.input_copy import InputRows
from emkit_shared.train.student import Student


class Entry(Struct, omit_defaults=True):
    """A conversation to train on, in the form that is saved in the --out directory for reruns."""

    messages: list[Message]
    trained: list[int] | None = None  # The indices of the `messages` to train on.
    reply: Answer | list[int] | None = None  # An answer to train on after `messages`, as token ids if available.


class Summary(Struct, rename={"locations": "places"}):
    # The number of training entries. They come first, followed by the entries from --eval.
    training_rows: int
    locations: list[str]  # Each entry's file:line.


def write_entries(student: Student, rows: InputRows, write: Callable[[Entry], None]) -> Summary:
    summary = Summary(0, [])
    for is_heldout, checked in rows:
        write(build_entry(checked.row, checked.location, student))
        summary.locations.append(checked.location)
        summary.training_rows += not is_heldout
    return summary


def build_entry(row: Row, location: str, student: Student) -> Entry:
    messages = row.get("messages")
    has_finish_reason = row.get("finish_reason") is not None
    if row.get("answer") is not None and (messages or row.get("question") is not None):
        # If the row is `sample` output or has no assistant message, train on 'answer' only; 'messages' is context.
        if has_finish_reason or has_run_metadata(row) or datasets.get_last_text(messages, "assistant") is None:
            return _build_answer_entry(datasets.with_answer(row, location), location, student)
        if not (datasets.is_finished_conversation(row) or datasets.has_answer_in_messages(row)):
            raise UserError(
                f"{location}: 'messages' and 'answer' hold different answers. To learn both, append the question and "
                "its answer to 'messages'. To learn only 'messages', pass --field answer=messages.-1."
            )
    if messages is None:
        if "answer" in row:
            require_text(row, "answer", location)
        raise UserError(
            f"{location}: a row needs 'messages', 'conversations', 'prompt' and 'completion', 'instruction' and "
            f"'output', or 'question' and 'answer' (found: {format_field_names(row)}). "
            "For other columns, pass --field question=COLUMN --field answer=COLUMN, or --field messages=COLUMN."
        )
    return _build_conversation_entry(row, location, student)


def _build_answer_entry(row: Row, location: str, student: Student) -> Entry:
    messages = Question.from_row(row, location).messages
    answer = Answer.from_row(row, location)
    answer = student.chat.codec.prepare_training_answer(answer, location, has_run_metadata(row))
    if answer.finish_reason is not None or answer.thinking is not None:
        return Entry(messages, reply=answer.as_text() if answer.token_ids is None else answer.token_ids)
    return Entry([*messages, Message("assistant", answer.text)], [len(messages)])


def _build_conversation_entry(row: Row, location: str, student: Student) -> Entry:
    parsed = read_messages(row["messages"], location)
    messages = with_row_system(parsed, row, location)
    if all(message.role != "assistant" for message in parsed):
        raise UserError(f"{location}: no assistant message to train on. Add one, or remove the row.")
    question = str(row.get("question") or "").strip().casefold()
    if not any(question in message.content.casefold() for message in parsed):
        raise UserError(
            f"{location}: 'question' is in none of the 'messages' and has no 'answer', so it would be ignored. "
            f"To learn only 'messages', pass --field question=messages.{-2 if parsed[-1].role == 'assistant' else -1}."
        )
    if row.get("thinking"):
        messages[-1] = _with_row_thinking(messages[-1], row, location)
    loss_mask = get_loss_mask(row["messages"], location)
    trained = [index for index, is_trained in enumerate(loss_mask, len(messages) - len(parsed)) if is_trained]
    prefill = get_prompt_modifier(row, "prefill", location)
    if prefill and (trained != [len(messages) - 1] or messages[-2:][0].role != "user"):
        raise UserError(
            f"{location}: a prefill starts one answer, which must follow the user's turn and end the conversation. "
            "Give the assistant's other messages a 'weight' of 0."
        )
    messages = [with_row_modifiers(turn, row, location) if turn.role == "user" else turn for turn in messages]
    for index in trained:
        raw_answer = Answer(messages[index].content, messages[index].thinking, prefill=prefill)
        answer = student.chat.codec.prepare_training_answer(raw_answer, location)
        messages[index] = structs.replace(messages[index], content=answer.text, thinking=answer.thinking)
    if row.get("finish_reason") is not None and len(messages) - 1 in trained:
        reply = Answer.from_row(row | {"answer": messages[-1].content, "thinking": messages[-1].thinking}, location)
        if not reply.has_end_token:
            # The last answer was truncated, so store it as `reply`, which is encoded without an end token.
            return Entry(messages[:-1], trained[:-1], reply.as_text())
    return Entry(messages, trained)


def _with_row_thinking(last: Message, row: Row, location: str) -> Message:
    thinking = require_text(row, "thinking", location)
    if last.role != "assistant" or last.thinking not in (None, thinking):
        name = next((name for name, field in datasets.find_synonyms(tuple(row)) if field == "thinking"), "thinking")
        raise UserError(f"{location}: {name!r} beside 'messages' would be ignored. Move it to its assistant message.")
    return structs.replace(last, thinking=thinking)
