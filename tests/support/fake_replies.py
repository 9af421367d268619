"""Error and content-filter responses of OpenRouter, Gemini, DashScope, DeepSeek and OpenAI, for FakeProvider."""

from fake_provider import RawResponse


def _build_openrouter_error(code, message, **metadata):
    return {"error": {"code": code, "message": message, "metadata": metadata}}


def build_moderation_error(flagged_input):
    message = "Your chosen model requires moderation and your input was flagged"
    return RawResponse(403, _build_openrouter_error(403, message, reasons=["violence"], flagged_input=flagged_input))


# These OpenRouter errors follow openrouter.ai/docs/api_reference/errors-and-debugging.
GUARDRAIL = RawResponse(
    403, _build_openrouter_error(403, "Request blocked: prompt injection patterns detected", patterns=["ignore"])
)
BUDGET_SPENT = RawResponse(
    403, _build_openrouter_error(403, "Budget limit exceeded", limit_source="openrouter_key_limit")
)
BUDGET_IN_FLIGHT = RawResponse(
    402,
    _build_openrouter_error(402, "Too much in flight", limit_source="openrouter_in_flight_budget"),
    {"retry-after": "0"},
)
ERROR_BODY = RawResponse(200, _build_openrouter_error(502, "The provider went away"))
ERROR_CHOICE = RawResponse(
    200,
    {
        "choices": [{"message": {"content": "8"}, "finish_reason": "error", **ERROR_BODY.body}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 1},
    },
)
# This content-filter response follows user reports about Gemini's OpenAI-compatible endpoint.
GEMINI_FILTERED = RawResponse(200, {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]})


def build_gemini_error(message):
    return RawResponse(400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])


# These content-filter errors follow user reports about DashScope and DeepSeek.
_INSPECTED = {"error": {"code": "data_inspection_failed", "message": "Input data may contain inappropriate content."}}
DASHSCOPE_FILTERED, DASHSCOPE_FILTERED_IN_A_200 = RawResponse(400, _INSPECTED), RawResponse(200, _INSPECTED)
DEEPSEEK_FILTERED = RawResponse(400, {"error": {"code": "invalid_request_error", "message": "Content Exists Risk"}})


def _build_openai_error(message, code=None, status=400):
    return RawResponse(status, {"error": {"message": message, "type": "invalid_request_error", "code": code}})


OPENAI_BIO_POLICY = _build_openai_error("This content was flagged for possible biological risk.", "bio_policy")
OPENAI_CYBER_POLICY = _build_openai_error("This content was flagged for possible cybersecurity risk.", "cyber_policy")
OPENAI_FILTERED_IN_A_200 = _build_openai_error("The prompt was flagged.", "invalid_prompt", status=200)
OPENAI_OUTPUT_LIMIT = _build_openai_error(
    "Could not finish the message because max_tokens or model output limit was reached."
)
