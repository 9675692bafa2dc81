"""The waiting requests, by key, priority and length. No operation grows with their number."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import islice
from math import inf, log

from .states import RUNNING, Place, State, move, still_at
from .ticket import Ticket

DEFAULT_PRIORITY = 5
LOWEST_PRIORITY = 100
OLDEST_TURN = 8  # Among several priorities, one call in this many goes to the longest wait.
CLASSES_PER_E = 1 / log(1.1)  # Long requests in a class differ by a tenth at most.
SHORT = 16  # Classes are wider below this length, where padding costs little.


def level_of(priority: int) -> int:
    return min(priority, LOWEST_PRIORITY) if priority > 0 else DEFAULT_PRIORITY


class Bucket(Place):
    """The tickets of one key, priority and length class, in order of arrival.

    Those that ended here stay in the deque until they are passed or many.
    """

    __slots__ = ("count", "flow", "length_class", "level", "longest", "queue", "rows", "tickets")

    def __init__(self, queue: Queue, flow: Flow, level: int, length_class: int) -> None:
        self.state = State.QUEUED
        self.queue, self.flow, self.level, self.length_class = queue, flow, level, length_class
        self.tickets: deque[Ticket] = deque()
        self.count = self.rows = self.longest = 0

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for ticket in self.tickets if ticket._place is self)

    def head(self) -> Ticket:
        tickets = self.tickets
        while tickets[0]._place is not self:
            tickets.popleft()
        return tickets[0]

    def take(self, batch: list[Ticket], rows: int, count: int) -> int:
        """Move tickets to `batch` within both limits; an empty batch takes any one. Returns their rows."""
        tickets, pop = self.tickets, self.tickets.popleft
        before, taken, nbytes = len(batch), 0, 0
        if not batch:
            rows = max(rows, self.head().rows)
        for _ in range(min(count, self.count)):
            ticket = pop()
            while ticket._place is not self:
                ticket = pop()
            if taken + ticket.rows > rows:
                tickets.appendleft(ticket)
                break
            taken += ticket.rows
            nbytes += ticket.nbytes
            batch.append(ticket)
        if len(batch) > before:
            move(batch[before:], RUNNING)
            self._shrink(len(batch) - before, taken, nbytes)
        return taken

    def release(self, ticket: Ticket) -> None:
        self._shrink(1, ticket.rows, ticket.nbytes)
        ticket.payload = None  # The queued-bytes bound no longer covers it.
        if len(self.tickets) > 2 * self.count:
            self.tickets = deque(self)

    def _shrink(self, count: int, rows: int, nbytes: int) -> None:
        queue = self.queue
        self.count -= count
        self.rows -= rows
        queue.count -= count
        queue.rows -= rows
        queue.nbytes -= nbytes
        if not self.count:
            queue.close_bucket(self)


class Flow:
    """The buckets of one key."""

    __slots__ = ("buckets", "key")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.buckets: dict[tuple[int, int], Bucket] = {}

    def in_order(self, level: int) -> list[Bucket]:
        """The buckets of `level`, then the others by priority; within one, the longest wait first."""
        buckets = list(self.buckets.values())
        if len(buckets) > 1:
            buckets.sort(key=lambda bucket: (bucket.level != level, bucket.level, bucket.head().arrival))
        return buckets


class Queue(Place):
    """Owns the buckets, and is itself the place of tickets that are held for a re-run or a warm-up call."""

    def __init__(self) -> None:
        super().__init__(State.HELD)
        self.count = 0  # With those that are held.
        self.nbytes = 0
        self.held = 0  # Waiting outside the buckets: for a re-run, or for their turn in a sequence.
        self.rows = 0  # In the buckets.
        self.by_length = False
        self.flows: dict[Hashable, Flow] = {}
        self.default_buckets: dict[
            Hashable, Bucket
        ] = {}  # By key, the bucket with no priority and no length class.
        self.return_by = -inf  # For the policy: arrivals before this time are counted in `returned`.
        self.returned = 0
        self._turns: dict[int, OrderedDict[Hashable, Flow]] = {}
        self._contested = 0

    def add(self, ticket: Ticket, *, front: bool = False) -> None:
        bucket = self.bucket_for(ticket)
        if front:
            bucket.tickets.appendleft(ticket)
        else:
            bucket.tickets.append(ticket)
        move((ticket,), bucket)
        bucket.count += 1
        bucket.rows += ticket.rows
        self.count += 1
        self.rows += ticket.rows
        self.nbytes += ticket.nbytes

    def put_back(self, tickets: list[Ticket]) -> None:
        for ticket in reversed(still_at(RUNNING, tickets)):
            self.add(ticket, front=True)

    def bucket_for(self, ticket: Ticket) -> Bucket:
        """The ticket's bucket, opened if need be: the caller must then add it."""
        key, level = ticket.key, level_of(ticket.priority)
        length_class = 1 + int(log(1 + ticket.length / SHORT) * CLASSES_PER_E) if self.by_length else 0
        flow = self.flows.get(key)
        if flow is None:
            flow = self.flows[key] = Flow(key)
        bucket = flow.buckets.get((level, length_class))
        if bucket is None:
            bucket = flow.buckets[level, length_class] = Bucket(self, flow, level, length_class)
            if level not in self._turns:
                self._turns[level] = OrderedDict()
            self._turns[level][key] = flow
            if level == DEFAULT_PRIORITY and not length_class:
                self.default_buckets[key] = bucket
        if ticket.length > bucket.longest:
            bucket.longest = ticket.length
        return bucket

    def close_bucket(self, bucket: Bucket) -> None:
        flow, level = bucket.flow, bucket.level
        del flow.buckets[level, bucket.length_class]
        if level == DEFAULT_PRIORITY and not bucket.length_class:
            del self.default_buckets[flow.key]
        if not flow.buckets:
            del self.flows[flow.key]
        elif any(other.level == level for other in flow.buckets.values()):
            return
        turns = self._turns[level]
        del turns[flow.key]
        if not turns:
            del self._turns[level]

    def group_by_length(self, wanted: bool) -> None:
        if wanted == self.by_length:
            return
        self.by_length = wanted
        if wanted:
            unsorted: list[Ticket] = []
            for bucket in [bucket for flow in self.flows.values() for bucket in flow.buckets.values()]:
                if not bucket.length_class:
                    bucket.take(unsorted, bucket.rows, bucket.count)
            for ticket in unsorted:
                self.add(ticket)

    def next_turn(self) -> tuple[Flow, int]:
        if len(self._turns) > 1:
            return next(self.turns(1))
        ((level, flows),) = self._turns.items()
        return next(iter(flows.values())), level

    def turns(self, most: int) -> Iterator[tuple[Flow, int]]:
        """Who is next, and at which priority: up to `most` keys of each. Keys take turns."""
        levels = sorted(self._turns)
        if len(levels) > 1 and self._contested % OLDEST_TURN == OLDEST_TURN - 1:
            levels.sort(key=self._oldest)
        for level in levels:
            for flow in islice(self._turns[level].values(), most):
                yield flow, level

    def end_turn(self, flow: Flow, level: int) -> None:
        self._contested += len(self._turns) > 1
        self._turns[level].move_to_end(flow.key)

    def _oldest(self, level: int) -> float:
        return next(iter(self._turns[level].values())).in_order(level)[0].head().arrival

    def hold(self, tickets: list[Ticket], place: Place | None = None) -> None:
        """Count the tickets as waiting, though no policy may choose them."""
        move(tickets, place or self)
        self.count += len(tickets)
        self.held += len(tickets)
        self.nbytes += sum(ticket.nbytes for ticket in tickets)

    def release(self, ticket: Ticket) -> None:
        self.count -= 1
        self.held -= 1
        self.nbytes -= ticket.nbytes

    def resume(self, tickets: list[Ticket]) -> list[Ticket]:
        """Those of the held tickets that have not ended, now running."""
        live = still_at(self, tickets)
        for ticket in live:
            self.release(ticket)
        move(live, RUNNING)
        return live
