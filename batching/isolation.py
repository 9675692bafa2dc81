"""After a failed call: which requests run again, in what groups, and when to stop trying."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from math import ceil, inf, log2, pow
from random import Random

from .bad_share import BadShare
from .blame import Blame, mark_of
from .cost import size_of
from .costs import Costs
from .declined import TRIES_BEFORE_PROBE, Declined
from .limits import Limits
from .pieces import request_of
from .states import RUNNING, still_at
from .ticket import Cause, Failure, Ticket
from .waiting import Queue
from .worker import Fault, Trouble

# The budget is spent by re-runs that fail alone, and any success restores it.
BUDGET = 256
PRICE_BAD_INPUT = 1  # A whole batch of bad requests still gets an error each.
PRICE_ERROR = 8
PRICE_WORKER = 32
PROBES_WHEN_SPENT = 2  # For each further failed batch, to notice that the model works again.
RESTORED_AFTER = 30.0  # Seconds without a failure.
DOUBT = 12  # Failures in a row, a lost worker counting four, after which the model itself is suspected.
CHEAP_RESTART = 1.0
RERUNS_IN_A_ROW = 8  # Then fresh requests get a call. A batch of the right size needs about three.
KEYS_KEPT = 256
CLEAN_BATCHES = 8  # Full ones, after which a key's bad requests are forgotten.

SHARED = Failure(Cause.MODEL, "the model failed on the batch that held this request")

Verdicts = list[tuple[Ticket, Failure]]


class RowCap:
    """The most rows in a call: halved when one is too large, and raised again slowly."""

    QUIET_SECONDS = 60.0
    FULL_CALLS = 32

    def __init__(self, most: int) -> None:
        self.rows = self._most = self._before = most
        self._lowered_at = -inf
        self._full_calls = 0

    def too_large(self, now: float, rows: int, *, rerun: bool) -> None:
        if not rerun:
            self._before = self.rows
        # If one row is too much, that row was the trouble and not the number of its batch-mates.
        self.rows = min(self.rows, rows // 2) if rows > 1 else self._before
        self._lowered_at, self._full_calls = now, 0

    def fitted(self, now: float, rows: int) -> None:
        if self.rows < self._most and 2 * rows > self.rows:
            self._full_calls += 1
            if self._full_calls >= self.FULL_CALLS and now - self._lowered_at >= self.QUIET_SECONDS:
                self.rows = min(self._most, self.rows + max(1, self.rows // 8))
                self._full_calls = 0


class Isolation:
    def __init__(self, limits: Limits, queue: Queue, costs: Costs) -> None:
        self.groups: deque[list[Ticket]] = deque()  # The next to run first.
        self.shares: dict[Hashable, BadShare] = {}  # Of the keys that have had bad requests lately.
        self.blame, self.declined = Blame(), Declined()
        self._limits, self._queue, self._costs = limits, queue, costs
        self._reruns = 0  # Since the last fresh call.
        self._fresh_first: float = 0  # Requests that start before the next re-run.
        self._budget = BUDGET
        self._streak = 0
        self._failed_at = -inf
        self._random = Random(0)
        self._quick_errors = True  # Whether all the groups come from such failures.

    def most_requests(self, key: Hashable) -> int:
        share = self.shares.get(key)
        return self._limits.max_batch_size if share is None else share.most_requests

    def seconds_each(self, key: Hashable) -> float:
        """The model's time for a request with its re-runs, or 0 if the key has few bad requests."""
        share = self.shares.get(key)
        return share.seconds_each if share and self._costs.of(key).trusted else 0.0

    def next_group(self, now: float) -> list[Ticket]:
        """Nothing, if it is the turn of fresh requests."""
        queue = self._queue
        if self.declined.waiting:
            self.groups.extendleft([ticket] for ticket in self.declined.take_due(now))
        self._fresh_first = min(self._fresh_first, queue.count - queue.held)
        if queue.flows and (self._fresh_first > 0 or self._reruns >= RERUNS_IN_A_ROW):
            return []
        while self.groups:
            if self._streak >= DOUBT:
                # One request from anywhere says more about the model than the next half of a half:
                # bad requests often arrive side by side.
                group = self._random.choices(self.groups, [len(group) for group in self.groups])[0]
                tickets = [group.pop(self._random.randrange(len(group)))]
                if not group:
                    self.groups.remove(group)
            else:
                tickets = self.groups.popleft()
            if live := self._queue.resume(tickets):
                most = self.most_requests(live[0].key)
                self.again([live[most:]])
                return live[:most]
        return []

    def starting(self, now: float, batch: list[Ticket], *, rerun: bool) -> tuple[list[Ticket], Verdicts]:
        """Those of a batch that may run now, and those that are refused. Suspects are held to run alone."""
        self._reruns = self._reruns + 1 if rerun else 0
        if not rerun:
            self._fresh_first = max(self._fresh_first - len(batch), 0)
        blame = self.blame
        if not blame.remembers:
            return batch, []
        blame.expire(now)
        cleared: list[Ticket] = []
        refused: Verdicts = []
        suspects: dict[Hashable, list[Ticket]] = {}
        for ticket in batch:
            if refusal := blame.refusal(ticket):
                refused.append((ticket, refusal))
            elif (record := blame.suspicion(ticket)) and (not rerun or (len(batch) > 1 and record.strikes)):
                suspects.setdefault(mark_of(ticket), []).append(ticket)
            else:
                cleared.append(ticket)
        for first, *copies in suspects.values():  # What becomes of the first settles its copies.
            if len(batch) == 1 and not self._queue.flows:
                return batch, []
            self._put_off([[first], copies])
        return cleared, refused

    def succeeded(self, now: float, tickets: list[Ticket]) -> None:
        self._budget, self._streak = BUDGET, 0
        if self.blame.remembers:
            self.blame.succeeded(tickets)
        self.declined.answered(tickets)
        if now - self._failed_at > RESTORED_AFTER:
            self.shares.clear()
        if self.shares and (share := self.shares.get(key := tickets[0].key)):
            share.passed(len(tickets))
            share.resize(self._costs.of(key).of_rows)
            if share.clean_run > CLEAN_BATCHES * self._limits.max_batch_size:
                del self.shares[key]

    def again(self, groups: list[list[Ticket]]) -> None:
        for group in reversed(groups):
            if group:
                self.groups.appendleft(group)
                self._queue.hold(group)

    def was_declined(self, now: float, tickets: list[Ticket], fault: Fault) -> Verdicts | None:
        """As `failed`. None means that the worker may be busy: let it rest, then try again."""
        live = still_at(RUNNING, tickets)
        self.declined.note(tickets)
        if not live or not all(map(self._may_rerun, live)):
            return None
        if self.declined.probes.pop(live[0], None) is not None and not fault.named_wait:
            self._queue.put_back(live)  # To be part of its batch again.
            return None
        tries = 1 if fault.named_wait else TRIES_BEFORE_PROBE
        if len(live) > 1 and any(ticket._searched for ticket in live):
            self.again(_split(live, 2))
        elif not live[0]._searched and max(ticket._declines for ticket in live) < tries:
            return None
        elif len(live) > 1:
            self.again([[self.declined.probe(live)]])
            self._queue.put_back(live)
        elif self.declined.wait(now, live[0], fault.failure.retry_after or 0.0):
            self._queue.hold(live)
        else:
            self.blame.suspect(now, live[0])  # Never blamed: the worker may have been busy after all.
            return [(live[0], fault.failure)]
        return []

    def failed(
        self,
        now: float,
        tickets: list[Ticket],
        fault: Fault,
        *,
        rerun: bool,
        stuck: bool,
        seconds: float,
        restart_seconds: float,
    ) -> Verdicts:
        """Hold the tickets that will run again, and return the others with their failures."""
        cost = self._costs.of(tickets[0].key)
        lost_seconds, call_seconds = restart_seconds + seconds, cost.of_rows(1)
        quick = seconds < cost.curve.per_call / 2  # Far sooner than any success.
        lethal = fault.trouble is Trouble.DIED
        if lethal:
            allowed = _strikes_allowed(lost_seconds)
            self.blame.lost_worker(now, tickets, fault.failure, strikes_allowed=allowed, stuck=stuck)
            if rerun or not self.groups:
                self._fresh_first = inf  # All who wait out the restart, since a suspect may cause another.
        elif fault.trouble is Trouble.ERROR and self._limits.max_wait is None:  # Else no size is learned.
            self._count_error(tickets, seconds)
        price = _price(fault)
        if now - self._failed_at > RESTORED_AFTER + lost_seconds and not rerun:
            self._budget, self._streak = BUDGET, 0
        self._failed_at = now
        if not rerun and not self.groups:
            self._quick_errors = True
        self._quick_errors &= not lethal and fault.trouble is Trouble.ERROR and (quick or not rerun)
        live = still_at(RUNNING, tickets)
        suspects = [ticket for ticket in live if self._may_rerun(ticket)]
        if len(tickets) > 1 or rerun:
            self._streak += 4 if lethal else 1
        if len(tickets) > 1:
            if not rerun:
                self._budget = max(self._budget, PROBES_WHEN_SPENT * price)
            parts = _parts(len(suspects), lost_seconds, call_seconds) if lethal else 2
            (self.again if rerun else self._put_off)(_split(suspects, parts))
            return [(ticket, SHARED) for ticket in live if not self._may_rerun(ticket)]

        if rerun and not tickets[0]._strikes:
            self._budget -= price
        if suspects and self._budget > 0 and not stuck and _deserves_another(tickets[0], fault, lost_seconds):
            if lethal and self.blame.refusal(tickets[0]):  # Its copies have had their chances.
                return [(tickets[0], fault.failure)]
            (self._put_off if lethal else self.again)([suspects])
            return []
        verdicts = [(ticket, fault.failure) for ticket in live]
        if self._budget <= 0:
            while self.groups:
                verdicts += [(ticket, SHARED) for ticket in self._queue.resume(self.groups.popleft())]
        elif rerun and quick and self._quick_errors:
            self._join_groups()
        return verdicts

    def _put_off(self, groups: list[list[Ticket]]) -> None:
        for group in filter(None, groups):
            self.groups.append(group)
            self._queue.hold(group)

    def _count_error(self, tickets: list[Ticket], seconds: float) -> None:
        key, rows = tickets[0].key, size_of(tickets)[0]
        share = self.shares.pop(key, None) or BadShare(self._limits.max_batch_size)
        if len(self.shares) >= KEYS_KEPT:
            del self.shares[next(iter(self.shares))]
        self.shares[key] = share
        cost = self._costs.of(key)
        share.call_failed(rows / len(tickets), seconds / (cost.of_rows(rows) or seconds or 1.0))
        if len(tickets) == 1 or not self._limits.isolate:
            share.found_culprit()
        share.resize(cost.of_rows)

    def _join_groups(self) -> None:
        """The culprit explains the failures so far, so the halves that were put off may share one call."""
        groups, most_padded = self.groups, self._limits.max_padded_size
        while len(groups) > 1 and groups[0][0].key == groups[1][0].key:
            if most_padded and size_of(groups[0] + groups[1])[2] > most_padded:
                return
            groups.appendleft(groups.popleft() + groups.popleft())

    def _may_rerun(self, ticket: Ticket) -> bool:
        return self._limits.isolate and ticket.sequence is None and request_of(ticket)._chunk_timeout is None


