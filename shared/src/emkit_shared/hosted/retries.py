"""The retry policy for hosted APIs."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Collection

from emkit_shared.hosted.errors import TRANSIENT, CallError, Cause

INITIAL_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30
RATE_LIMIT_RETRY_FACTOR = 4


async def call_with_retries[Result](
    send_request: Callable[[], Awaitable[Result]],
    max_retries: int,
    retry_causes: Collection[Cause] = TRANSIENT,
    on_retry: Callable[[CallError, int], None] | None = None,
) -> Result:
    """Await `send_request`, retrying errors in `retry_causes` up to `max_retries` times, then raise the last CallError.

    Rate-limit errors have their own limit, `RATE_LIMIT_RETRY_FACTOR * max_retries`. The delay is the server's
    Retry-After, or else an exponential backoff. Before each delay, `on_retry` receives the error and the retry number.
    """
    failure_counts: Counter[bool] = Counter()
    while True:
        try:
            return await send_request()
        except CallError as error:
            is_rate_limit = error.cause is Cause.RATE_LIMIT
            failure_counts[is_rate_limit] += 1
            failure_count = failure_counts[is_rate_limit]
            retry_limit = max_retries * (RATE_LIMIT_RETRY_FACTOR if is_rate_limit else 1)
            if error.cause not in retry_causes or failure_count > retry_limit or error.exceeds_max_retry_after:
                raise
            if on_retry:
                on_retry(error, failure_count)
            await asyncio.sleep(_compute_backoff(failure_count) if error.retry_after is None else error.retry_after)


def _compute_backoff(failure_count: int) -> float:
    delay = min(MAX_DELAY_SECONDS, INITIAL_DELAY_SECONDS * 2 ** min(failure_count - 1, 16))
    return delay * random.uniform(0.75, 1.25)
