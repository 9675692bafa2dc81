"""Requests that share state in a worker: each sequence runs in order, on one worker, one at a time."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import islice
from math import ceil

from .states import RUNNING, Place, State, move
from .ticket import Cause, Failure, Ticket
from .waiting import Queue
from .worker import Worker

MAX_SEQUENCES = 10_000
IDLE_SECONDS = 600.0

LOST = Failure(Cause.MODEL, "the worker that held this sequence's state is gone: start the sequence again")
TOO_MANY = Failure(Cause.REFUSED, f"{MAX_SEQUENCES} sequences are open, which is the limit", retry_after=1.0)


class _Sequence(Place):
    __slots__ = ("lost", "name", "table", "used", "waiting", "worker")

    def __init__(self, table: Sequences, name: Hashable) -> None:
        super().__init__(State.HELD)
        self.table, self.name = table, name
        self.worker: Worker | None = None  # Chosen when its first request runs.
        self.waiting: OrderedDict[Ticket, None] = OrderedDict()
        self.used = 0.0
        self.lost = False

    def release(self, ticket: Ticket) -> None:
        del self.waiting[ticket]
        self.table.queue.release(ticket)
        if ticket.ends_sequence or self.worker is None:
            self.table.close(self)
        self.table.file(self)


class Sequences:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.open: OrderedDict[Hashable, _Sequence] = OrderedDict()  # The least recently used first.
        # Those with a request waiting, by worker. A worker runs one call at a time, which keeps the order.
        self.ready: dict[Worker | None, OrderedDict[_Sequence, None]] = {}
        self._pinned: Counter[Worker] = Counter()

    def add(self, ticket: Ticket, now: float) -> Failure | None:
        self._forget_idle(now)
        sequence = self.open.get(ticket.sequence)
        if sequence is None:
            if len(self.open) >= MAX_SEQUENCES:
                return TOO_MANY
            sequence = self.open[ticket.sequence] = _Sequence(self, ticket.sequence)
        elif sequence.lost:
            self.close(sequence)
            return LOST
        sequence.used = now
        self.open.move_to_end(sequence.name)
        self._hold(sequence, ticket)
        return None

    def take(self, worker: Worker, idle: list[Worker], rows: int, padded: float) -> list[Ticket]:
        """The next request of each sequence that may run on `worker`, as far as they fit one call."""
        # New sequences go to the idle worker that holds the fewest.
        adopts = all(self._pinned[worker] <= self._pinned[other] for other in idle)
        new = self.ready.get(None, ()) if adopts else ()
        looked_at = [
            *islice(self.ready.get(worker, ()), rows),
            *islice(new, min(rows, ceil(len(new) / len(idle)))),
        ]
        looked_at.sort(key=lambda sequence: next(iter(sequence.waiting)).arrival)
        batch: list[Ticket] = []
        taken = longest = 0
        for sequence in looked_at:
            ticket = next(iter(sequence.waiting))
            grown, length = taken + ticket.rows, max(longest, ticket.length)
            if batch and (ticket.key != batch[0].key or grown > rows or grown * length > padded):
                continue
            taken, longest = grown, length
            self._unfile(sequence)
            del sequence.waiting[ticket]
            self.queue.release(ticket)
            batch.append(ticket)
            if sequence.worker is None:
                sequence.worker = worker
                self._pinned[worker] += 1
            self.file(sequence)
        move(batch, RUNNING)
        return batch

    def ran(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if ticket.ends_sequence and (sequence := self.open.get(ticket.sequence)):
                self.close(sequence)

    def put_back(self, ticket: Ticket) -> bool:
        """For a ticket that did not run after all. False if its sequence cannot go on."""
        sequence = self.open.get(ticket.sequence)
        if sequence is None:
            return False
        if sequence.lost:
            self.close(sequence)
            return False
        self._hold(sequence, ticket)
        sequence.waiting.move_to_end(ticket, last=False)
        return True

    def lose(self, worker: Worker) -> list[Ticket]:
        """Returns the waiting requests that must now fail. Other sequences hear at their next request."""
        orphans: list[Ticket] = []
        if self._pinned.pop(worker, 0):
            self.ready.pop(worker, None)
            for sequence in self.open.values():
                if sequence.worker is worker:
                    sequence.lost, sequence.worker = True, None
                    orphans += sequence.waiting
        return orphans

    def holders(self, now: float) -> set[Worker]:
        return {
            sequence.worker
            for sequence in self.open.values()
            if sequence.worker is not None and (sequence.waiting or now - sequence.used < IDLE_SECONDS)
        }

    def close(self, sequence: _Sequence) -> None:
        """Forget it, unless a new sequence of the same name is already waiting."""
        if not sequence.waiting:
            self._unfile(sequence)
            del self.open[sequence.name]
            if sequence.worker is not None:
                self._pinned[sequence.worker] -= 1

    def file(self, sequence: _Sequence) -> None:
        if sequence.waiting and not sequence.lost:
            self.ready.setdefault(sequence.worker, OrderedDict())[sequence] = None
        else:
            self._unfile(sequence)

    def _unfile(self, sequence: _Sequence) -> None:
        if (ready := self.ready.get(sequence.worker)) is not None:
            ready.pop(sequence, None)
            if not ready:
                del self.ready[sequence.worker]

    def _hold(self, sequence: _Sequence, ticket: Ticket) -> None:
        self.queue.hold([ticket], sequence)
        sequence.waiting[ticket] = None
        self.file(sequence)

    def _forget_idle(self, now: float) -> None:
        while self.open:
            oldest = next(iter(self.open.values()))
            if now - oldest.used < IDLE_SECONDS:
                return
            oldest.used = now
            self.open.move_to_end(oldest.name)
            self.close(oldest)
