"""Handling SIGINT, SIGTERM and SIGHUP, so that a command can save its pending API responses before it exits."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

# A repeated signal within this interval is ignored: a parent process may forward one that this process also received.
DUPLICATE_SIGNAL_SECONDS = 1.0


@contextmanager
def handle_stop_signals(on_first_signal: Callable[[int], None]) -> Iterator[None]:
    """Pass the first SIGINT, SIGTERM or SIGHUP to `on_first_signal`. A later SIGINT raises KeyboardInterrupt."""
    first_signal_time: float | None = None

    def handle_signal(number: int, _frame: object) -> None:
        nonlocal first_signal_time
        if first_signal_time is None:
            first_signal_time = time.monotonic()
            on_first_signal(number)
        elif number == signal.SIGINT and time.monotonic() - first_signal_time > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def exit_on_signal(number: int) -> NoReturn:
    """Raise KeyboardInterrupt if `number` is SIGINT, and otherwise SystemExit with the status 128 + `number`."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
