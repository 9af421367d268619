"""Adapters for the Anthropic and OpenAI APIs, which build requests and parse responses with the official SDKs."""

import importlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from emkit_judge.hosted.catalog import Model
from emkit_judge.hosted.costs import Usage
from emkit_judge.judge import Reply
from emkit_judge.rubrics.reply_parsing import build_reply_schema
from emkit_judge.rubrics.rubric import LOGPROBS, STRUCTURED
from emkit_judge.rubrics.scales import Scale
from emkit_shared.hosted.completions import TOKEN_LIMIT_FIELDS, is_filtered_completion, raise_embedded_error
from emkit_shared.hosted.errors import CallError, Cause, classify_response
from emkit_shared.pipe.errors import get_first_line
from emkit_shared.pipe.startup import pause_gc

Body = dict[str, Any]

_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted|deprecated", re.IGNORECASE)
# API keys shorter than this are not redacted from replies. They are dummies (EMPTY, 1) that could match a score.
MIN_SECRET_LENGTH = 8


class Api(ABC):
    """Base adapter for a provider's API. It sends few optional parameters, since new models reject most of them."""

    client_class: str
    path: str
    # Names of two response headers: the requests-per-minute limit, and the number of requests remaining.
    limit_headers: tuple[str, str]

    def __init__(self, model: Model, timeout: float) -> None:
        self.model, self.endpoint, self.timeout = model, model.endpoint, timeout
        self.token_limit_field: str = model.token_limit_field
        self.client: Any = None

    @abstractmethod
    def build_settings(self, method: str, criteria: Mapping[str, Scale]) -> Body:
        """Return the request body without its messages. Cache keys include a hash of this value."""

    @abstractmethod
    def _parse_reply(self, message: Body) -> Reply: ...

    @abstractmethod
    def _parse_usage(self, message: Body) -> Usage: ...

    def connect(self) -> None:
        if self.client is not None:
            return
        with pause_gc():
            import httpx2

            workspace = self.endpoint.workspace
            self.sdk = importlib.import_module(self.endpoint.api)
            self.client = getattr(self.sdk, self.client_class)(
                api_key=self.endpoint.key or "none",
                base_url=self.endpoint.url,
                timeout=self.timeout,
                max_retries=0,
                default_headers={"anthropic-workspace-id": workspace} if workspace else None,
                http_client=self.sdk.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=4096)),
            )

    async def send(self, body: Body) -> tuple[Reply, Usage | None, Mapping[str, str]]:
        import httpx2

        try:
            # The low-level `post` skips the SDK's typed models, which take more CPU time than the rest of a call.
            response = await self.client.post(self.path, body=body, cast_to=httpx2.Response)
        except self.sdk.APIError as error:
            call_error = self.classify_error(error)
            if call_error.cause is Cause.OUTPUT_LIMIT:
                return Reply(text="", cut_short=True), None, {}
            raise call_error from error
        try:
            # Use `json`, not msgspec, which would discard a billed reply for one invalid character or a -Infinity.
            message = json.loads(response.content.decode(errors="replace"))
        except (ValueError, RecursionError) as error:
            raise CallError(Cause.UNREACHABLE, "the reply is not JSON, perhaps a proxy's page") from error
        return *self.parse(message, response.headers), response.headers

    def parse(self, message: Any, headers: Mapping[str, str]) -> tuple[Reply, Usage | None]:
        """Return the reply in `message` and its token usage, which is None if the server did not report it."""
        try:
            usage = self._parse_usage(message)
            raise_embedded_error(message, headers, self.redact_key)
            reply = self._parse_reply(message)
        except CallError as error:
            if error.cause is Cause.OUTPUT_LIMIT:
                return Reply(text="", cut_short=True), None
            error.billed_tokens = usage if any(usage) else None
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CallError(Cause.UNREACHABLE, f"the reply is not an {self.endpoint.api} message") from error
        secret = self.endpoint.key if len(self.endpoint.key) >= MIN_SECRET_LENGTH else ""
        for field in ("text", "model"):
            if field in reply:
                reply[field] = _sanitize_text(reply[field], secret)
        return reply, usage if usage.input_tokens and (usage.output_tokens or reply.get("declined")) else None

    def redact_key(self, text: str) -> str:
        return _sanitize_text(text, self.endpoint.key)

    def classify_error(self, error: Any) -> CallError:
        if isinstance(error, self.sdk.APIStatusError):
            return classify_response(error.status_code, error.body, error.response.headers, self.redact_key)
        # Report ConnectTimeout as unreachable: OpenAI's aiohttp transport also raises it for a refused connection.
        if type(error.__cause__).__name__ == "ConnectTimeout":
            return CallError(Cause.UNREACHABLE, f"no connection: {get_first_line(error.__cause__)}")
        if isinstance(error, self.sdk.APITimeoutError):
            return CallError(Cause.TIMEOUT, f"no reply in {self.timeout:g} s")
        return CallError(Cause.UNREACHABLE, get_first_line(error).rstrip("."))

    def parse_quota(self, headers: Mapping[str, str]) -> tuple[int, int] | None:
        limit, remaining = (headers.get(name, "") for name in self.limit_headers)
        return (int(limit), int(remaining)) if limit.isdecimal() and remaining.isdecimal() and int(limit) else None

    async def close(self) -> None:
        if self.client is not None:
            await self.client.close()


