"""After a failed call: which requests run again, in what groups, and when to stop trying."""

from __future__ import annotations

from collections import deque
from math import ceil, inf, log2, pow
from random import Random

from .filling import size_of
from .limits import Limits
from .pieces import request_of
from .states import RUNNING, still_at
from .ticket import Cause, Failure, Ticket
from .waiting import Queue
from .worker import Fault, Trouble

# The budget is spent by re-runs that fail alone, and any success restores it.
BUDGET = 256
PRICE_BAD_INPUT = 1  # A whole batch of bad requests still gets an error each.
PRICE_ERROR = 8
PRICE_WORKER = 32
PROBES_WHEN_SPENT = 2  # For each further failed batch, to notice that the model works again.
RESTORED_AFTER = 30.0  # Seconds without a failure.
DOUBT = 12  # Failures in a row, a lost worker counting four, after which the model itself is suspected.
CHEAP_RESTART = 1.0

SHARED = Failure(Cause.MODEL, "the model failed on the batch that held this request")

Verdicts = list[tuple[Ticket, Failure]]


class RowCap:
    """The most rows in a call: halved when one is too large, and raised again slowly."""

    QUIET_SECONDS = 60.0
    FULL_CALLS = 32

    def __init__(self, most: int) -> None:
        self.rows = self._most = self._before = most
        self._lowered_at = -inf
        self._full_calls = 0

    def too_large(self, now: float, rows: int, *, rerun: bool) -> None:
        if not rerun:
            self._before = self.rows
        # If one row is too much, that row was the trouble and not the number of its batch-mates.
        self.rows = min(self.rows, rows // 2) if rows > 1 else self._before
        self._lowered_at, self._full_calls = now, 0

    def fitted(self, now: float, rows: int) -> None:
        if self.rows < self._most and 2 * rows > self.rows:
            self._full_calls += 1
            if self._full_calls >= self.FULL_CALLS and now - self._lowered_at >= self.QUIET_SECONDS:
                self.rows = min(self._most, self.rows + max(1, self.rows // 8))
                self._full_calls = 0


class Isolation:
    def __init__(self, limits: Limits, queue: Queue) -> None:
        self.groups: deque[list[Ticket]] = deque()  # The next to run first.
        self._limits, self._queue = limits, queue
        self._budget = BUDGET
        self._streak = 0
        self._failed_at = -inf
        self._random = Random(0)
        self._quick_errors = True  # Whether all the groups come from such failures.

    def next_group(self) -> list[Ticket]:
        while self.groups:
            if self._streak >= DOUBT:
                # One request from anywhere says more about the model than the next half of a half:
                # bad requests often arrive side by side.
                group = self._random.choices(self.groups, [len(group) for group in self.groups])[0]
                tickets = [group.pop(self._random.randrange(len(group)))]
                if not group:
                    self.groups.remove(group)
            else:
                tickets = self.groups.popleft()
            if live := self._queue.resume(tickets):
                return live
        return []

    def succeeded(self) -> None:
        self._budget, self._streak = BUDGET, 0

    def again(self, groups: list[list[Ticket]]) -> None:
        for group in reversed(groups):
            if group:
                self.groups.appendleft(group)
                self._queue.hold(group)

    def failed(
        self,
        now: float,
        tickets: list[Ticket],
        fault: Fault,
        *,
        rerun: bool,
        stuck: bool,
        lost_seconds: float,
        call_seconds: float,
        quick: bool,
    ) -> Verdicts:
        """Hold the tickets that will run again, and return the others with their failures.

        `lost_seconds` is what such a failure costs in time, and `call_seconds` what a small call does.
        A `quick` failure took far less time than any success.
        """
        lethal = fault.trouble is Trouble.DIED
        price = _price(fault)
        if now - self._failed_at > RESTORED_AFTER + lost_seconds and not rerun:
            self.succeeded()
        self._failed_at = now
        if not rerun and not self.groups:
            self._quick_errors = True
        self._quick_errors &= not lethal and fault.trouble is Trouble.ERROR and (quick or not rerun)
        live = still_at(RUNNING, tickets)
        suspects = [ticket for ticket in live if self._may_rerun(ticket)]
        if len(tickets) > 1 or rerun:
            self._streak += 4 if lethal else 1
        if len(tickets) > 1:
            if not rerun:
                self._budget = max(self._budget, PROBES_WHEN_SPENT * price)
            parts = _parts(len(suspects), lost_seconds, call_seconds) if lethal else 2
            size = max(1, ceil(len(suspects) / parts))
            self.again([suspects[start : start + size] for start in range(0, len(suspects), size)])
            return [(ticket, SHARED) for ticket in live if not self._may_rerun(ticket)]

        if rerun:
            self._budget -= PRICE_ERROR if tickets[0]._strikes else price
        if suspects and self._budget > 0 and not stuck and _deserves_another(tickets[0], fault, lost_seconds):
            self.again([suspects])
            return []
        verdicts = [(ticket, fault.failure) for ticket in live]
        if self._budget <= 0:
            while self.groups:
                verdicts += [(ticket, SHARED) for ticket in self._queue.resume(self.groups.popleft())]
        elif rerun and quick and self._quick_errors:
            self._join_groups()
        return verdicts

    def _join_groups(self) -> None:
        """The culprit explains the failures so far, so the halves that were put off may share one call."""
        groups, most_padded = self.groups, self._limits.max_padded_size
        while len(groups) > 1 and groups[0][0].key == groups[1][0].key:
            if most_padded and size_of(groups[0] + groups[1])[2] > most_padded:
                return
            groups.appendleft(groups.popleft() + groups.popleft())

    def _may_rerun(self, ticket: Ticket) -> bool:
        return self._limits.isolate and ticket.sequence is None and request_of(ticket)._chunk_timeout is None


def _price(fault: Fault) -> int:
    if fault.trouble is Trouble.DIED:
        return PRICE_WORKER
    return PRICE_BAD_INPUT if fault.failure.cause is Cause.BAD_INPUT else PRICE_ERROR


def _deserves_another(ticket: Ticket, fault: Fault, restart_seconds: float) -> bool:
    """Whether a request that failed alone may be innocent."""
    if fault.trouble is Trouble.DIED:  # Something else may have killed the worker.
        ticket._strikes += 1
        return ticket._strikes < (3 if restart_seconds < CHEAP_RESTART else 2)
    return fault.trouble is Trouble.TOO_LARGE and ticket.rows > 1 and not ticket.indivisible


def _parts(suspects: int, lost_seconds: float, call_seconds: float) -> int:
    """Into how many groups to split, to find one culprit soonest: each round loses a worker."""
    if suspects <= 2:
        return 2
    rounds = min(
        range(1, ceil(log2(suspects)) + 1),
        key=lambda rounds: rounds * (lost_seconds + suspects ** (1 / rounds) * call_seconds),
    )
    return ceil(pow(suspects, 1 / rounds))
