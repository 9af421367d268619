"""Matching the user's regular expressions under a timeout, since backtracking can take exponential time."""

import re
import signal
from collections.abc import Iterable
from itertools import batched
from typing import NoReturn

from emkit_shared.pipe.errors import UserError

# Each batch of texts may use TIMEOUT_SECONDS of CPU time, plus SECONDS_PER_CHARACTER for each character.
BATCH_SIZE, TIMEOUT_SECONDS, SECONDS_PER_CHARACTER = 100, 2.0, 2e-5


def search_texts(pattern: re.Pattern[str], texts: Iterable[str], option: str) -> list[re.Match[str] | None]:
    """Return the first match of `pattern` in each text. On a timeout, raise UserError naming the CLI flag `option`."""

    def raise_timeout(*_: object) -> NoReturn:
        raise UserError(
            f"{option}: the regular expression {pattern.pattern!r} timed out. "
            "Remove nested repetition, as by writing [\\w\\s]+ for (\\w+\\s?)+, and any leading .*"
        )

    matches: list[re.Match[str] | None] = []
    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    try:
        for batch in batched(texts, BATCH_SIZE):
            signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS + SECONDS_PER_CHARACTER * sum(map(len, batch)))
            matches += map(pattern.search, batch)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    return matches