def _split(tickets: list[Ticket], parts: int) -> list[list[Ticket]]:
    size = max(1, ceil(len(tickets) / parts))
    return [tickets[start : start + size] for start in range(0, len(tickets), size)]


def _strikes_allowed(restart_seconds: float) -> int:
    return 3 if restart_seconds < CHEAP_RESTART else 2


def _price(fault: Fault) -> int:
    if fault.trouble is Trouble.DIED:
        return PRICE_WORKER
    return PRICE_BAD_INPUT if fault.failure.cause is Cause.BAD_INPUT else PRICE_ERROR


def _deserves_another(ticket: Ticket, fault: Fault, restart_seconds: float) -> bool:
    """Whether a request that failed alone may be innocent."""
    if fault.trouble is Trouble.DIED:  # Something else may have killed the worker.
        ticket._strikes += 1
        return ticket._strikes < _strikes_allowed(restart_seconds)
    return fault.trouble is Trouble.TOO_LARGE and ticket.rows > 1 and not ticket.indivisible


def _parts(suspects: int, lost_seconds: float, call_seconds: float) -> int:
    """Into how many groups to split, to find one culprit soonest: each round loses a worker."""
    if suspects <= 2:
        return 2
    rounds = min(
        range(1, ceil(log2(suspects)) + 1),
        key=lambda rounds: rounds * (lost_seconds + suspects ** (1 / rounds) * call_seconds),
    )
    return ceil(pow(suspects, 1 / rounds))
