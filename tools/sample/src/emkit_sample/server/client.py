"""A concurrent HTTP client for OpenAI-compatible servers, with retries. It redacts secrets from all messages."""

import asyncio
import os
import re
import sys
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from emkit_shared.hosted.completions import raise_embedded_error
from emkit_shared.hosted.errors import TRANSIENT, CallError, Cause, classify_response
from emkit_shared.hosted.retries import call_with_retries
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.jsonl import Row, replace_lone_surrogates
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.answers import FILTERED

KEY_VARIABLE = "EMKIT_SERVER_KEY"
# Nine retries take about two minutes with backoff, which is enough for a server to restart.
MAX_RETRIES = 9
# The first request of a run is retried less, so that a wrong URL fails within seconds.
FIRST_REQUEST_RETRIES = 2
_FAILURES_BEFORE_NOTICE = 4
# At most this many times `concurrency` requests may be submitted but not yet yielded to the caller.
_UNWRITTEN_BATCHES = 8
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
# Matches dummy API keys such as "EMPTY". These are not redacted from answers, where they may be ordinary words.
_PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z]{0,15}")
# Maps each error that affects only one request to the `finish_reason` to record instead of failing the job.
_FINISH_REASONS = {Cause.FILTERED: FILTERED, Cause.OUTPUT_LIMIT: "length"}
RESUME_HINT = "With --out, a rerun continues."


class RejectedError(UserError):
    """The server is reachable, but rejected this request."""


