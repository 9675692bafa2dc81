"""How long a call may be made by a large request's rows, given who else has been calling lately."""

from __future__ import annotations

from math import frexp, inf

from .cost import Cost, size_of
from .curve import PAUSE
from .limits import Limits
from .ticket import Ticket

# A small request's *patience* is the lesser of these two. It waits for one call, and rides in the next.
OF_TIMEOUT = 0.85
OWN_CALLS = 5.0  # Times what it takes on an idle model.
LEAST_PATIENCE = 0.01
WAITING = 0.65  # The part of its patience that the first of the two calls may take.

ALONE = 0.25  # Seconds: what the first small request after a quiet time may have to wait.
# In fixed costs: the length of a call that pays alone, beside others, and beside a deadline.
PAYS, PAYS_SHARED, PAYS_URGENT = 16.0, 3.0, 1.5
REMEMBERED, LONGEST_REMEMBERED = 1.0, 10.0  # Seconds that each caller adds, and their most.


class _RecentLeast:
    """The least of the values seen lately. One that keeps coming is remembered for longer."""

    def __init__(self) -> None:
        self._by_doubling: dict[int, tuple[float, float]] = {}  # A value, and until when it holds.

    def note(self, now: float, value: float) -> None:
        doubling = frexp(value)[1]
        _, until = self._by_doubling.get(doubling, (value, now))
        self._by_doubling[doubling] = value, min(max(until, now) + REMEMBERED, now + LONGEST_REMEMBERED)

    def at(self, now: float) -> float:
        return min((value for value, until in self._by_doubling.values() if until > now), default=inf)


class Pacing:
    def __init__(self, limits: Limits) -> None:
        self.noted_at = -inf
        self._limits = limits
        self._by_deadline, self._by_cost = _RecentLeast(), _RecentLeast()

    def note(self, now: float, ticket: Ticket, cost: Cost) -> None:
        """A request that is not large has come, whether or not it will be served."""
        self.noted_at = now
        own, allowed = cost.of_size(size_of([ticket])), OF_TIMEOUT * (ticket.deadline - ticket.arrival)
        if own < allowed < inf:  # No piece is short enough for a request that would be late alone.
            self._by_deadline.note(now, min(WAITING * allowed, max(allowed - own, own / 2)))
        if own:
            self._by_cost.note(now, WAITING * _patience(own))

    def call_seconds(self, now: float, cost: Cost) -> float:
        fixed = cost.curve.per_call
        seconds = min(
            max(ALONE, PAYS * fixed),
            max(self._by_cost.at(now), PAYS_SHARED * fixed),
            max(self._by_deadline.at(now) / cost.curve.margin, PAYS_URGENT * fixed),
        )
        return min(seconds, max(self._limits.longest_call, 2 * fixed))

    def seconds_with(self, now: float, riders: list[Ticket], cost: Cost) -> float:
        """For a call that these small requests are in."""
        patience = _patience(cost.of_size(size_of(riders)))
        end = min(t.arrival + min(patience, OF_TIMEOUT * (t.deadline - t.arrival)) for t in riders)
        return min(self.call_seconds(now, cost), (end - now) / cost.curve.margin)

    def is_too_long(self, now: float, seconds: float, cost: Cost) -> bool:
        """For one request's own call. Cutting has a cost too, so it must be clearly so."""
        return seconds > PAUSE and seconds > 1.25 * self.call_seconds(now, cost)


def _patience(own_seconds: float) -> float:
    return max(OWN_CALLS * own_seconds, LEAST_PATIENCE)
