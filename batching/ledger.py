"""Every unanswered request and its deadline. Each one ends here, once."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from .states import ENDED, NEW, end_in_turn, move
from .ticket import Cause, Failure, Ticket, Timing

log = logging.getLogger("carpool.batching")

EXPIRED = Failure(Cause.EXPIRED, "the deadline passed before the model answered")


class Ledger:
    """Most tickets end long before any deadline, so they are sorted only if they are open when one nears."""

    def __init__(self) -> None:
        self.unsorted: set[Ticket] = set()
        self.due = inf  # No deadline is earlier.
        self._sorted: dict[int, Ticket] = {}
        self._heap: list[tuple[float, int]] = []  # Ids, so that an ended ticket's body is freed at once.

    def __len__(self) -> int:
        return len(self.unsorted) + len(self._sorted)

    def tickets(self) -> list[Ticket]:
        return sorted([*self._sorted.values(), *self.unsorted], key=lambda ticket: ticket.arrival)

    def open(self, ticket: Ticket) -> None:
        self.unsorted.add(ticket)
        self.due = min(self.due, ticket.deadline)

    def drop(self, ticket: Ticket) -> bool:
        """End a ticket without a word. False if it was not open."""
        place = ticket._place
        if place is NEW or place is ENDED:
            return False
        move((ticket,), ENDED)
        self.unsorted.discard(ticket)
        self._sorted.pop(id(ticket), None)
        place.release(ticket)
        return True

    def fail(self, ticket: Ticket, failure: Failure) -> None:
        if self.drop(ticket):
            deliver_failure(ticket, failure)

    def answer(self, tickets: Sequence[Ticket], results: Sequence[Any], timing: Timing) -> None:
        """End running tickets."""
        self.unsorted.difference_update(tickets)
        if self._sorted:
            for number in map(id, tickets):
                self._sorted.pop(number, None)
        for ticket, result in zip(end_in_turn(tickets), results, strict=True):
            if ticket is None:
                continue
            try:
                if type(result) is Failure:
                    ticket.fail(result)
                else:
                    ticket.succeed(result, timing)
            except Exception:
                log.exception("could not deliver an answer")

    def expire(self, now: float) -> None:
        heap, by_id = self._heap, self._sorted
        if len(heap) > 2 * len(by_id):
            heap[:] = [(ticket.deadline, number) for number, ticket in by_id.items()]
            heapify(heap)
        for ticket in self.unsorted:
            by_id[id(ticket)] = ticket
            heappush(heap, (ticket.deadline, id(ticket)))
        self.unsorted.clear()
        late = []
        while heap and (heap[0][0] <= now or heap[0][1] not in by_id):
            found = by_id.get(heappop(heap)[1])
            if found is None:
                continue
            if found.deadline <= now:
                late.append(found)
            else:  # A stream has renewed it.
                heappush(heap, (found.deadline, id(found)))
        self.due = heap[0][0] if heap else inf
        for ticket in late:
            self.fail(ticket, EXPIRED)


def deliver_failure(ticket: Ticket, failure: Failure) -> None:
    try:
        ticket.fail(failure)
    except Exception:
        log.exception("could not deliver an error")
