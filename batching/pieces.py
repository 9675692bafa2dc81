"""Cuts a request into pieces for several calls, and joins the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .cost import Size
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
    """A ticket being cut. With `lengths`, its rows stand in that order, the longest first."""

    def __init__(self, ticket: Ticket, ledger: Ledger, lengths: Sequence[int] | None = None) -> None:
        super().__init__(State.SPLIT)
        self.ticket, self.ledger = ticket, ledger
        self.rows_left = ticket.rows
        self.length_left = sum(lengths) if lengths else ticket.rows * ticket.length
        self.overtaken = 0.0  # Seconds for which later requests have been let ahead.
        self.on_last_cut: Callable[[SplitRequest], None] | None = None  # Or when it ends before that.
        self._lengths = lengths
        self._open: set[Piece] = set()
        self._results: dict[int, Any] = {}

    @property
    def size_left(self) -> Size:
        total = max(self.length_left, self.rows_left)
        return self.rows_left, total, total

    @property
    def next_length(self) -> int:
        return self._lengths[-self.rows_left] if self._lengths else self.ticket.length

    def begin(self) -> SplitRequest:
        move((self.ticket,), self)
        return self

    def rows_alike(self, most: int, longest: int, padding: float) -> int:
        """How many of the next rows can be padded to `longest` with no more than this much padding."""
        most = min(most, self.rows_left)
        if not self._lengths:
            each = longest - self.ticket.length
            return most if each * most <= padding else int(padding / each)
        start = self.ticket.rows - self.rows_left
        for count in range(most):
            padding -= longest - self._lengths[start + count]
            if padding < 0:
                return count
        return most

    def cut(self, rows: int) -> Piece | None:
        """The next rows, taken for a call. None if that failed, and the request with it."""
        ticket, length = self.ticket, self.next_length
        start, rows = ticket.rows - self.rows_left, min(rows, self.rows_left)
        try:
            payload = ticket.cut(start, start + rows)
        except Exception:
            log.exception("could not split a request")
            self.ledger.fail(ticket, UNCUT)
            return None
        piece = Piece(
            payload,
            rows,
            ticket.key,
            ticket.arrival,
            ticket.deadline,
            ticket.nbytes * rows // ticket.rows,
            length,
            ticket.priority,
            caller=ticket.caller,
            split=self,
            start=start,
        )
        move((piece,), RUNNING)
        self._open.add(piece)
        self.rows_left -= rows
        self.length_left -= sum(self._lengths[start : start + rows]) if self._lengths else rows * length
        if not self.rows_left:
            self._stop_cutting()
        return piece

    def collect(self, piece: Piece, result: Any, timing: Timing) -> None:
        self._open.discard(piece)
        self._results[piece.start] = result
        if self._open or self.rows_left:
            return
        results: list[Any] = []
        for _, part in sorted(self._results.items()):
            results += part.results if isinstance(part, Parts) else [part]
        self.ledger.answer([self.ticket], [Parts(results)], timing)

    def release(self, ticket: Ticket) -> None:
        self.rows_left = 0
        self._stop_cutting()
        while self._open:
            self.ledger.drop(self._open.pop())

    def _stop_cutting(self) -> None:
        tell, self.on_last_cut = self.on_last_cut, None
        if tell is not None:
            tell(self)
