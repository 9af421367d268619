"""Count tokens and their cost, and enforce --max-cost."""

import asyncio
import math
from typing import NamedTuple

from emkit_judge.hosted.catalog import Model
from emkit_shared.pipe.errors import UserError

BATCH_DISCOUNT = 0.5


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int

    def compute_cost(self, model: Model, batch: bool = False) -> float | None:
        if model.price is None:
            return None
        dollars = (self.input_tokens * model.price[0] + self.output_tokens * model.price[1]) / 1e6
        return dollars * BATCH_DISCOUNT if batch else dollars


class Ledger:
    """Tracks spending. Each call first reserves its maximum cost, so concurrent calls cannot exceed `limit`."""

    def __init__(self, limit: float | None) -> None:
        self.limit = math.inf if limit is None else limit
        self.calls = self.input_tokens = self.output_tokens = 0
        self.cost = 0.0
        self.unpriced: set[str] = set()
        # The number of replies without token counts, and their maximum total cost.
        self._uncounted, self._uncounted_cost = 0, 0.0
        self._reserved = 0.0
        self._reservations = 0
        self._released = asyncio.Event()

    def reserve_unchecked(self, amount: float) -> None:
        self._reserved += amount
        self._reservations += 1

    def try_reserve(self, amount: float) -> bool:
        if fits := self.cost + self._uncounted_cost + self._reserved + amount <= self.limit:
            self.reserve_unchecked(amount)
        return fits

    async def reserve(self, amount: float) -> None:
        while not self.try_reserve(amount):
            if not self._reservations:
                raise UserError(
                    f"Stopped at {self._format_cost()}: the next call could pass --max-cost {self.limit:g}. "
                    "The verdicts so far are cached, so a rerun pays only for the rest."
                )
            self._released.clear()
            await self._released.wait()

    def release(self, amount: float, maybe_billed: bool = False, calls: int = 1) -> None:
        """End `calls` reservations. Their `amount` of dollars returns to the budget unless they were `maybe_billed`."""
        self._reserved -= 0 if maybe_billed else amount
        self._reservations -= calls
        self._released.set()

    def record_call(self, usage: Usage | None, model: Model, max_cost: float, batch: bool = False) -> None:
        self.calls += 1
        if model.price is None:
            self.unpriced.add(model.id)
        if usage is None:
            self._uncounted += 1
            self._uncounted_cost += max_cost
        else:
            self.input_tokens += usage.input_tokens
            self.output_tokens += usage.output_tokens
            self.cost += usage.compute_cost(model, batch) or 0

    def _format_cost(self) -> str:
        uncounted = f" and at most ${self._uncounted_cost:.4f} for {self._uncounted:,} replies without token counts"
        return f"${self.cost:.4f}{uncounted if self._uncounted else ''}"

    def __str__(self) -> str:
        unpriced = f" (no price for {', '.join(sorted(self.unpriced))})" if self.unpriced else ""
        tokens = f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out"
        return f"{self.calls:,} API calls, {tokens}, {self._format_cost()}{unpriced}"
