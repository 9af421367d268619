"""Read the input in a background thread, so that waiting on a pipe does not block the event loop."""

import asyncio
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

CHUNK_ROWS = 256
# If no row arrives within this many seconds, the judges are loaded while waiting for the input.
IDLE_SECONDS = 2


class InputError(Exception):
    """Wraps an exception from the reader thread, which is available as `__cause__`."""


async def read_ahead[Item](source: Iterator[Item], on_idle: Callable[[], None]) -> AsyncIterator[list[Item]]:
    """Read `source` in a thread and yield lists of its items. Call `on_idle` if the first takes over IDLE_SECONDS."""
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    ready: queue.SimpleQueue[Item | Exception | None] = queue.SimpleQueue()
    # A queue used as a semaphore. threading.Semaphore is pure Python, and would slow a cached run by 10%.
    free_slots: queue.SimpleQueue[None] = queue.SimpleQueue()
    for _ in range(CHUNK_ROWS):
        free_slots.put(None)

    def enqueue_item(item: Item | Exception | None) -> None:
        free_slots.get()
        ready.put(item)
        if not arrived.is_set():
            with suppress(RuntimeError):  # `call_soon_threadsafe` raises this if the event loop is closed.
                loop.call_soon_threadsafe(arrived.set)

    def read_source(_stdin: object) -> None:
        try:
            for item in source:
                enqueue_item(item)
        except Exception as error:
            enqueue_item(error)
        else:
            enqueue_item(None)

    # Pass sys.stdin to keep it referenced. Otherwise Python closes it at exit, and aborts if a read is still blocked.
    threading.Thread(target=read_source, args=[sys.stdin], daemon=True).start()
    try:
        await asyncio.wait_for(arrived.wait(), IDLE_SECONDS)
    except TimeoutError:
        on_idle()
    while True:
        await arrived.wait()
        arrived.clear()
        items = [ready.get() for _ in range(ready.qsize())]
        if chunk := [item for item in items if item is not None and not isinstance(item, Exception)]:
            yield chunk
        if len(chunk) < len(items):
            if isinstance(items[-1], Exception):
                raise InputError from items[-1]
            return
        for _ in items:
            free_slots.put(None)
