"""Tells a request that a worker always declines from a worker that is busy. Both say the same."""

from __future__ import annotations

from math import inf

from msgspec import Struct

from .states import has_ended
from .ticket import Ticket

SAME_BATCH_TRIES = 3  # Then it is split.
STRIKES = 3
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


class Attempts(Struct):
    due: float = inf
    pause: float = FIRST_PAUSE / 2
    strikes: int = 0
    answered: int = -1  # The counts of `Declined` at its last attempt.
    declined: int = -1


class Declined:
    """The requests that were declined alone. Each waits by itself, so that others are tried meanwhile."""

    def __init__(self) -> None:
        self.waiting: dict[Ticket, Attempts] = {}
        self.in_a_row = 0  # Declined calls.
        self._answered = self._declined = 0  # Calls, leaving out the further attempts of those who wait.

    @property
    def due(self) -> float:
        return min((attempts.due for attempts in self.waiting.values()), default=inf)

    def answered(self) -> None:
        self._answered += 1
        self.in_a_row = 0

    def note(self, tickets: list[Ticket]) -> None:
        self.in_a_row += 1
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
