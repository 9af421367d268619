"""Judging through Anthropic's half-price batch API. Submitted batches are recorded, so a rerun never pays twice."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from emkit_judge.cache import JournalEntry
from emkit_judge.hosted.costs import Usage
from emkit_judge.hosted.model_judge import ModelJudge
from emkit_judge.hosted.pending import PendingCalls
from emkit_judge.interrupts import run_to_completion
from emkit_judge.judge import Call, Reply
from emkit_shared.hosted.errors import TRANSIENT, CallError, Cause, classify_response
from emkit_shared.hosted.retries import call_with_retries
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice

# Well below the API's limits of 100,000 requests and 256 MB per batch, to keep each upload short.
MAX_REQUESTS = 10_000
MAX_PROMPT_BYTES = 32 * 2**20
MAX_POLL_SECONDS = 60
UPLOAD_TIMEOUT = 600
MAX_RETRIES = 7
NEVER_SENT = "none"
_SUBMISSION_CLAIM_KEY = "f" * 32
_STATUS_OF_ERROR = {"invalid_request_error": 400, "request_too_large": 413, "billing_error": 402}


class OpenBatch(NamedTuple):
    entry: JournalEntry
    # The dollars of the --max-cost budget that are reserved for this batch.
    reserved: float
    calls: int


class BatchRunner:
    """Sends calls through the batch API, and stores the replies in the cache for the pipeline to read."""

    def __init__(self, lost_batch: str | None) -> None:
        self._lost_batch = lost_batch
        # Serialises submissions by the judges of this process. The cache's file lock only excludes other processes.
        self._submit_lock = asyncio.Lock()

    async def fill_cache(self, judge: ModelJudge, calls: PendingCalls) -> None:
        await self._send_trial_calls(judge, calls)
        while calls:
            judge.load()
            async with self._submit_lock, judge.cache.claim(_SUBMISSION_CLAIM_KEY):
                batches = await self._resume(judge, calls)
                batches += await self._submit(judge, calls, is_required=not batches)
            for batch in batches:
                await self._collect(judge, batch.entry, calls)
                judge.ledger.release(batch.reserved, calls=batch.calls)

    async def _send_trial_calls(self, judge: ModelJudge, calls: PendingCalls) -> None:
        """Send a few of `calls` unbatched to detect errors early, since a batch reports them only when it ends."""
        if any(judge.cache.find_batches(list(page)) for page in calls.iter_pages()):
            return
        tested_criteria: set[tuple[str, ...]] = set()
        for call in (call for page in calls.iter_pages() for call in page.values()):
            if call.criteria not in tested_criteria:
                calls.remove(call.key)
                reply = judge.failed_in_batch[call.key] = await judge.fetch(call)
                if reply.get("retryable") or judge.breaker.working_scores.issuperset(call.scores):
                    tested_criteria.add(call.criteria)

    async def _resume(self, judge: ModelJudge, calls: PendingCalls) -> list[OpenBatch]:
        """Remove already cached calls from `calls`. Return previously submitted batches that hold any of the rest."""
        recorded: dict[JournalEntry, None] = {}
        for page in calls.iter_pages():
            for key, reply in judge.cache.lookup(list(page)).items():
                if key in page and judge.accepts(page[key], reply):
                    calls.remove(key)
                    del page[key]
            recorded |= dict.fromkeys(judge.cache.find_batches(list(page)).values())
        batches = []
        for batch in recorded:
            confirmed = batch if batch.id else await self._resolve_unconfirmed(judge, batch)
            if confirmed:
                print_notice(f"{judge.name}: picking up batch {confirmed.id}.")
                batch_calls = calls.select(judge.cache.get_batch_keys(batch))
                reserved = [judge.compute_max_cost(call, batch=True) for call in batch_calls]
                for amount in reserved:
                    judge.ledger.reserve_unchecked(amount)
                batches.append(OpenBatch(confirmed, sum(reserved), len(reserved)))
        return batches

    async def _resolve_unconfirmed(self, judge: ModelJudge, batch: JournalEntry) -> JournalEntry | None:
        batch_id, self._lost_batch = self._lost_batch, None
        if batch_id is None:
            raise _build_unconfirmed_error(judge, batch, "an earlier run ended")
        if batch_id == NEVER_SENT:
            judge.cache.delete_batch(batch)
            return None
        remote_batch = await _request_with_retries(judge, lambda: judge.api.client.messages.batches.retrieve(batch_id))
        if remote_batch is None or sum(remote_batch.request_counts.to_dict().values()) != batch.size:
            raise UserError(f"--lost-batch: {batch_id} is not a batch of {batch.size:,} requests in this workspace.")
        return judge.cache.confirm_batch(batch, batch_id)

    async def _submit(self, judge: ModelJudge, calls: PendingCalls, is_required: bool) -> list[OpenBatch]:
        """Submit as many of `calls` as --max-cost allows, and return the new batches.

        If `is_required` is true, raise UserError when the budget does not cover even one call.
        """
        batches: list[OpenBatch] = []
        group: list[Call] = []
        size = 0
        for call in _iter_unsent_calls(judge, calls):
            max_cost = judge.compute_max_cost(call, batch=True)
            if is_required and not group:
                await judge.ledger.reserve(max_cost)
            elif not judge.ledger.try_reserve(max_cost):
                break
            length = len(call.text.encode())
            size += length
            if group and (len(group) == MAX_REQUESTS or size > MAX_PROMPT_BYTES):
                batches.append(await self._create(judge, group))
                group, size = [], length
            group.append(call)
        return [*batches, await self._create(judge, group)] if group else batches

    async def _create(self, judge: ModelJudge, calls: list[Call]) -> OpenBatch:
        try:
            # Shield the submission from cancellation, which could leave a batch whose id was never recorded.
            entry = await call_with_retries(
                lambda: run_to_completion(self._send(judge, calls)), MAX_RETRIES, retry_causes=[Cause.RATE_LIMIT]
            )
        except CallError as error:
            fatal = None if error.cause is Cause.MODEL else judge.get_fatal_error(error)
            raise fatal or UserError(f"{judge.name}: no batch was made ({error}). Try without --batch.") from error
        return OpenBatch(entry, sum(judge.compute_max_cost(call, batch=True) for call in calls), len(calls))

    async def _send(self, judge: ModelJudge, calls: list[Call]) -> JournalEntry:
        requests = [{"custom_id": call.key, "params": judge.build_request(call)} for call in calls]
        batch = judge.cache.record_batch([call.key for call in calls])
        try:
            created = await judge.api.client.messages.batches.create(requests=requests, timeout=UPLOAD_TIMEOUT)
        except judge.api.sdk.APIError as sdk_error:
            error = judge.api.classify_error(sdk_error)
            if error.cause in TRANSIENT and error.cause is not Cause.RATE_LIMIT:
                raise _build_unconfirmed_error(judge, batch, f"the call failed ({error})") from sdk_error
            judge.cache.delete_batch(batch)
            raise error from sdk_error
        if not getattr(created, "id", None):
            raise _build_unconfirmed_error(judge, batch, "the response had no batch id")
        batch = judge.cache.confirm_batch(batch, created.id)
        print_notice(
            f"{judge.name}: sent batch {batch.id} of {len(calls):,} calls. If this run ends, a rerun picks it up."
        )
        return batch

    async def _collect(self, judge: ModelJudge, batch: JournalEntry, calls: PendingCalls) -> None:
        keys, api = judge.cache.get_batch_keys(batch), judge.api.client.messages.batches

        async def download_results() -> dict[str, Row]:
            results = await api.results(batch.id)
            return {item.custom_id: item.result.to_dict() async for item in results if item.custom_id in keys}

        delay = 0.25
        while state := await _request_with_retries(judge, lambda: api.retrieve(batch.id)):
            if state.processing_status == "ended":
                break
            delay = min(MAX_POLL_SECONDS, 1.5 * delay)
            await asyncio.sleep(delay)
        results = await _request_with_retries(judge, download_results) if state else None
        if results is None and self._lost_batch != NEVER_SENT:
            raise UserError(
                f"{judge.name}: batch {batch.id} is not found. Use a key of the workspace that sent it, "
                f"or send its calls again with --lost-batch {NEVER_SENT}."
            )
        replies = {key: _record_result(judge, key, result, calls) for key, result in (results or {}).items()}
        judge.cache.delete_batch(batch)
        if results is not None:
            for call in calls.select(keys):
                calls.remove(call.key)
                reply = replies.get(call.key, Reply(error="missing from its batch", retryable=True))
                if "error" in reply or not judge.accepts(call, reply):
                    judge.failed_in_batch[call.key] = reply


def _iter_unsent_calls(judge: ModelJudge, calls: PendingCalls) -> Iterator[Call]:
    for page in calls.iter_pages():
        recorded = judge.cache.find_batches(list(page))
        yield from (call for key, call in page.items() if key not in recorded)


def _record_result(judge: ModelJudge, key: str, result: Row, calls: PendingCalls) -> Reply:
    if result["type"] == "errored":
        status = _STATUS_OF_ERROR.get(result["error"]["error"]["type"], 500)
        return judge.handle_failure(key, classify_response(status, result["error"], {}, judge.api.redact_key))
    if result["type"] != "succeeded":
        return Reply(error=f"{result['type']} in its batch", retryable=True)
    max_cost = judge.compute_max_cost(call, batch=True) if (call := calls.get(key)) else 0
    try:
        reply, usage = judge.api.parse(result["message"], {})
    except CallError as error:
        if error.billed_tokens:
            judge.ledger.record_call(Usage(*error.billed_tokens), judge.model, max_cost, batch=True)
        return Reply(error=str(error), retryable=True)
    judge.ledger.record_call(usage, judge.model, max_cost, batch=True)
    judge.cache.add(key, reply)
    return reply


async def _request_with_retries[Result](judge: ModelJudge, request: Callable[[], Awaitable[Result]]) -> Result | None:
    """Await a batch status or results `request`, retrying transient errors. Return None if the batch is not found."""
    import httpx2

    async def send_request() -> Result:
        try:
            result = await request()
        except (judge.api.sdk.AnthropicError, httpx2.HTTPError, ValueError) as error:
            raise judge.api.classify_error(error) from error
        if isinstance(result, str):
            raise CallError(Cause.UNREACHABLE, "the reply is not JSON")
        return result

    try:
        return await call_with_retries(send_request, MAX_RETRIES)
    except CallError as error:
        if error.cause is Cause.MODEL:
            return None
        message = f"{judge.name}: cannot fetch a batch ({error}). Rerun to resume it."
        raise judge.get_fatal_error(error) or UserError(message) from error


def _build_unconfirmed_error(judge: ModelJudge, batch: JournalEntry, event: str) -> UserError:
    created_at = datetime.fromtimestamp(batch.created, UTC)
    return UserError(
        f"{judge.name}: {event} while a batch of {batch.size:,} calls was being sent, at {created_at:%Y-%m-%d %H:%M} "
        "UTC, so it may or may not have been submitted. Look for it in Anthropic's console, then rerun with "
        f"--lost-batch ID, or with --lost-batch {NEVER_SENT} to send it again."
    )
