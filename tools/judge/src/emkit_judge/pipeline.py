"""The streaming pipeline, which runs all judges concurrently and writes the rows in input order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from emkit_judge.cache import Cache
from emkit_judge.judge import Call, Judge, Reply, is_stale
from emkit_judge.read_ahead import InputError, read_ahead
from emkit_judge.transcripts import Transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import encode_row
from emkit_shared.rows.schema import Verdict

MAX_OPEN_ROWS = 2048
# Stop reading input while this many bytes of judged rows are waiting for an earlier row to finish.
MAX_BUFFERED_BYTES = 128 * 2**20


@dataclass(slots=True)
class RowPlan:
    answer: Transcript
    calls: list[tuple[Judge, list[Call]]]


def plan_calls(answers: Iterable[Transcript], judges: Sequence[Judge]) -> Iterator[RowPlan]:
    names = {judge.name for judge in judges}
    for answer in answers:
        for name, verdict in (answer.row.get("verdicts") or {}).items():
            if name not in names and is_stale(verdict, answer):
                raise UserError(
                    f"{answer.location}: the question or answer was edited after {name!r} scored it. "
                    "Add that judge to --judges, or remove its scores and verdicts."
                )
        if answer.is_unanswered:
            for judge in judges:
                judge.mark_unanswered(answer)
        calls = [(judge, [] if answer.is_unanswered else judge.build_missing_calls(answer)) for judge in judges]
        yield RowPlan(answer, calls)


def get_cached_replies(chunk: Sequence[RowPlan], cache: Cache) -> dict[str, Reply]:
    calls = [(judge, call) for plan in chunk for judge, calls in plan.calls for call in calls]
    cached = cache.lookup([call.key for _, call in calls])
    hits = ((judge, call, cached[call.key]) for judge, call in calls if call.key in cached)
    return {call.key: reply for judge, call, reply in hits if judge.accepts(call, reply)}


class Pipeline:
    def __init__(self, cache: Cache, write: Callable[[list[bytes]], None]) -> None:
        self.row_count = self.cache_hits = self.retryable_count = self.seen_count = 0
        # Score counts by (judge name, score name, status). `first_verdicts` holds one example verdict per key.
        self.status_counts: dict[tuple[str, str, str], int] = {}
        self.first_verdicts: dict[tuple[str, str, str], Verdict] = {}
        self.first_error: str | None = None
        self._cache, self._write = cache, write
        self._fetch_tasks: dict[str, asyncio.Task[Reply]] = {}
        # One slot per unwritten row, in input order. A slot is an empty list until it receives the row's JSON line.
        self._queue: deque[list[bytes]] = deque()
        self._open_rows = self._buffered_bytes = 0
        self._row_finished = asyncio.Event()

    async def run(self, answers: Iterator[Transcript], judges: Sequence[Judge]) -> None:
        def load_judges() -> None:
            for judge in judges:
                judge.load()

        input_error = None
        async with asyncio.TaskGroup() as self._tasks:
            try:
                async for chunk in read_ahead(plan_calls(answers, judges), load_judges):
                    self._start(chunk)
                    await asyncio.sleep(0)
                    while self._open_rows >= MAX_OPEN_ROWS or self._buffered_bytes >= MAX_BUFFERED_BYTES:
                        self._row_finished.clear()
                        await self._row_finished.wait()
            except InputError as error:
                # Defer the input error until the task group exits, so that the preceding rows are still written.
                input_error = error.__cause__
        if input_error:
            raise input_error

    def _start(self, chunk: list[RowPlan]) -> None:
        cached = get_cached_replies(chunk, self._cache)
        for plan in chunk:
            slot: list[bytes] = []
            self._queue.append(slot)
            replies, pending = {}, {}
            for judge, calls in plan.calls:
                for call in calls:
                    if call.key in cached:
                        replies[call.key] = cached[call.key]
                    else:
                        pending[call.key] = self._fetch_once(judge, call)
            self.cache_hits += len(replies)
            if pending:
                self._open_rows += 1
                self._tasks.create_task(self._finish_later(plan, replies, pending, slot))
            else:
                self._finish(plan, replies, slot)
        self._flush()

    def _fetch_once(self, judge: Judge, call: Call) -> asyncio.Task[Reply]:
        """Return the task that fetches `call`. Concurrent calls with the same key share one task."""
        if (key := call.key) not in self._fetch_tasks:
            self._fetch_tasks[key] = self._tasks.create_task(judge.fetch(call))
            self._fetch_tasks[key].add_done_callback(lambda _: self._fetch_tasks.pop(key))
        return self._fetch_tasks[key]

    async def _finish_later(
        self, plan: RowPlan, replies: dict[str, Reply], pending: dict[str, asyncio.Task[Reply]], slot: list[bytes]
    ) -> None:
        for key, task in pending.items():
            reply = replies[key] = await task
            if "error" in reply and not self.first_error:
                self.first_error = f"{plan.answer.location}: {reply['error']}"
        self.retryable_count += any(reply.get("retryable") for reply in replies.values())
        self._finish(plan, replies, slot)
        self._open_rows -= 1
        self._flush()
        self._row_finished.set()

    def _finish(self, plan: RowPlan, replies: dict[str, Reply], slot: list[bytes]) -> None:
        row, is_seen = plan.answer.row, False
        for judge, calls in plan.calls:
            if calls:
                judge.record(plan.answer, [(call, replies[call.key]) for call in calls])
            verdict = row["verdicts"][judge.name]
            is_seen = is_seen or "seen_in_training" in verdict
            for score, status in verdict["status"].items():
                key = (judge.name, score, str(status))
                try:
                    self.status_counts[key] += 1
                except KeyError:
                    self.status_counts[key], self.first_verdicts[key] = 1, verdict
        self.seen_count += is_seen
        slot.append(encode_row(row))
        self._buffered_bytes += len(slot[0])

    def _flush(self) -> None:
        lines = []
        while self._queue and self._queue[0]:
            lines += self._queue.popleft()
        if lines:
            self._buffered_bytes -= sum(map(len, lines))
            self._write(lines)
            self.row_count += len(lines)
