"""Tells a request that a worker always declines from a worker that is busy. Both say the same.

A batch that is declined again and again stays whole, since a busy worker needs fewer calls and not more.
After each further try, one of its requests goes alone as a *probe*. Only if that is answered is the rest
searched in halves. A request that is declined alone then waits by itself, while others are tried.
If the worker names a time to come back, each try would cost everybody that long, so the probe goes at once.
"""

from __future__ import annotations

from math import inf

from msgspec import Struct

from .states import has_ended
from .ticket import Ticket

TRIES_BEFORE_PROBE = 3
STRIKES = 3
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


class Attempts(Struct):
    due: float = inf
    pause: float = FIRST_PAUSE / 2
    strikes: int = 0
    answered: int = -1  # The counts of `Declined` at its last attempt.
    declined: int = -1


class Declined:
    def __init__(self) -> None:
        self.waiting: dict[Ticket, Attempts] = {}  # Those that were declined alone.
        self.probes: dict[Ticket, list[Ticket]] = {}  # With the rest of the batch that each is from.
        self._answered = self._declined = 0  # Calls, leaving out the further attempts of those who wait.

    @property
    def due(self) -> float:
        return min((attempts.due for attempts in self.waiting.values()), default=inf)

    def answered(self, tickets: list[Ticket]) -> None:
        self._answered += 1
        if self.probes:
            for ticket in self.probes.pop(tickets[0], ()):
                ticket._searched = True
            self._drop_ended_probes()

    def probe(self, batch: list[Ticket]) -> Ticket:
        """Take one out of the batch: the least often declined, and from the middle if they are equal."""
        self._drop_ended_probes()
        middle = len(batch) // 2
        probe = min(batch[middle:] + batch[:middle], key=lambda ticket: ticket._declines)
        batch.remove(probe)
        self.probes[probe] = batch
        return probe

    def note(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket._declines += 1
        self._declined += tickets[0] not in self.waiting

    def wait(self, now: float, ticket: Ticket, seconds: float) -> bool:
        """False if another attempt is pointless: others are served while it is not, or its time is up."""
        attempts = self.waiting.setdefault(ticket, Attempts())
        attempts.strikes += attempts.answered < self._answered and attempts.declined == self._declined
        attempts.answered, attempts.declined = self._answered, self._declined
        attempts.pause = min(2 * attempts.pause, LONGEST_PAUSE)
        attempts.due = now + max(seconds, attempts.pause)
        if attempts.strikes < STRIKES and attempts.due < ticket.deadline:
            return True
        del self.waiting[ticket]
        return False

    def take_due(self, now: float) -> list[Ticket]:
        self.waiting = {ticket: kept for ticket, kept in self.waiting.items() if not has_ended(ticket)}
        due = [ticket for ticket, attempts in self.waiting.items() if attempts.due <= now]
        for ticket in due:
            self.waiting[ticket].due = inf
        return due

    def _drop_ended_probes(self) -> None:
        self.probes = {probe: rest for probe, rest in self.probes.items() if not has_ended(probe)}
