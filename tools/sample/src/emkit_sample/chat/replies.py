"""Parse and validate the replies of a chat endpoint."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from emkit_sample.server.client import RESUME_HINT, ServerClient
from emkit_shared.hosted.completions import is_filtered_completion
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.answers import FILTERED, NO_CONTENT, Answer, split_leading_thinking

# How far a reported token count may differ from the token limit, since only some providers count control tokens.
_TOKEN_COUNT_TOLERANCE = 8
_THINK, _END_THINK = "<think>", "</think>"


class _Text(Struct, tag="text"):
    text: str


class _Refusal(Struct, tag="refusal"):
    text: str = field(name="refusal")


class _Thinking(Struct, tag="thinking"):
    thinking: str | list[_Text]


class _Message(Struct):
    content: str | list[_Text | _Refusal | _Thinking] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    finish_reason: str
    # None if the provider's content filter removed the message.
    message: _Message | None = None


class _Details(Struct):
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _Details | None = None


class _Reply(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    model: str | None = None
    usage: _Usage | None = None


def has_unopened_thinking(completion: Row) -> bool:
    """Return whether the reply has </think> but no <think>, which means that the prompt opened the thinking block."""
    match completion.get("choices"):
        case [{"message": {"content": str(content)}}, *_]:
            return _END_THINK in content and _THINK not in content
    return False


def read_reply(
    client: ServerClient, raw_reply: Row, limit: int, may_think: bool, prompt_opens_thinking: bool
) -> tuple[Answer, str | None]:
    """Return (answer, served model name). Raise UserError if `raw_reply` violates the token `limit` or `may_think`."""
    try:
        reply = msgspec.convert(raw_reply, _Reply)
    except msgspec.ValidationError as error:
        raise UserError(f"{client.name} sent no chat completion: {client.quote(raw_reply)}") from error
    choice, usage = reply.choices[0], reply.usage or _Usage()
    reason = FILTERED if is_filtered_completion(raw_reply) else choice.finish_reason
    reasoning_tokens = (usage.completion_tokens_details or _Details()).reasoning_tokens or 0
    thinking, content = _split_thinking(choice.message or _Message(), prompt_opens_thinking, reason)
    text = content or ""
    if not may_think and (thinking or reasoning_tokens):
        raise UserError(f"{client.name} let the model think in spite of --no-thinking. Leave out that option.")
    if thinking is None and reason == "length" and not text:
        # Record empty thinking: a reply with no text at the token limit spent all its tokens on hidden thinking.
        thinking = ""

    if Answer(text, finish_reason=reason).has_end_token:
        reason = NO_CONTENT if content is None else "stop"
    elif reason not in ("length", FILTERED):
        raise UserError(f"{client.name} sent the unexpected finish_reason {client.quote(reason)}. {RESUME_HINT}")
    if usage.completion_tokens:
        # Check that the server applied `limit`. The test for stopping early counts thinking tokens, which may appear
        # only in `total_tokens`. The test for exceeding `limit` omits them, since some providers do not limit thinking.
        generated_count = max(usage.completion_tokens, (usage.total_tokens or 0) - (usage.prompt_tokens or 0))
        is_too_short = reason == "length" and generated_count < limit - _TOKEN_COUNT_TOLERANCE
        if is_too_short or usage.completion_tokens - reasoning_tokens > limit + _TOKEN_COUNT_TOLERANCE:
            raise UserError(
                f"{client.name} ended an answer after {generated_count} tokens, and not at the limit of {limit}. "
                + ("Lower --max-tokens." if is_too_short else "It ignores --max-tokens; try --backend server.")
            )
    answer = Answer(client.redact_answer(text), thinking and client.redact_answer(thinking), reason)
    return answer, reply.model and client.quote(reply.model)


def _split_thinking(message: _Message, prompt_opens_thinking: bool, reason: str) -> tuple[str | None, str | None]:
    """Return (thinking, answer text). Providers put thinking in a separate field, a content part or <think> tags."""
    thinking_parts, text = [message.reasoning_content or message.reasoning or None], message.content
    if isinstance(text, list):
        thinking_parts += [_join_text(part.thinking) for part in text if isinstance(part, _Thinking)]
        answer_parts = [part for part in text if not isinstance(part, _Thinking)]
        text = _join_text(answer_parts) if answer_parts else None
    text = message.refusal if message.refusal and not text else text
    if text and prompt_opens_thinking and not any(thinking_parts) and (_END_THINK in text or reason == "length"):
        text = _THINK + text.lstrip().removeprefix(_THINK)
    # Extract thinking only if the text starts with <think>. A lone </think> is part of the answer.
    if text and text.lstrip().startswith(_THINK):
        # Add the closing tag if the token limit cut the thinking off before it.
        thinking, text = split_leading_thinking(text if _END_THINK in text else text + _END_THINK)
        thinking_parts.append(thinking)
    unique_parts = dict.fromkeys(part for part in thinking_parts if part is not None)
    return "\n\n".join(filter(None, unique_parts)) if unique_parts else None, text


def _join_text(parts: str | Sequence[_Text | _Refusal]) -> str:
    return parts if isinstance(parts, str) else "".join(part.text for part in parts)
