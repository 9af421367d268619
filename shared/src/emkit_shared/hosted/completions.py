"""Handling the differences between OpenAI-compatible servers: token limit fields, finish reasons and errors."""

from collections.abc import Mapping
from typing import Any

from emkit_shared.hosted.errors import Redactor, classify_embedded_error

# Request fields for the token limit, in the order to try. DeepSeek and older servers silently ignore
# `max_completion_tokens`, and the models that require it reject `max_tokens`.
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
# A `finish_reason` with one of these prefixes means that a content filter blocked the answer (Zhipu: "sensitive").
_FILTERED_REASONS = ("content_filter", "sensitive")
# The `finish_reason` of an aborted generation on OpenRouter, vLLM and DeepSeek respectively.
_ABORTED_REASONS = ("error", "abort", "insufficient_system_resource")


def is_filtered_completion(completion: dict[str, Any]) -> bool:
    """Return whether the provider's content filter blocked the answer in `completion["choices"][0]`."""
    return str(_get_first_choice(completion).get("finish_reason")).startswith(_FILTERED_REASONS)


def raise_embedded_error(completion: dict[str, Any], headers: Mapping[str, str], redact: Redactor) -> None:
    """Raise CallError if the body of a 200 response reports an error, at its top level or in its first choice."""
    if is_filtered_completion(completion):
        return
    choice = _get_first_choice(completion)
    if error := completion.get("error") or choice.get("error"):
        raise classify_embedded_error(error, headers, redact)
    if choice.get("finish_reason") in _ABORTED_REASONS:
        raise classify_embedded_error(f"the finish_reason is {choice['finish_reason']}", headers, redact)


def _get_first_choice(completion: dict[str, Any]) -> dict[str, Any]:
    match completion.get("choices"):
        case [dict() as choice, *_]:
            return choice
    return {}
