"""The waiting requests, by key, priority and length. No operation grows with their number."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import islice
from math import inf, log

from .ticket import Ticket

DEFAULT_PRIORITY = 5
LOWEST_PRIORITY = 100
OLDEST_TURN = 8  # Among several priorities, one call in this many goes to the longest wait.
CLASSES_PER_E = 1 / log(1.1)  # Long requests in a class differ by a tenth at most.
SHORT = 16  # Classes are wider below this length, where padding costs little.


def level_of(priority: int) -> int:
    return min(priority, LOWEST_PRIORITY) if priority > 0 else DEFAULT_PRIORITY


class _Running:
    def release(self, ticket: Ticket) -> None:
        """Its call notices when it ends."""


RUNNING = _Running()


class Lane:
    """First come, first served. Tickets that ended here stay in the deque until they are passed or many."""

    __slots__ = ("count", "flow", "length_class", "level", "longest", "queue", "rows", "tickets")

    def __init__(self, queue: Queue, flow: Flow, level: int, length_class: int) -> None:
        self.queue, self.flow, self.level, self.length_class = queue, flow, level, length_class
        self.tickets: deque[Ticket] = deque()
        self.count = self.rows = self.longest = 0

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
            ticket._place = RUNNING
            batch.append(ticket)
        if len(batch) > before:
            self._shrink(len(batch) - before, taken, nbytes)
        return taken

    def release(self, ticket: Ticket) -> None:
        self._shrink(1, ticket.rows, ticket.nbytes)
        ticket.payload = None  # The queued-bytes bound no longer covers it.
        if len(self.tickets) > 2 * self.count:
            self.tickets = deque(t for t in self.tickets if t._place is self)

    def _shrink(self, count: int, rows: int, nbytes: int) -> None:
        queue = self.queue
        self.count -= count
        self.rows -= rows
        queue.count -= count
        queue.rows -= rows
        queue.nbytes -= nbytes
        if not self.count:
            queue.close_lane(self)


class Flow:
    """The lanes of one key."""

    __slots__ = ("key", "lanes")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.lanes: dict[tuple[int, int], Lane] = {}

    def in_order(self, level: int) -> list[Lane]:
        """The lanes of `level`, then the others by priority; within one, the longest wait first."""
        lanes = list(self.lanes.values())
        if len(lanes) > 1:
            lanes.sort(key=lambda lane: (lane.level != level, lane.level, lane.head().arrival))
        return lanes


class Queue:
    def __init__(self) -> None:
        self.count = 0  # With those that are held.
        self.nbytes = 0
        self.held = 0  # Waiting outside the lanes: for a re-run, or for their turn in a sequence.
        self.rows = 0  # In the lanes.
        self.by_length = False
        self.flows: dict[Hashable, Flow] = {}
        self.plain: dict[Hashable, Lane] = {}  # By key, the lane with no priority and no length class.
        self.mark = -inf  # Arrivals before this time are counted in `before_mark`.
        self.before_mark = 0
        self._turns: dict[int, OrderedDict[Hashable, Flow]] = {}
        self._contested = 0

    def add(self, ticket: Ticket, *, front: bool = False) -> None:
        lane = self.lane_for(ticket)
        if front:
            lane.tickets.appendleft(ticket)
        else:
            lane.tickets.append(ticket)
        ticket._place = lane
        lane.count += 1
        lane.rows += ticket.rows
        self.count += 1
        self.rows += ticket.rows
        self.nbytes += ticket.nbytes

    def put_back(self, tickets: list[Ticket]) -> None:
        for ticket in reversed(tickets):
            if ticket._place is RUNNING:
                self.add(ticket, front=True)

    def lane_for(self, ticket: Ticket) -> Lane:
        """The ticket's lane, opened if need be: the caller must then add it."""
        key, level = ticket.key, level_of(ticket.priority)
        length_class = 1 + int(log(1 + ticket.length / SHORT) * CLASSES_PER_E) if self.by_length else 0
        flow = self.flows.get(key)
        if flow is None:
            flow = self.flows[key] = Flow(key)
        lane = flow.lanes.get((level, length_class))
        if lane is None:
            lane = flow.lanes[level, length_class] = Lane(self, flow, level, length_class)
            if level not in self._turns:
                self._turns[level] = OrderedDict()
            self._turns[level][key] = flow
            if level == DEFAULT_PRIORITY and not length_class:
                self.plain[key] = lane
        if ticket.length > lane.longest:
            lane.longest = ticket.length
        return lane

    def close_lane(self, lane: Lane) -> None:
        flow, level = lane.flow, lane.level
        del flow.lanes[level, lane.length_class]
        if level == DEFAULT_PRIORITY and not lane.length_class:
            del self.plain[flow.key]
        if not flow.lanes:
            del self.flows[flow.key]
        elif any(other.level == level for other in flow.lanes.values()):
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
            for lane in [lane for flow in self.flows.values() for lane in flow.lanes.values()]:
                if not lane.length_class:
                    lane.take(unsorted, lane.rows, lane.count)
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

    def hold(self, ticket: Ticket) -> None:
        ticket._place = self
        self.count += 1
        self.held += 1
        self.nbytes += ticket.nbytes

    def release(self, ticket: Ticket) -> None:
        self.count -= 1
        self.held -= 1
        self.nbytes -= ticket.nbytes

    def resume(self, tickets: list[Ticket]) -> list[Ticket]:
        """Those of the held tickets that have not ended, now running."""
        live = [ticket for ticket in tickets if ticket._place is self]
        for ticket in live:
            self.release(ticket)
            ticket._place = RUNNING
        return live
