"""Adaptive concurrency and rate limiting for one provider."""

import asyncio
import math
from time import monotonic

INITIAL_WINDOW = 16
FIRST_CALL_SECONDS = 3.0
INITIAL_RATE = 20.0
MIN_RATE = 1.0
# After a rate-limit error, the allowed request rate doubles in this many seconds.
RECOVERY_SECONDS = 8.0
# After a delay, up to this many seconds' worth of calls may start at once. Providers allow bursts of 1 s or more.
BURST_SECONDS = 0.5


class Throttle:
    """Limits call concurrency and rate. The first call runs alone, so that a bad key or model wastes only one call."""

    def __init__(self, max_window: int) -> None:
        self._max_window = max_window
        self._window = 1.0
        self._is_open = False
        self._growth = 2.0
        self._min_latency = math.inf
        self.in_flight = 0
        self._admission = asyncio.Lock()
        self._released = asyncio.Event()
        self._next_start = 0.0
        self._advertised_rate = self._measured_rate = math.inf
        self._limited_at: float | None = None
        self._accepted_count = 0

    async def acquire(self) -> float:
        """Wait until a call may start, and return that time. The caller must call `release` when the call ends."""
        async with self._admission:
            while True:
                if (delay := self._next_start - monotonic()) > 0:
                    await asyncio.sleep(delay)
                elif self.in_flight + 1 > self._window:
                    await self._wait_for_release()
                else:
                    break
            now = monotonic()
            # Schedule the next call 1/rate later. The schedule may lag `now` by BURST_SECONDS, so late calls catch up.
            self._next_start = max(self._next_start, now - BURST_SECONDS) + 1 / self._compute_rate(now)
            self.in_flight += 1
            self._accepted_count += 1
            return now

    def release(self) -> None:
        self.in_flight -= 1
        self._released.set()

    def on_success(self, start_time: float, quota: tuple[int, int] | None) -> None:
        latency = monotonic() - start_time
        self._min_latency = min(self._min_latency, latency)
        # Raise the concurrency limit (`_window`), unless high latency shows that calls are queueing at the server.
        if not self._is_open:
            self._open_window()
        elif 2 * self.in_flight >= self._window and latency < 5 + 3 * self._min_latency:
            self._window = min(self._max_window, self._window + self._growth)
        if quota:
            per_minute, remaining = quota
            self._advertised_rate = per_minute / 60 if remaining < 2 * self._window else math.inf

    def stop(self) -> None:
        """Block all further `acquire` calls."""
        self._next_start = math.inf

    def on_overload(self) -> None:
        self._growth = 0.1
        self._window = max(1.0, self._window - 1)

    def on_rate_limit(self, start_time: float, delay: float) -> None:
        """Handle a rate-limit error for the call that began at `start_time`: pause all calls for `delay` seconds.

        Then cap the request rate at the rate that the server accepted since the previous rate-limit error. A measured
        rate is valid even if the provider limits tokens, or if other processes share the limit.
        """
        now = monotonic()
        self._accepted_count = max(0, self._accepted_count - 1)
        if self._limited_at is None or start_time > self._limited_at:
            measured = INITIAL_RATE if self._limited_at is None else self._accepted_count / (now - self._limited_at)
            self._measured_rate, self._limited_at, self._accepted_count = max(MIN_RATE, measured), now, 0
        self._next_start = max(self._next_start, now + delay)

    def _compute_rate(self, now: float) -> float:
        since_limit = 0.0 if self._limited_at is None else now - self._limited_at
        return min(self._advertised_rate, self._measured_rate * (0.98 + (since_limit / RECOVERY_SECONDS) ** 3))

    def _open_window(self) -> None:
        self._is_open, self._window = True, min(self._max_window, INITIAL_WINDOW)

    async def _wait_for_release(self) -> None:
        self._released.clear()
        try:
            async with asyncio.timeout(None if self._is_open else FIRST_CALL_SECONDS):
                await self._released.wait()
        except TimeoutError:
            self._open_window()
