"""The driver: joins a queue to workers on the event loop."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .limits import Limits, Snapshot
from .ticket import Cause, Failure, Parts, Ticket, Timing
from .worker import Fault, Trouble, Worker


class _Call:
    def __init__(self, batcher: Batcher, worker: Worker, tickets: list[Ticket]) -> None:
        self.batcher, self.worker, self.tickets = batcher, worker, tickets
        self.key = tickets[0].key
        self.payloads = [t.payload for t in tickets]
        self.rows = sum(t.rows for t in tickets)
        self.started = time.monotonic()
        self.over = False

    def _end(self) -> Timing:
        self.over = True
        del self.batcher._calls[self.worker]
        timing = Timing(self.rows, self.started, time.monotonic())
        if self.batcher._on_call:
            self.batcher._on_call(timing)
        return timing

    def finish(self, results: Sequence[Any], rows: int | None = None) -> None:
        if self.over:
            return
        if len(results) != len(self.tickets):
            return self.fail(Fault(Trouble.ERROR, Failure(Cause.MODEL, "wrong number of results")))
        timing = self._end()
        self.batcher._dispatch()
        for ticket, result in zip(self.tickets, results, strict=True):
            self.batcher._answer(ticket, result, timing)

    def fail(self, fault: Fault) -> None:
        if self.over:
            return
        timing, half = self._end(), len(self.tickets) // 2
        if fault.trouble is Trouble.UNAVAILABLE:
            self.batcher._again.append(self.tickets)
        elif not half:
            self.batcher._answer(self.tickets[0], fault.failure, timing)
        elif self.batcher.limits.isolate:
            self.batcher._again += [self.tickets[:half], self.tickets[half:]]
        else:
            for ticket in self.tickets:
                self.batcher._answer(ticket, Failure(Cause.MODEL, "the model failed"), timing)
        self.batcher._dispatch()

    def emit(self, index: int, chunk: Any) -> None:
        if self.tickets[index] in self.batcher._open:
            self.tickets[index].emit(chunk, 0)

    def settle(self, index: int, result: Any) -> None:
        self.batcher._answer(self.tickets[index], result, Timing(self.rows, self.started, time.monotonic()))

    def wanted(self) -> bool:
        return any(t in self.batcher._open for t in self.tickets)


class _Piece(Ticket, eq=False):
    whole: Any = None

    def succeed(self, result: Any, timing: Timing) -> None:
        batcher, ticket, results, count = self.whole
        results.append(result)
        if len(results) == count:
            batcher._answer(ticket, Parts(results), timing)

    def fail(self, failure: Failure) -> None:
        self.whole[0]._answer(self.whole[1], failure, None)


class Batcher:
    def __init__(self, limits: Limits, on_call: Callable[[Timing], None] | None = None) -> None:
        self.limits, self._on_call, self.overloaded = limits, on_call, False
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Ticket] = deque()
        self._again: list[list[Ticket]] = []
        self._open: set[Ticket] = set()
        self._workers: list[Worker] = []
        self._calls: dict[Worker, _Call] = {}
        self._soon = False

    def submit(self, ticket: Ticket) -> None:
        if failure := self.refusal(ticket.arrival, ticket.deadline, ticket.nbytes):
            return ticket.fail(failure)
        self._open.add(ticket)
        size = self.limits.max_batch_size
        if ticket.rows > size:
            whole: Any = (self, ticket, [], -(-ticket.rows // size))
            for start in range(0, ticket.rows, size):
                stop = min(start + size, ticket.rows)
                piece = _Piece(ticket.cut(start, stop), stop - start, ticket.key, 0, 0, whole=whole)
                self._open.add(piece)
                self._queue.append(piece)
        else:
            self._queue.append(ticket)
        if not self._soon:
            self._soon = True
            self._loop.call_soon(self._dispatch)

    def cancel(self, ticket: Ticket) -> None:
        self._open.discard(ticket)

    def refusal(self, now: float, deadline: float, nbytes: int) -> Failure | None:
        if len(self._queue) >= self.limits.max_queue:
            return Failure(Cause.REFUSED, "the queue is full", retry_after=1.0)
        return None

    def add_worker(self, worker: Worker, restart_seconds: float = 0.0) -> None:
        self._workers.append(worker)
        self._loop.call_soon(self._dispatch)

    def remove_worker(self, worker: Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)

    def is_busy(self, worker: Worker) -> bool:
        return worker in self._calls

    async def warm_up(self, make_ticket: Callable[[], Ticket]) -> Failure | None:
        return None

    async def drain(self) -> None:
        while self._open:
            await asyncio.sleep(0.01)

    def close(self, failure: Failure) -> None:
        for ticket in list(self._open):
            self._answer(ticket, failure, None)

    def fail_waiting(self, failure: Failure) -> None:
        while self._queue:
            self._answer(self._queue.popleft(), failure, None)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            queued=len(self._queue), queued_bytes=0, running=len(self._open) - len(self._queue),
            workers=len(self._workers), cap=self.limits.max_batch_size, call_cost=0.0, row_cost=0.0,
            curve=[], queue_delay=0.0, retries=0,
        )  # fmt: skip

    def _answer(self, ticket: Ticket, result: Any, timing: Any) -> None:
        if ticket in self._open:
            self._open.remove(ticket)
            ticket.fail(result) if isinstance(result, Failure) else ticket.succeed(result, timing)

    def _dispatch(self) -> None:
        self._soon = False
        for worker in list(self._workers):
            while worker not in self._calls and (self._again or self._queue):
                batch = [t for t in (self._again.pop() if self._again else self._take()) if t in self._open]
                if batch:
                    call = self._calls[worker] = _Call(self, worker, batch)
                    worker.run(call)

    def _take(self) -> list[Ticket]:
        queue = self._queue
        batch = [queue.popleft()]
        room = self.limits.max_batch_size - batch[0].rows
        while queue and queue[0].key == batch[0].key and queue[0].rows <= room:
            room -= queue[0].rows
            batch.append(queue.popleft())
        return batch
