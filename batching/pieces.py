"""Cuts a request with more rows than a call may hold, and joins the results."""

from __future__ import annotations

from typing import Any

from .ledger import Ledger, log
from .states import RUNNING, Place, State, move
from .ticket import Cause, Failure, Parts, Ticket, Timing

UNCUT = Failure(Cause.MODEL, "the request has more rows than one call may hold, and could not be split")


class Piece(Ticket, eq=False, kw_only=True):
    split: SplitRequest
    start: int

    def succeed(self, result: Any, timing: Timing) -> None:
        self.split.collect(self, result, timing)

    def fail(self, failure: Failure) -> None:
        self.split.ledger.fail(self.split.ticket, failure)

    def cut(self, start: int, stop: int) -> Any:
        return self.split.ticket.cut(self.start + start, self.start + stop)

    def emit(self, chunk: Any, start: int) -> None:
        self.split.ticket.emit(chunk, self.start + start)


def request_of(ticket: Ticket) -> Ticket:
    while isinstance(ticket, Piece):
        ticket = ticket.split.ticket
    return ticket


class SplitRequest(Place):
    """A ticket being cut. One piece waits at a time, so that other requests run in between."""

    def __init__(self, ticket: Ticket, ledger: Ledger) -> None:
        super().__init__(State.SPLIT)
        self.ticket, self.ledger = ticket, ledger
        self.newest: Piece | None = None  # The next piece is cut when this one starts.
        self._next_row = 0
        self._open: set[Piece] = set()
        self._results: dict[int, Any] = {}
        move((ticket,), self)

    def cut(self, rows: int) -> Piece | None:
        ticket, start = self.ticket, self._next_row
        self.newest = None
        if start == ticket.rows:
            return None
        stop = self._next_row = min(start + rows, ticket.rows)
        try:
            payload = ticket.cut(start, stop)
        except Exception:
            log.exception("could not split a request")
            self.ledger.fail(ticket, UNCUT)
            return None
        self.newest = Piece(
            payload,
            stop - start,
            ticket.key,
            ticket.arrival,
            ticket.deadline,
            ticket.nbytes,  # All of them stay in memory while a piece waits.
            ticket.length,
            ticket.priority,
            split=self,
            start=start,
        )
        move((self.newest,), RUNNING)
        self._open.add(self.newest)
        return self.newest

    def collect(self, piece: Piece, result: Any, timing: Timing) -> None:
        self._open.discard(piece)
        self._results[piece.start] = result
        if self._open or self._next_row < self.ticket.rows:
            return
        results: list[Any] = []
        for _, part in sorted(self._results.items()):
            results += part.results if isinstance(part, Parts) else [part]
        self.newest = None
        self.ledger.answer([self.ticket], [Parts(results)], timing)

    def release(self, ticket: Ticket) -> None:
        self.newest = None
        while self._open:
            self.ledger.drop(self._open.pop())