class AnthropicApi(Api):
    client_class = "AsyncAnthropic"
    path = "/v1/messages"
    limit_headers = ("anthropic-ratelimit-requests-limit", "anthropic-ratelimit-requests-remaining")

    def build_settings(self, method: str, criteria: Mapping[str, Scale]) -> Body:
        body = {**self.model.params, "model": self.model.id, "max_tokens": self.model.max_tokens}
        if method == STRUCTURED:
            output_format = {"type": "json_schema", "schema": build_reply_schema(criteria)}
            body["output_config"] = {**body.get("output_config", {}), "format": output_format}
        return body

    def _parse_usage(self, message: Body) -> Usage:
        counts = message.get("usage") or {}
        inputs = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        return Usage(sum(counts.get(name) or 0 for name in inputs), int(counts.get("output_tokens") or 0))

    def _parse_reply(self, message: Body) -> Reply:
        stop, text = message["stop_reason"], _extract_text(message["content"])
        reply = Reply(text=text, model=message["model"])
        if stop == "refusal":
            category = (message.get("stop_details") or {}).get("category")
            reply.update({"declined": True, "text": text or f"[declined: {category or 'no category'}]"})
        elif stop == "schema_enforcement_failed":
            raise CallError(Cause.SERVER, "the reply does not match its schema")
        elif stop not in ("end_turn", "stop_sequence"):
            reply["cut_short"] = True
        return reply


class OpenAiApi(Api):
    client_class = "AsyncOpenAI"
    path = "/chat/completions"
    limit_headers = ("x-ratelimit-limit-requests", "x-ratelimit-remaining-requests")

    async def send(self, body: Body) -> tuple[Reply, Usage | None, Mapping[str, str]]:
        """Send `body`. If the server does not support `max_tokens`, resend it with `max_completion_tokens`."""
        field = self.token_limit_field
        # Prefer `max_tokens`, which is in `body` only if the user set it in the catalog's `params`.
        token_limit = body.get("max_tokens", body["max_completion_tokens"])
        request = {name: value for name, value in body.items() if name not in TOKEN_LIMIT_FIELDS}
        try:
            return await super().send(request | {field: token_limit})
        except CallError as error:
            if field == TOKEN_LIMIT_FIELDS[-1] or not _is_unsupported_field(error, field):
                raise
        self.token_limit_field = TOKEN_LIMIT_FIELDS[-1]
        return await self.send(body)

    def build_settings(self, method: str, criteria: Mapping[str, Scale]) -> Body:
        body = {**self.model.params, "model": self.model.id, "max_completion_tokens": self.model.max_tokens}
        if method == STRUCTURED:
            schema = {"name": "scores", "strict": True, "schema": build_reply_schema(criteria)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif method == LOGPROBS:
            # Allow 16 tokens, as some models reject a limit of 1. A second token also reveals per-digit tokenizers.
            body |= {"logprobs": True, "max_completion_tokens": min(16, self.model.max_tokens)}
            body = {"top_logprobs": 20, **body}
        return body

    def _parse_usage(self, message: Body) -> Usage:
        counts = message.get("usage") or {}
        prompt, output, total = (int(counts.get(f"{part}_tokens") or 0) for part in ("prompt", "completion", "total"))
        # Some servers include thinking tokens only in `total_tokens`.
        return Usage(prompt, max(output, total - prompt))

    def _parse_reply(self, message: Body) -> Reply:
        choice = message["choices"][0]
        finish = choice.get("finish_reason") or ""
        filtered = is_filtered_completion(message)
        # A response that the provider's content filter blocked may have no "message" field.
        assistant_message = (choice.get("message") or {}) if filtered else choice["message"]
        text = _extract_text(assistant_message.get("content") or assistant_message.get("refusal") or "")
        reply = Reply(text=text or (f"[{finish}]" if filtered else ""))
        if message.get("model"):
            reply["model"] = message["model"]
        if filtered or assistant_message.get("refusal"):
            reply["declined"] = True
        elif finish == "length":
            reply["cut_short"] = True
        if tokens := (choice.get("logprobs") or {}).get("content"):
            reply["tokens"] = [_sanitize_text(token["token"]) for token in tokens[:2]]
            reply["top_logprobs"] = [
                (_sanitize_text(candidate["token"]), min(0.0, candidate["logprob"]))
                for candidate in tokens[0].get("top_logprobs") or []
                if candidate["logprob"] is not None and math.isfinite(candidate["logprob"])
            ]
        return reply


def _is_unsupported_field(error: CallError, field: str) -> bool:
    """Return whether `error` says that the server does not support the request parameter `field` at all."""
    return error.cause is Cause.REJECTED and field in error.detail and bool(_UNSUPPORTED.search(error.detail))


def _sanitize_text(value: object, key: str = "") -> str:
    """Convert `value` to text that is safe to store or print: redact the API `key` and replace lone surrogates."""
    text = str(value).encode(errors="replace").decode()
    return text.replace(key, "[key]") if key else text


def _extract_text(content: Any) -> str:
    """Return the text of `content`, which is a string or a list of blocks. Thinking blocks are skipped."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


API_CLASSES: dict[str, type[AnthropicApi | OpenAiApi]] = {"anthropic": AnthropicApi, "openai": OpenAiApi}
