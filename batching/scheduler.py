"""Gives free workers their calls and deals with how each call ends. Owns no loop and no timer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from .admission import TOO_LATE, Admission
from .call import CallKind, RunningCall
from .cost import Cost
from .filling import DELIVERY, fill, fill_in_time, size_of
from .isolation import Isolation, RowCap
from .ledger import Ledger, log
from .limits import Limits
from .pieces import Piece, SplitRequest
from .policy import Capacity, make_policy
from .sequences import LOST, Sequences
from .states import RUNNING, has_ended, still_at
from .ticket import Cause, Failure, Ticket, Timing
from .waiting import Queue
from .worker import Fault, Trouble, Worker

FIRST_BACKOFF, LONGEST_BACKOFF = 0.005, 0.5  # For a worker that was unavailable, doubling.

NOT_STARTED = Fault(Trouble.ERROR, Failure(Cause.MODEL, "the request could not be passed to the model"))


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        advance: Callable[[], None],
        on_call: Callable[[Timing], None] | None,
    ) -> None:
        """`advance` asks the driver to call `step`."""
        self.limits, self.clock, self._advance, self._on_call = limits, clock, advance, on_call
        self.queue, self.ledger, self.cost = Queue(), Ledger(), Cost()
        self.policy = make_policy(limits, self.cost)
        self.isolation = Isolation(limits, self.queue, self.cost)
        self.admission = Admission(limits, self.queue, self.cost, self.isolation)
        self.sequences = Sequences(self.queue)
        self.cap = RowCap(limits.max_batch_size)
        self.workers: dict[Worker, float] = {}  # With the time that a restart takes.
        self.idle: list[Worker] = []
        self.calls: dict[Worker, RunningCall] = {}
        self.warm_ups: deque[tuple[Worker | None, list[Ticket]]] = deque()  # Warm-up calls, and for whom.
        self.draining = False
        self.retries = 0
        self.queue_delay = 0.0
        self._max_padded = limits.max_padded_size or inf
        self._running = 0
        self._backoffs: dict[Worker, tuple[float, float]] = {}  # Until when, and for how long.
        self._last_kind: dict[Worker, CallKind] = {}
        self._cutting = False
        self._wake = inf

    def add_worker(self, worker: Worker, restart_seconds: float) -> None:
        if worker not in self.workers and worker not in self.calls:
            self.idle.append(worker)
        self.workers[worker] = restart_seconds

    def remove_worker(self, worker: Worker) -> None:
        if self.workers.pop(worker, None) is None:
            return
        if worker in self.idle:
            self.idle.remove(worker)
        self._backoffs.pop(worker, None)
        self._last_kind.pop(worker, None)
        for ticket in self.sequences.lose(worker):
            self.ledger.fail(ticket, LOST)

    def step(self, now: float) -> float:
        """Do all that is due. Returns when to step again, if nothing happens first."""
        if now >= self.ledger.due:
            self.ledger.expire(now)
        timeout = self.limits.call_timeout
        if self.calls:
            for call in [call for call in self.calls.values() if now >= call.heard_at + timeout]:
                self._time_out(call)
        self._wake = inf
        while self.idle and self.queue.count and self._start_one(now):
            pass
        self.admission.update(now, self.calls.values(), len(self.idle), self.cap.rows)
        wake = min(self._wake, self.ledger.due)
        if self.idle and self.isolation.declined.waiting:
            wake = min(wake, self.isolation.declined.due)
        for call in self.calls.values():
            wake = min(wake, call.heard_at + timeout)
        return wake

    def finished(self, call: RunningCall, results: Sequence[Any], rows: int | None) -> None:
        timing = self._end(call, rows)
        now, tickets = timing.ended, call.tickets
        self._backoffs.pop(call.worker, None)
        self.cap.fitted(now, timing.rows)
        self.cost.streams |= call.streamed
        worked = any(type(result) is not Failure for result in results)
        if worked:
            self.isolation.succeeded(now, tickets)
        representative = timing.rows == call.size[0] and self.cost.timed(
            call.key, call.size, now - call.started
        )
        if call.kind is CallKind.SEQUENCE:
            self.sequences.ran(tickets)
        elif call.kind is CallKind.FRESH:
            callers = sum(type(t) is not Piece for t in tickets) if self._cutting else len(tickets)
            self.policy.call_ended(now, self.queue, self._capacity(), call.key, callers)
        if self.queue.count:
            self._advance()  # The model works on the next batch while this one is answered.
        answering_from = self.clock()
        self.ledger.answer(tickets, results, timing)
        # Even if every caller's deadline has passed: that call has the most to teach.
        if worked and representative and call.kind is not CallKind.WARM_UP and not call.streamed:
            self.policy.learn(call.size, now - call.started, self.clock() - answering_from)
        self._report(call, timing)
        if self.idle or self.draining:
            self._advance()

    def failed(self, call: RunningCall, fault: Fault, *, stuck: bool = False) -> None:
        timing = self._end(call, None)
        now, tickets, rerun = timing.ended, call.tickets, call.kind is CallKind.RERUN
        if fault.trouble in (Trouble.UNAVAILABLE, Trouble.DECLINED):
            verdicts = None
            if fault.trouble is Trouble.DECLINED and call.kind is not CallKind.WARM_UP:
                verdicts = self.isolation.was_declined(now, tickets, fault)
            if verdicts is None:
                self._postpone(now, call)
            for ticket, failure in verdicts or ():
                self.ledger.fail(ticket, failure)
            self._advance()
            return
        if fault.trouble is Trouble.TOO_LARGE:
            self.cap.too_large(now, timing.rows, rerun=rerun)
        if call.kind is CallKind.SEQUENCE:
            self.sequences.ran(tickets)
        if call.kind is CallKind.WARM_UP:
            verdicts = [(ticket, fault.failure) for ticket in tickets]
        else:
            verdicts = self.isolation.failed(
                now,
                tickets,
                fault,
                rerun=rerun,
                stuck=stuck,
                seconds=now - call.started,
                restart_seconds=call.restart_seconds,
            )
        for ticket, failure in verdicts:
            self.ledger.fail(ticket, failure)
        self._report(call, timing)
        self._advance()

    def _capacity(self) -> Capacity:
        return Capacity(len(self.workers), self._running, self.cap.rows, self.draining)

    def _usable_at(self, worker: Worker) -> float:
        until, _ = self._backoffs.get(worker, (-inf, 0.0))
        return until

    def _start_one(self, now: float) -> bool:
        """False if no free worker has anything to do now."""
        for worker in reversed(self.idle):  # The last one used has the warmest caches.
            if self._backoffs and (until := self._usable_at(worker)) > now:
                self._wake = min(self._wake, until)
            elif (
                (self.queue.held and self._start_held(now, worker, after_fresh=False))
                or (self.queue.flows and self._start_fresh(now, worker))
                or (self.queue.held and self._start_held(now, worker, after_fresh=True))
            ):
                return True
        return False

    def _start_held(self, now: float, worker: Worker, *, after_fresh: bool) -> bool:
        for warm_up in self.warm_ups:
            meant_for, tickets = warm_up
            if meant_for is worker or meant_for not in self.workers:
                self.warm_ups.remove(warm_up)
                return self._start(now, worker, self.queue.resume(tickets), CallKind.WARM_UP)
        # Sequences take turns with other work.
        if self.sequences.ready and (after_fresh or self._last_kind.get(worker) is not CallKind.SEQUENCE):
            free = [other for other in self.idle if self._usable_at(other) <= now]
            if batch := self.sequences.take(worker, free, self.cap.rows, self._max_padded):
                return self._start(now, worker, batch, CallKind.SEQUENCE)
        if batch := self.isolation.next_group(now):
            count, rows = 1, batch[0].rows
            while count < len(batch) and (rows := rows + batch[count].rows) <= self.cap.rows:
                count += 1
            self.isolation.again([batch[count:]])
            return self._start(now, worker, batch[:count], CallKind.RERUN)
        return False

    def _start_fresh(self, now: float, worker: Worker) -> bool:
        queue, cost = self.queue, self.cost
        spec = self.policy.decide(now, queue, self._capacity())
        if isinstance(spec, float):
            self._wake = min(self._wake, spec)
            return False
        spec.requests = min(spec.requests, self.isolation.most_requests(spec.flow.key))
        queue.end_turn(spec.flow, spec.level)
        late: list[Ticket] = []
        if cost.trusted and self.ledger.due < now + 4 * cost.of_rows(spec.rows) + DELIVERY:
            batch, late = fill_in_time(now, spec, queue, cost, self._max_padded)
        else:
            batch = fill(spec, self._max_padded)
        self.queue_delay += 0.2 * (now - batch[0].arrival - self.queue_delay)
        refused = self._requeue_feasible(now, late) if late else late
        self._start(now, worker, batch, CallKind.FRESH)
        for ticket in refused:
            self.admission.refused_at = now
            self.ledger.fail(ticket, TOO_LATE)
        return True

    def _requeue_feasible(self, now: float, late: list[Ticket]) -> list[Ticket]:
        """Of those that a call passed over, queue again all that may yet be in time. Returns the rest."""
        cost, key = self.cost, late[0].key
        if not cost.knows(key):  # It may be far cheaper than the others, as this call will show.
            self.queue.put_back(late)
            return []
        others = [call.expected_end for call in self.calls.values()]
        free_at = now if len(self.idle) > 1 else max(min(others, default=inf), now)
        discount = cost.discount(key)
        self.queue.put_back(
            [t for t in late if t.deadline >= free_at + discount * cost.of_size(size_of([t]))]
        )
        return still_at(RUNNING, late)

    def _start(self, now: float, worker: Worker, batch: list[Ticket], kind: CallKind) -> bool:
        if kind is CallKind.FRESH or kind is CallKind.RERUN:
            batch, refused = self.isolation.starting(now, batch, rerun=kind is CallKind.RERUN)
            for ticket, failure in refused:
                self.ledger.fail(ticket, failure)
            batch = self._cut_to_fit(still_at(RUNNING, batch) if refused else batch)
        if not batch:
            return True
        call = RunningCall(self, worker, batch, kind, size_of(batch), now)
        call.expected_end += self.cost.discount(call.key) * self.cost.of_size(call.size)
        call.restart_seconds = self.workers[worker]
        self.idle.remove(worker)
        self.calls[worker] = call
        self._last_kind[worker] = kind
        self._running += len(batch)
        self.retries += kind is CallKind.RERUN
        try:
            worker.run(call)
        except Exception:
            log.exception("could not start a call")
            call.fail(NOT_STARTED)
        return True

    def _cut_to_fit(self, batch: list[Ticket]) -> list[Ticket]:
        """Cut a request that is too large for any call, and queue the next piece of each that starts."""
        if self._cutting:
            for ticket in batch:
                self._queue_next_piece(ticket)
            batch = still_at(RUNNING, batch)
        if len(batch) != 1 or batch[0].indivisible or batch[0].rows <= (rows := self._piece_rows(batch[0])):
            return batch
        self._cutting = True
        if (piece := SplitRequest(batch[0], self.ledger).cut(rows)) is None:
            return []
        self._queue_next_piece(piece)
        return [] if has_ended(piece) else [piece]

    def _queue_next_piece(self, ticket: Ticket) -> None:
        if type(ticket) is Piece and ticket.split.newest is ticket:
            following = ticket.split.cut(self._piece_rows(ticket))
            if following is not None:
                self.queue.add(following)

    def _piece_rows(self, ticket: Ticket) -> int:
        return max(1, int(min(self.cap.rows, self._max_padded / (ticket.length or 1))))

    def _end(self, call: RunningCall, rows: int | None) -> Timing:
        del self.calls[call.worker]
        self._running -= len(call.tickets)
        if call.worker in self.workers:
            self.idle.append(call.worker)
        return Timing(call.size[0] if rows is None else rows, call.started, self.clock())

    def _report(self, call: RunningCall, timing: Timing) -> None:
        if self._on_call is not None and call.kind is not CallKind.WARM_UP:
            try:
                self._on_call(timing)
            except Exception:
                log.exception("could not record a call")

    def _time_out(self, call: RunningCall) -> None:
        if call.over:
            return
        call.over = True
        self.remove_worker(call.worker)
        message = f"the model did not answer within {self.limits.call_timeout * 1000:.0f} ms"
        self.failed(call, Fault(Trouble.DIED, Failure(Cause.MODEL, message)), stuck=True)
        try:
            call.worker.abort()
        except Exception:
            log.exception("could not stop a stuck worker")

    def _postpone(self, now: float, call: RunningCall) -> None:
        if call.worker in self.workers:
            _, last = self._backoffs.get(call.worker, (now, FIRST_BACKOFF / 2))
            backoff = min(2 * last, LONGEST_BACKOFF)
            self._backoffs[call.worker] = (now + backoff, backoff)
        live = still_at(RUNNING, call.tickets)
        if call.kind is CallKind.FRESH:
            self.queue.put_back(live)
        elif call.kind is CallKind.RERUN:
            self.retries -= 1
            self.isolation.again([live])
        elif call.kind is CallKind.WARM_UP:
            self.add_warm_up(call.worker, live)
        else:
            for ticket in [ticket for ticket in live if not self.sequences.put_back(ticket)]:
                self.ledger.fail(ticket, LOST)

    def add_warm_up(self, worker: Worker | None, tickets: list[Ticket]) -> None:
        self.queue.hold(tickets)
        self.warm_ups.append((worker, tickets))
