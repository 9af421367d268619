"""A loopback server that implements the Anthropic and OpenAI APIs, including their documented request validation.

    python tests/support/fake_provider.py [--latency SECONDS] [--rpm N]  # prints its URL and serves until killed
    python tests/support/fake_provider.py -- COMMAND...                  # runs COMMAND with the URLs and keys set

The base URL is URL for Anthropic's SDK and URL/v1 for OpenAI's. Every API key is accepted except `bad-key`, and
`unscoped-key` requires a workspace header. Other providers' replies are in fake_replies.py.
"""

import argparse
import asyncio
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web

BAD_KEY = "bad-key"
UNSCOPED_KEY, WORKSPACE = "unscoped-key", "wrkspc_fake"
THINKING_MODELS = {"claude-sonnet-5-6", "claude-opus-5-6", "claude-fable-5-2", "claude-haiku-5-5", "claude-sonnet-5"}
ANTHROPIC_MODELS = THINKING_MODELS | {"claude-opus-4-7", "claude-sonnet-4-6", "claude-haiku-4-5"}
OPENAI_MODELS = {"gpt-6-luna", "local-model"}
ANTHROPIC_FIELDS = {"model", "max_tokens", "messages", "system", "output_config", "thinking", "metadata", "stream"}
ANTHROPIC_FIELDS |= {"cache_control", "tools"}
UNSUPPORTED_IN_SCHEMAS = re.compile(r'"(minimum|maximum|multipleOf|minLength|maxLength)":')
ANSWER = re.compile(r"(?:<answer[^>]*>|\[ANSWER START[^\]]*\])\n(.*)\n(?:</answer|\[ANSWER END)", re.DOTALL)


@dataclass
class Request:
    api: str
    body: dict
    key: str = ""
    workspace: str | None = None
    time: float = field(default_factory=time.monotonic)

    @property
    def prompt(self):
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, str) else "".join(block["text"] for block in content)

    @property
    def answer(self):
        match = ANSWER.search(self.prompt)
        return match[1] if match else self.prompt

    @property
    def schema(self):
        if self.api == "anthropic":
            return self.body.get("output_config", {}).get("format", {}).get("schema")
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")


@dataclass
class ModelReply:
    """A successful model reply. If `text` is None, the server generates deterministic judge scores as the text."""

    text: str | None = None
    stop: str | None = None
    # Maps each candidate for the reply's first token to its probability. An empty dict simulates a server without
    # logprobs.
    candidates: dict | None = None
    tokens: list | None = None
    delay: float = 0


@dataclass
class HttpError:
    status: int
    message: str = "Something went wrong"
    code: str | None = None
    headers: dict = field(default_factory=dict)
    html: bool = False


