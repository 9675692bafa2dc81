"""Remembers the inputs that have cost a worker, so that sending one again costs nobody else anything.

Every input of a call that loses its worker becomes a *suspect*: it joins no fresh batch until it has been
answered. One that keeps losing workers alone is *blamed*, and refused. The record is of inputs and not of
tickets, because a ticket's deadline is often over before its second worker has loaded.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import inf

from msgspec import Struct

from .pieces import request_of
from .ticket import Failure, Ticket

MOST_SUSPECTS = 4096
MOST_BLAMED = 1024
KEPT_SECONDS = 600.0

BLAMED = "the request was not run, because the same input has lately crashed or hung the model"

Shape = tuple[int, int]
Mark = tuple[Shape, Hashable]


class Record(Struct):
    until: float
    losses: int = 0  # Workers lost in calls that held it.
    strikes: int = 0  # Of those, the ones that it had to itself.
    refusal: Failure | None = None


class Records:
    """Bounded, the oldest first. Only a request of a recorded shape is worth a fingerprint."""

    def __init__(self, most: int) -> None:
        self.by_mark: dict[Mark, Record] = {}
        self._most = most
        self._shapes: dict[Shape, int] = {}

    def find(self, ticket: Ticket) -> Record | None:
        if _shape(request_of(ticket)) in self._shapes and (mark := mark_of(ticket)):
            return self.by_mark.get(mark)
        return None

    def put(self, mark: Mark, record: Record) -> None:
        self.remove(mark)
        if len(self.by_mark) >= self._most:
            self.remove(next(iter(self.by_mark)))
        self.by_mark[mark] = record
        self._shapes[mark[0]] = self._shapes.get(mark[0], 0) + 1

    def remove(self, mark: Mark) -> None:
        if self.by_mark.pop(mark, None) is not None:
            self._shapes[mark[0]] -= 1
            if not self._shapes[mark[0]]:
                del self._shapes[mark[0]]

    def expire(self, now: float) -> None:
        while self.by_mark and self.by_mark[oldest := next(iter(self.by_mark))].until <= now:
            self.remove(oldest)


class Blame:
    def __init__(self) -> None:
        self.remembers = False  # While it does not, no request is looked at.
        self._suspects, self._blamed = Records(MOST_SUSPECTS), Records(MOST_BLAMED)
        # Since the last success: the inputs that were in every lost call, and those that got a strike.
        self._common: set[Mark] | None = None
        self._struck: set[Mark] = set()

    def expire(self, now: float) -> None:
        self._suspects.expire(now)
        self._blamed.expire(now)
        self.remembers = bool(self._suspects.by_mark or self._blamed.by_mark)

    def forget(self) -> None:
        self.expire(inf)

    def refusal(self, ticket: Ticket) -> Failure | None:
        record = self._blamed.find(ticket)
        return None if record is None else record.refusal

    def suspicion(self, ticket: Ticket) -> Record | None:
        return self._suspects.find(ticket)

    def suspect(self, now: float, ticket: Ticket) -> Record:
        record = self.suspicion(ticket) or Record(now)
        record.until = now + KEPT_SECONDS
        if mark := mark_of(ticket):
            self._suspects.put(mark, record)
            self.remembers = True
        return record

    def succeeded(self, tickets: list[Ticket]) -> None:
        self._common = None
        self._struck.clear()
        for ticket in tickets:
            record = self.suspicion(ticket)
            # A piece that was never in question says nothing for the rest of its request.
            if record and (ticket is request_of(ticket) or ticket._strikes) and (mark := mark_of(ticket)):
                self._suspects.remove(mark)

    def lost_worker(
        self, now: float, tickets: list[Ticket], failure: Failure, *, strikes_allowed: int, stuck: bool
    ) -> None:
        marks = {mark for ticket in tickets if (mark := mark_of(ticket))}
        records = [self.suspect(now, ticket) for ticket in tickets]
        self._common = marks if self._common is None else self._common & marks
        if not self._common:
            self._pardon()
            return
        for record in records:
            record.losses += 1
        if len(tickets) > 1:
            return
        (mark,), (record,) = marks, records
        record.strikes += 1
        self._struck.add(mark)
        if (record.losses >= 2) if stuck else (record.strikes >= strikes_allowed):
            self._suspects.remove(mark)
            self._blamed.put(mark, Record(now + KEPT_SECONDS, refusal=Failure(failure.cause, BLAMED)))

    def _pardon(self) -> None:
        """No one input explains the losses since the last success, so the model may be failing on all."""
        while self._struck:
            mark = self._struck.pop()
            self._blamed.remove(mark)
            if record := self._suspects.by_mark.get(mark):
                record.losses = record.strikes = 0


def mark_of(ticket: Ticket) -> Mark | None:
    request = request_of(ticket)
    if request._fingerprint is None:
        request._fingerprint = request.fingerprint()
    return None if request._fingerprint is None else (_shape(request), request._fingerprint)


def _shape(request: Ticket) -> Shape:
    return request.rows, request.length
