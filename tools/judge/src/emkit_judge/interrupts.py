"""Graceful shutdown on Ctrl-C or SIGTERM, which lets API calls that are already billed finish."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from emkit_shared.hosted.signals import exit_on_signal, handle_stop_signals


async def run_to_completion[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Await `coroutine` to completion even if the caller is cancelled, and only then raise the cancellation."""
    task = asyncio.create_task(coroutine)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Retrieve the exception, so that asyncio does not log it as unhandled.
        raise


def run_until_signal(
    coroutine: Coroutine[Any, Any, None], on_signal: Callable[[], None], clean_up: Callable[[], Awaitable[Any]]
) -> None:
    """Run `coroutine`, then `clean_up`. Ctrl-C or SIGTERM cancels `coroutine` and calls `on_signal`.

    A second Ctrl-C exits immediately.
    """
    received_signals: list[int] = []

    async def main() -> None:
        def cancel_task() -> None:
            task.cancel()
            with suppress(OSError):  # stderr may already be closed.
                on_signal()

        def handle_signal(number: int) -> None:
            received_signals.append(number)
            task.get_loop().call_soon_threadsafe(cancel_task)

        task = asyncio.create_task(coroutine)
        with handle_stop_signals(handle_signal):
            try:
                await task
            finally:
                await clean_up()

    try:
        asyncio.run(main())
    finally:
        # After a signal, exit and discard any exception: it may only mean that the signal also killed a piped command.
        if received_signals:
            exit_on_signal(received_signals[-1])
