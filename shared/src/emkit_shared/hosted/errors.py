"""Classification of API errors: transient, specific to one request, or fatal to the run."""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

MAX_RETRY_AFTER_SECONDS = 600
MAX_DETAIL_CHARACTERS = 300

_NO_CREDIT = re.compile(
    r"spend_limit_reached|insufficient_quota|billing_|reached your specified|credit balance is too low"
    r"|(budget|key) limit exceeded|arrearage",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content[_ ](filter|policy|management)|invalid_prompt|usage polic|input was flagged|flagged_input"
    r"|request blocked: ",
    re.IGNORECASE,
)
# Content-filter messages of DashScope, DeepSeek and OpenAI, which gateways forward under any HTTP status.
_FILTERED_AT_ANY_STATUS = re.compile(
    r"data_?inspection_?failed|may contain inappropriate content|content exists risk|\b(bio|cyber)_policy\b",
    re.IGNORECASE,
)
_OUTPUT_LIMIT = re.compile(r"model output limit was reached", re.IGNORECASE)
_BAD_KEY = re.compile(r"api[_ ]key[_ ](expired|invalid|not valid)|(incorrect|valid)[_ ]api[_ ]key", re.IGNORECASE)
_TOO_LONG = re.compile(r"too long|context[_ ](length|size|window)|input (length|token count)", re.IGNORECASE)
_NO_MODEL = re.compile(r"model_not_found|model_decommissioned", re.IGNORECASE)
_NO_WORKSPACE = re.compile(r"anthropic-workspace-id|workspace \S* ?not found", re.IGNORECASE)
# Classification ignores these OpenRouter metadata keys: they quote the prompt, which could match the patterns above.
_QUOTING_KEYS = ("flagged_input", "patterns")

# A function that removes API keys from a server's error text.
Redactor = Callable[[str], str]


class Cause(Enum):
    RATE_LIMIT = auto()
    OVERLOAD = auto()
    TIMEOUT = auto()
    SERVER = auto()
    UNREACHABLE = auto()
    FILTERED = auto()
    # The model used up its token limit, and the server reports that as an error.
    OUTPUT_LIMIT = auto()
    # The prompt exceeds the model's context.
    TOO_LONG = auto()
    REJECTED = auto()
    KEY = auto()
    WORKSPACE = auto()
    CREDIT = auto()
    MODEL = auto()


TRANSIENT = (Cause.RATE_LIMIT, Cause.OVERLOAD, Cause.TIMEOUT, Cause.SERVER, Cause.UNREACHABLE)


class CallError(Exception):
    def __init__(self, cause: Cause, detail: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(f"HTTP {status}: {detail}" if status else detail)
        self.cause, self.detail, self.status, self.retry_after = cause, detail, status, retry_after
        # The (input, output) token counts of the failed call, or None if it was not billed.
        self.billed_tokens: tuple[int, int] | None = None

    @property
    def exceeds_max_retry_after(self) -> bool:
        return self.cause in TRANSIENT and (self.retry_after or 0) > MAX_RETRY_AFTER_SECONDS


def classify_response(status: int, body: Any, headers: Mapping[str, str], redact: Redactor) -> CallError:
    """Build the CallError for an HTTP error response. `body` is decoded JSON or text; `redact` removes API keys."""
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    message = redact(str(error.get("message", error) if isinstance(error, dict) else error))
    detail = " ".join(message.split())[:MAX_DETAIL_CHARACTERS].rstrip(".")
    if isinstance(error, dict) and isinstance(metadata := error.get("metadata"), dict):
        body = error | {"metadata": metadata | {name: "" for name in _QUOTING_KEYS if name in metadata}}
    retry_after = _parse_retry_after(headers)
    # OpenRouter's 402 normally means no credit, but with a Retry-After header it means too many concurrent requests.
    cause = Cause.RATE_LIMIT if status == 402 and retry_after is not None else _find_cause(status, str(body))
    return CallError(cause, detail, status, retry_after)


def classify_embedded_error(error: Any, headers: Mapping[str, str], redact: Redactor) -> CallError:
    """Convert the `error` field of a 200 response to a CallError. A 4xx or 5xx `code` is used as the HTTP status."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return classify_response(int(code), error, headers, redact)
    client_error = classify_response(400, error, headers, redact)
    if client_error.cause in (Cause.FILTERED, Cause.OUTPUT_LIMIT, Cause.CREDIT):
        return client_error
    return classify_response(502, error, headers, redact)


def _find_cause(status: int, body: str) -> Cause:
    if status == 402 or (status < 500 and _NO_CREDIT.search(body)):
        return Cause.CREDIT
    if (status in (400, 403) and _FILTERED.search(body)) or _FILTERED_AT_ANY_STATUS.search(body):
        return Cause.FILTERED
    if _OUTPUT_LIMIT.search(body):
        return Cause.OUTPUT_LIMIT
    if status in (400, 403, 404) and _NO_WORKSPACE.search(body):
        return Cause.WORKSPACE
    if status == 404 or _NO_MODEL.search(body):
        return Cause.MODEL
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(body)):
        return Cause.KEY
    if status == 413 or (status == 400 and _TOO_LONG.search(body)):
        return Cause.TOO_LONG
    if status == 429:
        return Cause.RATE_LIMIT
    if status in (503, 529):
        return Cause.OVERLOAD
    return Cause.SERVER if status >= 500 or status in (408, 409) else Cause.REJECTED


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except ValueError:
        return None