def parse_server_url(text: str) -> tuple[URL, URL]:
    """Parse --server-url. Return (the full URL, the API's base URL without the possibly secret login and query)."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("--server-url must look like http://localhost:8000/v1.")
    return url, url.origin().with_path(url.path.rstrip("/") or "/v1")


class ServerClient:
    """A context manager that runs requests on a background thread, so they continue while the caller writes rows."""

    def __init__(self, url: str, concurrency: int) -> None:
        parsed_url, self._base_url = parse_server_url(url)
        self._concurrency = concurrency
        self._query = parsed_url.query
        self.name = f"The server at {parsed_url.origin()}"

        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} contains non-ASCII or unprintable characters. Set it again.")
        login = b64encode(f"{parsed_url.user or ''}:{parsed_url.password or ''}".encode()).decode()
        has_login = bool(parsed_url.user or parsed_url.password)
        if key and has_login:
            raise UserError(f"Give either {KEY_VARIABLE} or a login in --server-url, not both.")
        self._headers = {"Content-Type": "application/json"}
        if key or has_login:
            self._headers["Authorization"] = f"Bearer {key}" if key else f"Basic {login}"
        secrets = [key, login if has_login else "", parsed_url.password or parsed_url.user]
        secrets += [value for name, value in parsed_url.query.items() if name != "api-version"]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._reported_retry = self._reported_secret = self._has_failed = self._is_draining = False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._submit(self._open()).result()
        return self

    def __exit__(self, *exception: object) -> None:
        # Skip cleanup at interpreter shutdown (as after a broken pipe), because the loop's thread has stopped.
        if sys.is_finalizing():
            return
        self._submit(self._close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def list_models(self) -> list[Row]:
        cards = self._submit(self._request("models", None, FIRST_REQUEST_RETRIES)).result().get("data")
        if not isinstance(cards, list) or not all(isinstance(card, dict) and "id" in card for card in cards):
            raise UserError(f"{self.name} returned no list of models. Check that --server-url is its OpenAI-style API.")
        return cards

    def fetch_metrics(self) -> str:
        """Return the server's Prometheus metrics page, or an empty string if the request fails."""
        try:
            return self._submit(self._send(self._base_url.parent / "metrics", None)).result()[0]
        except CallError:
            return ""

    def request_completion(self, body: Row, endpoint: str = "completions", max_retries: int = MAX_RETRIES) -> Row:
        """POST `body` and return the JSON reply. A content-filter or token-limit error becomes its `finish_reason`."""
        return self._submit(self._request(endpoint, body, max_retries)).result()

    def iter_completions[Tag](
        self,
        requests: Iterable[tuple[Tag, Callable[[], Row]]],
        endpoint: str = "completions",
        on_reply: Callable[[Tag, Row], None] | None = None,
    ) -> Iterator[tuple[Tag, Future[Row]]]:
        """Send `requests`, which are (tag, body builder) pairs, and yield (tag, future reply) in the same order.

        `requests` is consumed lazily, and each body is built only when sent, since embeddings can take megabytes.
        `on_reply` runs on the client's thread; if it raises, that request fails. After a failure, no request starts.
        """

        async def complete_request(tag: Tag, build_body: Callable[[], Row]) -> Row:
            async with self._semaphore:
                if self._has_failed:
                    raise asyncio.CancelledError
                try:
                    reply = await self._request(endpoint, build_body(), MAX_RETRIES)
                    if on_reply:
                        on_reply(tag, reply)
                except Exception:
                    self._has_failed = True
                    raise
                return reply

        pending: deque[tuple[Tag, Future[Row]]] = deque()
        for tag, build_body in requests:
            pending.append((tag, self._submit(complete_request(tag, build_body))))
            while pending and (len(pending) >= _UNWRITTEN_BATCHES * self._concurrency or pending[0][1].done()):
                yield pending.popleft()
        yield from pending

    def drain_requests(self) -> None:
        """Wait for the requests in flight, and cancel all others, including retries."""

        async def drain_tasks() -> None:
            self._is_draining = True
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks - self._in_flight:
                task.cancel()
            if self._in_flight:
                # Ignore a failure to print the notice, which happens if the terminal or pipe has closed.
                with suppress(OSError):
                    print_notice(f"Stopping after {len(self._in_flight)} requests in flight finish. Ctrl-C drops them.")
            await asyncio.gather(*tasks, return_exceptions=True)

        self._submit(drain_tasks()).result()

    def report_standard_fields_only(self) -> None:
        print_notice(f"{self.name} accepts only OpenAI's fields. Check that it applies no top-k, min-p or penalty.")

    def quote(self, text: object) -> str:
        """Return server `text` as one short line for an error message, redacting any API key that it echoes."""
        return " ".join(self._redact_secrets(str(text)).split())[:300]

    def _redact_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def redact_answer(self, answer: str) -> str:
        """Return `answer` with secrets replaced by [hidden], and print a notice on the first replacement."""
        for secret in self._secrets:
            if secret in answer and not _PLACEHOLDER.fullmatch(secret):
                answer = answer.replace(secret, "[hidden]")
                if not self._reported_secret:
                    self._reported_secret = True
                    print_notice(f"{self.name} repeats its key in an answer. The rows have [hidden] instead.")
        return answer

    def _submit(self, coroutine: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _open(self) -> None:
        self._semaphore = asyncio.Semaphore(self._concurrency)
        self._in_flight: set[asyncio.Task[Any] | None] = set()
        self._has_failed = self._is_draining = False
        # The keep-alive timeout is below uvicorn's, which closes a connection after five idle seconds.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=_TIMEOUT)

    async def _close(self) -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await self._session.close()

    async def _request(self, endpoint: str, fields: Row | None, max_retries: int) -> Row:
        """Return the JSON reply, with retries. Raise RejectedError for a bad request, UserError for other errors."""
        url = self._base_url / endpoint
        body = None if fields is None else msgspec.json.encode(fields)

        async def fetch_reply() -> Row:
            text, headers = await self._send(url, body)
            if not isinstance(reply := _decode_body(text), dict):
                raise CallError(Cause.UNREACHABLE, "does not reply in JSON. --server-url must be its OpenAI-style API")
            raise_embedded_error(reply, headers, self._redact_secrets)
            return reply

        def handle_retry(error: CallError, failure_count: int) -> None:
            if self._is_draining:
                raise error
            if failure_count >= _FAILURES_BEFORE_NOTICE and not self._reported_retry:
                self._reported_retry = True
                print_notice(f"{self._describe_error(error, url)} Trying again.")

        try:
            return await call_with_retries(fetch_reply, max_retries, on_retry=handle_retry)
        except CallError as error:
            problem = self._describe_error(error, url)
            if body is not None and error.cause in _FINISH_REASONS:
                return {"choices": [{"finish_reason": _FINISH_REASONS[error.cause]}], "detail": problem}
            raise _build_user_error(error, problem) from error

    async def _send(self, url: URL, body: bytes | None) -> tuple[str, Mapping[str, str]]:
        """Send one request, and return the response's text and headers. Raise CallError unless the status is 200."""
        method = "GET" if body is None else "POST"
        self._in_flight.add(task := asyncio.current_task())
        try:
            # Redirects are disabled, because one could send the prompts to another host.
            request = self._session.request(method, url, params=self._query, data=body, allow_redirects=False)
            async with request as response:
                # Replace invalid bytes, because the token limit can cut an answer in the middle of a UTF-8 character.
                text = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            # Remove any URL from the aiohttp error message, because its query may contain an API key.
            detail = get_first_line(error).partition("url=")[0].partition("://")[0]
            raise CallError(Cause.UNREACHABLE, f"does not answer ({self.quote(detail)})") from error
        finally:
            self._in_flight.discard(task)
        if response.status != 200:
            raise classify_response(response.status, _decode_body(text), response.headers, self._redact_secrets)
        return text, response.headers

    def _describe_error(self, error: CallError, url: URL) -> str:
        if error.status is None:
            return f"{self.name} {error.detail}."
        return f"{self.name} answered {error.status} to {url.path.removeprefix(self._base_url.path)}: {error.detail}."


def _build_user_error(error: CallError, problem: str) -> UserError:
    if error.cause is Cause.KEY:
        return UserError(f"{problem} Put its key in {KEY_VARIABLE}.")
    if error.cause is Cause.CREDIT:
        return UserError(f"{problem} Waiting will not help: add credit or raise the spend limit. {RESUME_HINT}")
    if error.exceeds_max_retry_after:
        return UserError(f"{problem} Its Retry-After is {error.retry_after:.0f} seconds. {RESUME_HINT}")
    if error.cause in TRANSIENT:
        return UserError(f"{problem} Check the server. {RESUME_HINT}")
    return RejectedError(problem)


def _decode_body(text: str) -> Any:
    """Return the decoded JSON, or `text` if it is not JSON."""
    try:
        return msgspec.json.decode(replace_lone_surrogates(text))
    except (ValueError, RecursionError):
        return text
