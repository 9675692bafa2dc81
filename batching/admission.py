"""Refuses, on arrival, a request that has no room or no chance."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from math import inf

from .call import RunningCall
from .cost import Cost
from .isolation import Isolation
from .limits import Limits
from .ticket import Cause, Failure, Ticket
from .waiting import Flow, Queue, level_of

SHEDDING_SECONDS = 1.0  # How long a refusal marks the model as overloaded.
SPARE = 0.125  # Of a call, for each of the first two calls in the backlog.
# Grouped by length, a request overtakes older ones of other lengths. A queue that was kept as short as
# first come, first served allows would also leave too few of each length to fill a call.
NOT_OVERTAKEN = 0.6
UNLUCKY = 1.25  # The re-runs ahead of a request may take this much longer than is usual.

TOO_LATE = Failure(Cause.REFUSED, "the model is too busy to answer before the deadline", retry_after=1.0)


class Admission:
    def __init__(self, limits: Limits, queue: Queue, cost: Cost, isolation: Isolation) -> None:
        # A request with more time than base + per_row * queued rows needs no closer look.
        self.base = self.per_row = 0.0
        self.refused_at = -inf
        self._limits, self._queue, self._cost = limits, queue, cost
        self._isolation = isolation
        self._free_at: list[float] = []  # When each worker is expected to be free. Empty: refuse nothing.
        self._rows = 1
        self._call = 0.0
        self._many_keys_at = -inf
        self._full = Failure(
            Cause.REFUSED, f"the queue is full: {limits.max_queue} requests are waiting", retry_after=1.0
        )
        self._heavy = Failure(
            Cause.REFUSED,
            f"the queue is full: it holds at most {limits.max_queue_bytes} bytes of requests",
            retry_after=1.0,
        )

    def update(self, now: float, calls: Collection[RunningCall], idle: int, max_rows: int) -> None:
        cost = self._cost
        if len(self._queue.flows) > 1:
            self._many_keys_at = now
        if not cost.trusted or not (calls or idle):
            self._free_at, self.base, self.per_row = [], 0.0, 0.0
            return
        self._free_at = sorted([-inf] * idle + [call.expected_end for call in calls])
        # The best that the model is not known to be unable to do, since a refusal must be certain.
        self._rows = max(1, int(min(max_rows, cost.ceiling() / cost.row_work)))
        self._call = cost.of_rows(self._rows)
        self.base = max(self._free_at[-1] - now, 0.0) + 3 * self._call
        self.per_row = self._call / self._rows
        if self._isolation.shares:
            self.base = inf

    def no_room(self, nbytes: int) -> Failure | None:
        queue, limits = self._queue, self._limits
        if queue.count >= limits.max_queue:
            return self._full
        if queue.count and queue.nbytes + nbytes > limits.max_queue_bytes:
            return self._heavy
        return None

    def check(self, now: float, ticket: Ticket) -> Failure | None:
        failure = self.no_room(ticket.nbytes)
        if failure is None and ticket.sequence is None and self._cost.knows(ticket.key):
            flow = self._queue.flows.get(ticket.key)
            backlog = self._backlog(flow, ticket.priority) if flow else 0
            failure = self._too_late(now, ticket.deadline, backlog, ticket.key)
        if failure is not None:
            self.refused_at = now
        return failure

    def check_undecoded(self, now: float, deadline: float, nbytes: int, priority: int) -> Failure | None:
        """Without the key. Other keys' rows may run after this request, so they prove nothing."""
        failure, queue = self.no_room(nbytes), self._queue
        if failure is None and len(queue.flows) == 1 and now - self._many_keys_at > SHEDDING_SECONDS:
            (flow,) = queue.flows.values()
            if self._cost.knows(flow.key):
                failure = self._too_late(now, deadline, self._backlog(flow, priority), flow.key)
        if failure is not None:
            self.refused_at = now
        return failure

    def _backlog(self, flow: Flow, priority: int) -> int:
        """The work that will run before a new request, in average rows."""
        level, rows, padded = level_of(priority), 0, 0
        for bucket in flow.buckets.values():
            if bucket.level <= level:
                rows += bucket.rows
                padded += bucket.rows * bucket.longest
        return int(NOT_OVERTAKEN * padded / self._cost.row_work) if self._queue.by_length else rows

    def _too_late(self, now: float, deadline: float, backlog: int, key: Hashable) -> Failure | None:
        free_at = self._free_at
        if not free_at:
            return None
        calls, mates = divmod(backlog, self._rows)
        rounds, worker = divmod(calls, len(free_at))
        if free_at[worker] == -inf and not rounds:
            return None  # An idle worker refuses nothing.
        if each := self._isolation.seconds_each(key):
            flow = self._queue.flows.get(key)
            share = backlog / max(self._queue.rows, backlog, 1) if flow else 0.0
            ahead = share * (self._queue.count - self._queue.held) + self._queue.held + 1
            if (
                max(free_at[0], now) + UNLUCKY * each * ahead / len(free_at) + self._cost.of_rows(1)
                > deadline
            ):
                return TOO_LATE
        if calls and now - self.refused_at < SHEDDING_SECONDS:
            # Some must be refused anyway, so keep those that will fit a full call with time to spare.
            own = self._call * (self._cost.curve.margin + SPARE * min(rounds, 2))
        else:
            own = self._cost.of_rows(mates + 1)
        end = max(free_at[worker], now) + self._cost.discount(key) * (rounds * self._call + own)
        return TOO_LATE if end > deadline else None