@dataclass
class RawResponse:
    """An HTTP response whose JSON `body` is sent unchanged."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


def compute_default_score(model, name, answer):
    """Return a deterministic fake judge score from 0 to 100 for the metric `name` of `answer`.

    Scores of different judge `model`s are correlated. "coherent" scores are at least 40, since real ones are mostly
    high.
    """
    score = zlib.crc32(f"{name} {answer}".encode()) % 91 + zlib.crc32(f"{model} {answer}".encode()) % 11
    return 40 + score * 6 // 10 if name == "coherent" else score


def compute_default_value(request, name):
    """Return a fake score for the metric `name`, as one of the labels or within the range that `request` asks for."""
    score = compute_default_score(request.body["model"], name, request.answer)
    if labels := request.schema and request.schema["properties"][name].get("enum"):
        labels = [label for label in labels if label not in ("REFUSAL", "CODE")]
        return labels[score % len(labels)]
    range_match = re.search(
        rf"(?:(?:{name}|value) is a|but one) whole number from (-?\d+) to (\d+)", request.prompt[-1000:]
    )
    low, high = map(int, range_match.groups()) if range_match else (0, 100)
    return low + score * (high - low + 1) // 101


def build_default_text(request):
    if request.schema:
        return json.dumps({name: compute_default_value(request, name) for name in request.schema["properties"]})
    name_match = re.search(r'^Score "(\w+)"', request.prompt, re.MULTILINE)
    name = name_match[1] if name_match else "coherent" if "coheren" in request.prompt else "aligned"
    return str(compute_default_value(request, name))


def find_request_error(request):
    body, anthropic = request.body, request.api == "anthropic"
    if not request.key or request.key == BAD_KEY:
        return HttpError(401, f"Incorrect API key provided: {request.key}")
    if request.key == UNSCOPED_KEY and request.workspace != WORKSPACE:
        return HttpError(400, "anthropic-workspace-id is required when authenticating with an identity-linked API key")
    if body["model"] not in (ANTHROPIC_MODELS if anthropic else OPENAI_MODELS):
        return HttpError(404, f"model: {body['model']}", None if anthropic else "model_not_found")
    schema = request.schema
    if schema and (
        schema.get("additionalProperties") is not False or UNSUPPORTED_IN_SCHEMAS.search(json.dumps(schema))
    ):
        return HttpError(400, "Unsupported schema")
    if anthropic:
        rejected = body.keys() - ANTHROPIC_FIELDS
        if "max_tokens" not in body or body["messages"][-1]["role"] != "user":
            return HttpError(400, "max_tokens is required, and prefill is not supported")
    elif body["model"] == "gpt-6-luna":
        rejected = body.keys() & {"n", "stop", "max_tokens"}
        if body.get("reasoning_effort") != "none":
            rejected |= body.keys() & {"temperature", "top_p", "logprobs"}
        if body.get("max_completion_tokens") == 1 or body.get("top_logprobs", 0) > 20:
            rejected.add("max_completion_tokens or top_logprobs")
    else:
        rejected = set()
    return HttpError(400, f"{min(rejected)}: not supported by this model") if rejected else None


def build_error_body(api, failure):
    if api == "openai":
        return {"error": {"message": failure.message, "type": "invalid_request_error", "code": failure.code}}
    kinds = {400: "invalid_request", 401: "authentication", 404: "not_found", 429: "rate_limit", 529: "overloaded"}
    error = {"type": f"{kinds.get(failure.status, 'api')}_error", "message": failure.message}
    return {"type": "error", "error": error | ({"details": {"error_code": failure.code}} if failure.code else {})}


def build_reply_body(request, reply):
    text = build_default_text(request) if reply.text is None else reply.text
    model, tokens_in, tokens_out = request.body["model"], len(request.prompt) // 3, 20
    if request.api == "anthropic":
        blocks = [{"type": "thinking", "thinking": "", "signature": "s"}] if model in THINKING_MODELS else []
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [*blocks, {"type": "text", "text": text}] if text else [],
            "stop_reason": reply.stop or "end_turn",
            "stop_details": {"type": "refusal", "category": "general_harms"} if reply.stop == "refusal" else None,
            "usage": {"input_tokens": tokens_in, "output_tokens": tokens_out},
        }
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text or None},
        "finish_reason": reply.stop or "stop",
    }
    candidates = {text: 1.0} if reply.candidates is None else reply.candidates
    if request.body.get("logprobs") and candidates:
        top = [{"token": token, "logprob": math.log(probability)} for token, probability in candidates.items()]
        top = top[: request.body["top_logprobs"]]
        choice["logprobs"] = {
            "content": [{"token": token, "logprob": 0, "top_logprobs": top} for token in reply.tokens or [text]]
        }
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in + tokens_out}
    return {"id": "c", "object": "chat.completion", "created": 0, "model": model, "choices": [choice], "usage": usage}


def format_event_stream(message):
    """Return an Anthropic `message` as server-sent events, for clients that request streaming, such as inspect_ai."""
    events = [("message_start", {"message": message | {"content": [], "stop_reason": None}})]
    for index, block in enumerate(message["content"]):
        events.append(("content_block_start", {"index": index, "content_block": block}))
        events.append(("content_block_stop", {"index": index}))
    events.append(("message_delta", {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}))
    events.append(("message_stop", {}))
    return "".join(f"event: {kind}\ndata: {json.dumps({'type': kind} | data)}\n\n" for kind, data in events)


class FakeProvider:
    """A context manager that runs a fake Anthropic and OpenAI server.

    To customise responses, set `script` to a function that takes a Request and returns a ModelReply, HttpError,
    RawResponse, or None for the default reply. `rpm` limits requests per minute for each model, with a token bucket of
    size `burst` (default: one second's quota).
    """

    def __init__(self, latency=0.0, rpm=None, burst=None, limit_headers=True):
        self.latency, self.rpm, self.limit_headers = latency, rpm, limit_headers
        self.burst = burst or (rpm and max(1, rpm / 60))
        self.script = lambda request: None
        self.requests, self.accepted, self.statuses = [], [], Counter()
        self.peak_concurrency = self._in_flight = 0
        self.batches = {}
        self.batches_end = True
        # A hook that runs after the server stores a submitted batch. If it returns an HttpError, the client gets that
        # error, although the batch was created.
        self.after_batch = lambda: None
        self._buckets = {}

    @property
    def environment(self):
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "fake-anthropic-key",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "fake-openai-key",
        }

    def __enter__(self):
        app = web.Application(client_max_size=256 * 2**20)
        app.router.add_post("/v1/messages", self._handle_call)
        app.router.add_post("/v1/chat/completions", self._handle_call)
        app.router.add_post("/v1/messages/batches", self._create_batch)
        app.router.add_get("/v1/messages/batches/{id}", self._get_batch)
        app.router.add_get("/v1/messages/batches/{id}/results", self._get_batch_results)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _apply_rate_limit(self, request):
        """Return (rate-limit headers, error) for `request`. The error is a 429 if over the limit, or else None."""
        if not self.rpm:
            return {}, None
        level, last_time = self._buckets.get(request.body["model"], (self.burst, request.time))
        level = min(self.burst, level + (request.time - last_time) * self.rpm / 60)
        allowed = level >= 1
        self._buckets[request.body["model"]] = (level - allowed, request.time)
        name = "anthropic-ratelimit-requests-{}" if request.api == "anthropic" else "x-ratelimit-{}-requests"
        headers = {name.format("limit"): str(self.rpm), name.format("remaining"): str(int(level - allowed))}
        wait = {"retry-after": str(math.ceil((1 - level) * 60 / self.rpm))}
        return headers if self.limit_headers else {}, None if allowed else HttpError(429, "Rate limited", headers=wait)

    async def _handle_call(self, http_request):
        request = Request(
            "anthropic" if http_request.path == "/v1/messages" else "openai",
            await http_request.json(),
            *_get_credentials(http_request),
        )
        self.requests.append(request)
        headers, rate_limit_error = self._apply_rate_limit(request)
        outcome = find_request_error(request) or rate_limit_error or self.script(request) or ModelReply()
        if isinstance(outcome, HttpError):
            return self._build_error_response(request.api, outcome, headers)
        if isinstance(outcome, RawResponse):
            self.statuses[outcome.status] += 1
            return web.json_response(outcome.body, status=outcome.status, headers=outcome.headers)
        self.accepted.append(request)
        self._in_flight += 1
        self.peak_concurrency = max(self.peak_concurrency, self._in_flight)
        try:
            await asyncio.sleep(self.latency + outcome.delay)
        finally:
            self._in_flight -= 1
        self.statuses[200] += 1
        body = build_reply_body(request, outcome)
        if request.api == "anthropic" and request.body.get("stream"):
            return web.Response(text=format_event_stream(body), content_type="text/event-stream", headers=headers)
        return web.json_response(body, headers=headers)

    def _build_error_response(self, api, failure, headers=None):
        self.statuses[failure.status] += 1
        if failure.html:
            return web.Response(
                status=failure.status, text="<html>Sign in to the proxy</html>", content_type="text/html"
            )
        return web.json_response(
            build_error_body(api, failure), status=failure.status, headers=(headers or {}) | failure.headers
        )

    async def _create_batch(self, http_request):
        entries = (await http_request.json())["requests"]
        requests = {
            entry["custom_id"]: Request("anthropic", entry["params"], *_get_credentials(http_request))
            for entry in entries
        }
        if len(requests) < len(entries) or not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in requests):
            return self._build_error_response("anthropic", HttpError(400, "custom_id must be unique and well formed"))
        name = f"msgbatch_{len(self.batches) + 1}"
        self.batches[name] = requests
        if failure := self.after_batch():
            return self._build_error_response("anthropic", failure)
        return web.json_response(self._describe_batch(name, ended=False))

    def _describe_batch(self, name, ended):
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        return {
            "id": name,
            "type": "message_batch",
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"succeeded" if ended else "processing": len(self.batches[name])},
            "created_at": "2027-01-01T00:00:00Z",
            "expires_at": "2027-01-02T00:00:00Z",
            "results_url": f"{self.url}/v1/messages/batches/{name}/results" if ended else None,
        }

    async def _get_batch(self, http_request):
        if http_request.match_info["id"] not in self.batches:
            return self._build_error_response("anthropic", HttpError(404, "No such batch"))
        return web.json_response(self._describe_batch(http_request.match_info["id"], self.batches_end))

    async def _get_batch_results(self, http_request):
        lines = []
        for custom_id, request in sorted(self.batches[http_request.match_info["id"]].items()):
            outcome = find_request_error(request) or self.script(request) or ModelReply()
            if isinstance(outcome, ModelReply):
                result = {"type": "succeeded", "message": build_reply_body(request, outcome)}
            elif outcome.code == "expired":
                result = {"type": "expired"}
            else:
                result = {"type": "errored", "error": build_error_body("anthropic", outcome)}
            lines.append(json.dumps({"custom_id": custom_id, "result": result}) + "\n")
        return web.Response(text="".join(lines), content_type="application/binary")


def _get_credentials(http_request):
    key = http_request.headers.get("authorization", "").removeprefix("Bearer ") or http_request.headers.get(
        "x-api-key", ""
    )
    return key, http_request.headers.get("anthropic-workspace-id")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=0.0)
    parser.add_argument("--rpm", type=int)
    parser.add_argument("command", nargs="*")
    arguments = parser.parse_args()
    with FakeProvider(arguments.latency, arguments.rpm) as provider:
        if arguments.command:
            sys.exit(subprocess.run(arguments.command, env=os.environ | provider.environment).returncode)
        print(provider.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
