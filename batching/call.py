"""One batch in a worker's hands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol

from .cost import Size
from .ledger import Ledger, log
from .pieces import request_of
from .ticket import Cause, Failure, Ticket, Timing
from .worker import Fault, Trouble, Worker


class Kind(Enum):
    FRESH = "fresh"
    RERUN = "re-run"
    SEQUENCE = "sequence"
    WARM_UP = "warm-up"


class Owner(Protocol):
    ledger: Ledger
    clock: Callable[[], float]

    def finished(self, call: RunningCall, results: Sequence[Any], rows: int | None) -> None: ...

    def failed(self, call: RunningCall, fault: Fault) -> None: ...


class RunningCall:
    __slots__ = (
        "_owner",
        "expected_end",
        "heard_at",
        "key",
        "kind",
        "over",
        "payloads",
        "restart_seconds",
        "size",
        "started",
        "streamed",
        "tickets",
        "worker",
    )

    def __init__(
        self, owner: Owner, worker: Worker, tickets: list[Ticket], kind: Kind, size: Size, now: float
    ) -> None:
        self._owner, self.worker, self.tickets, self.kind, self.size = owner, worker, tickets, kind, size
        self.key = tickets[0].key
        self.payloads = [ticket.payload for ticket in tickets]
        self.started = self.heard_at = self.expected_end = now
        self.restart_seconds = 0.0
        self.over = self.streamed = False

    def finish(self, results: Sequence[Any], rows: int | None = None) -> None:
        if self.over:
            return
        if len(results) == len(self.tickets):
            self.over = True
            self._owner.finished(self, results, rows)
            return
        message = f"the model gave {len(results)} results for {len(self.tickets)} requests"
        log.error(message)
        self.fail(Fault(Trouble.ERROR, Failure(Cause.MODEL, message)))

    def fail(self, fault: Fault) -> None:
        if not self.over:
            self.over = True
            self._owner.failed(self, fault)

    def emit(self, index: int, chunk: Any) -> None:
        if self.over:
            return
        self.heard_at, self.streamed = self._owner.clock(), True
        ticket = self.tickets[index]
        if ticket._place is None:
            return
        request = request_of(ticket)
        if request._chunk_timeout is None:
            request._chunk_timeout = request.deadline - request.arrival
        request.deadline = max(request.deadline, self.heard_at + request._chunk_timeout)
        try:
            ticket.emit(chunk, 0)
        except Exception:
            log.exception("could not deliver a chunk")
            # A stream with a hole in it would be a wrong answer.
            self._owner.ledger.fail(ticket, Failure(Cause.MODEL, "a chunk could not be delivered"))

    def settle(self, index: int, result: Any) -> None:
        if not self.over:
            self.streamed = True
            timing = Timing(self.size[0], self.started, self._owner.clock())
            self._owner.ledger.answer([self.tickets[index]], [result], timing)

    def wanted(self) -> bool:
        return not self.over and any(ticket._place is not None for ticket in self.tickets)
