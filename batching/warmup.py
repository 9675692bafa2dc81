"""Runs copies of an example at doubling sizes, so that a model's cost is known before its first caller."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from .cost import size_of
from .curve import SOLID
from .scheduler import Scheduler
from .ticket import Failure, Ticket, Timing
from .worker import Worker

WARM_UP_SECONDS = 2.0  # For measuring, after each worker's first call.


class _Copy(Ticket, eq=False, kw_only=True):
    outcome: asyncio.Future[Timing | Failure]

    def succeed(self, result: Any, timing: Timing) -> None:
        if not self.outcome.done():
            self.outcome.set_result(timing)

    def fail(self, failure: Failure) -> None:
        if not self.outcome.done():
            self.outcome.set_result(failure)

    def emit(self, chunk: Any, start: int) -> None:
        """Nobody reads an example's chunks."""


class WarmUp:
    def __init__(
        self, scheduler: Scheduler, make_ticket: Callable[[], Ticket], advance: Callable[[], None]
    ) -> None:
        self._scheduler, self._make_ticket, self._advance = scheduler, make_ticket, advance

    async def run(self) -> Failure | None:
        scheduler, costs = self._scheduler, self._scheduler.costs
        workers: list[Worker | None] = [*scheduler.workers] or [None]
        # A first call is often far slower than the rest, so these are not learned from.
        for outcome in await asyncio.gather(*(self._call(worker, self._copies(1)) for worker in workers)):
            if isinstance(outcome, Failure):
                return outcome
        end, count, seconds = scheduler.clock() + WARM_UP_SECONDS, 1, 0.0
        while not costs.streams:
            for _ in range(SOLID):
                if scheduler.clock() + seconds > end:
                    return None
                copies = self._copies(count)
                outcome = await self._call(None, copies)
                if isinstance(outcome, Failure):
                    return None  # The example works, so this is a limit that real calls will find too.
                seconds = outcome.ended - outcome.started
                scheduler.policy.learn(outcome.ended, copies[0].key, size_of(copies), seconds, 0.0)
            size, cost = size_of(copies), costs.of(copies[0].key)
            most = self._most_rows(copies[0]) // max(copies[0].rows, 1)
            if count >= most or (count >= 4 and size[cost.measure] > cost.ceiling()):
                break
            count, seconds = min(2 * count, most), 2 * seconds
        return None

    def _most_rows(self, example: Ticket) -> int:
        rows, padded = self._scheduler.cap.rows, self._scheduler.limits.max_padded_size
        return max(1, min(rows, padded // example.length)) if padded and example.length else rows

    def _copies(self, count: int) -> list[Ticket]:
        now, copies = self._scheduler.clock(), []
        # Time to wait for a worker, and then for the call itself.
        deadline = now + 2 * self._scheduler.limits.call_timeout
        for _ in range(count):
            example = self._make_ticket()
            rows = min(example.rows, self._most_rows(example))
            payload = example.payload if rows == example.rows else example.cut(0, rows)
            outcome = asyncio.get_running_loop().create_future()
            copies.append(
                _Copy(payload, rows, example.key, now, deadline, 0, example.length, outcome=outcome)
            )
        return list(copies)

    async def _call(self, worker: Worker | None, copies: list[Ticket]) -> Timing | Failure:
        ledger = self._scheduler.ledger
        for copy in copies:
            ledger.open(copy)
        self._scheduler.add_warm_up(worker, copies)
        self._advance()
        try:
            outcomes = [await copy.outcome for copy in copies if isinstance(copy, _Copy)]
        finally:
            for copy in copies:
                ledger.drop(copy)
        return next((outcome for outcome in outcomes if isinstance(outcome, Failure)), outcomes[0])


async def run_once(
    example: Ticket, submit: Callable[[Ticket], None], cancel: Callable[[Ticket], None]
) -> Failure | None:
    """For a queue that has no cost to learn."""
    outcome: asyncio.Future[Timing | Failure] = asyncio.get_running_loop().create_future()
    copy = _Copy(
        example.payload, example.rows, example.key, example.arrival, example.deadline, outcome=outcome
    )
    submit(copy)
    try:
        ended = await outcome
    finally:
        cancel(copy)
    return ended if isinstance(ended, Failure) else None
