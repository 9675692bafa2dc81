"""Decides whether a free worker waits, and what it takes. Pure: the time is an argument."""

from __future__ import annotations

from math import ceil, inf, sqrt
from typing import Protocol

from msgspec import Struct

from .cost import ENOUGH_MIXED, FIRST_ROWS, Cost, Size
from .curve import NOTICEABLE, PAUSE
from .lengths import cheapest_lanes
from .limits import Limits
from .waiting import Flow, Lane, Queue

# Waits, in fixed costs of a call: a longer wait loses more than the call that it saves.
RETURN_WINDOW = 0.9
STAGGER = 1.5
SHORTEST_WAIT = 2.5e-4  # Timers tick in milliseconds: a shorter wait that fails loses more than it can win.
LIKELY = 0.85  # The share of callers that must have been coming back in time.
UNLIKELY = 0.7  # Waiting stops only below this share, so that one pause does not end it.
FRONT_BOUND = 0.2  # Answering takes this share of a call's time: the front sets the pace, not the model.
LEAST_HALF = 16
USUAL = 0.75  # The share of the recent crowd that is expected while other calls run.
TURNAROUND = 1.5  # Answering a caller and reading its next request, over answering alone.
WORTH_A_TRIAL = 0.15  # The share of the model's time that is fixed cost, which mixing lengths might save.


class Pool(Struct):
    """The workers, as a policy sees them."""

    workers: int
    running: int  # Requests.
    max_rows: int
    hurry: bool  # No more requests will come.


class Order(Struct):
    """Fill a call from these lanes in turn, within the limits. It always holds at least one request."""

    flow: Flow
    level: int
    lanes: list[Lane]
    rows: int
    requests: int
    padded: float = inf
    lead: int | None = None  # The most requests from the first lane.


class Policy(Protocol):
    start_at_rows: float  # With this many rows waiting, ask at once and not after the loop's other reads.

    def cap(self, max_rows: int) -> int:
        """The most rows that a call would now be given."""

    def decide(self, now: float, queue: Queue, pool: Pool) -> Order | float:
        """For a free worker and a queue that is not empty: an order, or when to ask again."""

    def call_ended(self, now: float, queue: Queue, pool: Pool, key: object, callers: int) -> None:
        """`callers` are about to be answered."""

    def learn(self, size: Size, seconds: float, answering_seconds: float) -> None: ...


class FixedWindow:
    """Run a batch when it is full or when its oldest request has waited `window` seconds."""

    KEYS_LOOKED_AT = 32

    def __init__(self, window: float, cost: Cost) -> None:
        self.start_at_rows = inf
        self._window, self._cost = window, cost

    def cap(self, max_rows: int) -> int:
        return max_rows

    def decide(self, now: float, queue: Queue, pool: Pool) -> Order | float:
        wake = inf
        for flow, level in queue.turns(self.KEYS_LOOKED_AT):
            lanes = flow.in_order(level)
            rows = sum(lane.rows for lane in lanes)
            reserve = self._cost.curve.margin * self._cost.of_rows(rows) + 3 * NOTICEABLE
            heads = [lane.head() for lane in lanes]
            due = min(min(head.arrival + self._window, head.deadline - reserve) for head in heads)
            if rows >= pool.max_rows or due <= now or pool.hurry:
                return Order(flow, level, lanes, pool.max_rows, queue.count)
            wake = min(wake, due)
        return wake

    def call_ended(self, now: float, queue: Queue, pool: Pool, key: object, callers: int) -> None:
        """A fixed window expects nobody."""

    def learn(self, size: Size, seconds: float, answering_seconds: float) -> None:
        self._cost.learn(size, seconds)


class Adaptive:
    def __init__(self, limits: Limits, cost: Cost) -> None:
        self.start_at_rows = inf
        self._limits, self._cost = limits, cost
        self._work = inf  # The cap, in the cost's measure.
        self._orders = self._trials = 0
        self._owed = 0  # Callers just answered, who may send their next request at once.
        self._owed_key: object = None
        self._echo = 0.5  # The share of such callers that has been coming back within the window.
        self._expecting = False
        self._front_share = self._fixed_share = 0.0
        self._front_bound = False
        self._answer_seconds = 0.0  # For one caller.
        self._callers = 0
        self._crowd = 0.0  # Requests in the system when calls end.
        self._last_rows = 0

    def cap(self, max_rows: int) -> int:
        if self._cost.streams:
            return max_rows
        rows = FIRST_ROWS if self._work == inf else self._work / self._cost.row_work
        if self._front_bound:
            rows = max(rows, 2 * self._last_rows)
        return max(1, min(round(rows), max_rows))

    def decide(self, now: float, queue: Queue, pool: Pool) -> Order | float:
        cost, front_bound = self._cost, self._front_bound
        queue.group_by_length(cost.pads and not cost.streams and not front_bound)
        flow, level = queue.next_turn()
        lanes = flow.in_order(level)
        waiting, cap = queue.count - queue.held, self.cap(pool.max_rows)
        owed = self._still_owed(now, queue)
        if (
            not self._expecting
            or front_bound
            or self._overlap_wins(waiting + owed)
            or flow.key != self._owed_key
        ):
            owed = 0
        share = ceil((waiting + pool.running + owed) / pool.workers)
        if pool.running and not owed:  # The first few requests of a burst must not take a worker each.
            share = max(share, int(USUAL * self._crowd / pool.workers))
        if waiting < share and queue.rows < cap and len(queue.flows) == 1 and not (pool.hurry or front_bound):
            until = self._wait_until(queue, pool, lanes, owed, min(share, cap))
            if until > now:
                return until
        if front_bound and self._crowd >= 2 * LEAST_HALF:
            # Two groups keep the front busy: it answers one while the model runs the other.
            share = min(share, ceil(max(self._crowd, waiting + pool.running) / 2))
        self._orders += 1
        stretch = self._probe()
        order = Order(flow, level, lanes, cap, share)
        if queue.by_length:
            if cost.trusted:
                order.rows, order.padded = pool.max_rows, self._work * stretch
            self._group(order)
        elif stretch != 1:
            probed = round(cap * stretch)
            order.rows = max(1, min(max(probed, cap + 1) if stretch > 1 else probed, pool.max_rows))
        return order

    def call_ended(self, now: float, queue: Queue, pool: Pool, key: object, callers: int) -> None:
        crowd = callers + pool.running + queue.count - queue.held
        self._callers = callers
        self._crowd = max(crowd, 0.9 * self._crowd)
        overlap = self._front_bound and self._crowd >= 2 * LEAST_HALF
        self.start_at_rows = self._crowd / 2 if overlap else inf
        window = RETURN_WINDOW * self._cost.curve.per_call / sqrt(pool.workers or 1)
        if callers and window >= SHORTEST_WAIT:
            self._owed = self._still_owed(now, queue) + callers
            self._owed_key, queue.mark, queue.before_mark = key, now + window, 0

    def learn(self, size: Size, seconds: float, answering_seconds: float) -> None:
        cost = self._cost
        self._last_rows = size[0]
        self._front_share += 0.2 * (min(answering_seconds / max(seconds, 1e-6), 0.5) - self._front_share)
        if self._callers:
            # One pause of the front must not split the crowd for many calls.
            each = min(answering_seconds / self._callers, 1.5 * self._answer_seconds or inf)
            self._answer_seconds += (0.1 if self._answer_seconds else 1.0) * (each - self._answer_seconds)
        self._front_bound = self._front_share > FRONT_BOUND and self._overlap_wins(self._crowd)
        # A busy front hears late that a call has ended, which would look like a knee in the model's cost.
        if self._front_bound and cost.trusted and seconds > cost.of_size(size):
            return
        cost.learn(size, seconds)
        curve, limits = cost.curve, self._limits
        self._fixed_share += 0.1 * (min(curve.per_call / max(seconds, 1e-6), 1.0) - self._fixed_share)
        # Grow by doubling, or straight to a size that is safe even if batching gains nothing.
        pace = size[cost.measure] / max(seconds, 1e-6)
        leap = min(max(FIRST_ROWS * cost.row_work, pace * PAUSE), pace * limits.call_timeout / 8)
        work = min(max(2 * curve.reach, leap), cost.ceiling())
        if curve.per_unit:
            longest_call = min(limits.call_timeout / 4, (limits.target_latency or inf) / 2)
            # Never so small that most of a call is its fixed cost: the queue would grow, and latency too.
            work = min(work, max(longest_call - curve.per_call, curve.per_call) / curve.per_unit)
        self._work = max(work, 1.0)

    def _overlap_wins(self, callers: float) -> bool:
        """One batch idles the model while its callers are answered and read. Two pay a second fixed cost."""
        return TURNAROUND * self._answer_seconds * callers > self._cost.curve.per_call

    def _still_owed(self, now: float, queue: Queue) -> int:
        if not self._owed:
            return 0
        back = queue.before_mark
        if back < self._owed and now < queue.mark:
            return self._owed - back
        self._echo += 0.1 * (min(back / self._owed, 1.0) - self._echo)
        self._expecting = self._echo >= (UNLIKELY if self._expecting else LIKELY)
        self._owed = 0
        return 0

    def _wait_until(self, queue: Queue, pool: Pool, lanes: list[Lane], owed: int, rows: int) -> float:
        cost = self._cost
        oldest = min(lane.head().arrival for lane in lanes)
        # With nobody owed, the wait spreads the workers' calls apart.
        stagger = STAGGER * cost.curve.per_call / pool.workers
        if not cost.trusted or (not owed and stagger < NOTICEABLE):
            return -inf
        latest = min(lane.head().deadline for lane in lanes)
        latest = min(latest, oldest + (self._limits.target_latency or inf))
        latest -= cost.curve.margin * cost.of_rows(rows) + 2 * NOTICEABLE
        return min(queue.mark if owed else oldest + stagger, latest)

    def _probe(self) -> float:
        """Now and then try a size next to the ceiling, so that it can move."""
        curve = self._cost.curve
        if self._orders % 4 or curve.ceiling == inf or self._work < curve.ceiling:
            return 1.0
        stretch = 1.2 if self._orders % 8 else 1 / 1.2
        known = curve.is_solid(max(self._work * stretch, 1.0))
        return stretch if not known or self._orders % 32 < 8 else 1.0

    def _group(self, order: Order) -> None:
        cost = self._cost
        if len(order.lanes) == 1:
            return
        cheapest = cheapest_lanes(order.lanes, cost.curve)
        learning = cost.mixed_calls < ENOUGH_MIXED and self._trials < 4 * ENOUGH_MIXED
        if (
            cost.trusted
            and len(cheapest) < len(order.lanes)
            and self._fixed_share > WORTH_A_TRIAL
            and self._orders % (4 if learning else 512) == 0
        ):
            # Only a call that mixes lengths shows whether the model pads: one long request among short ones.
            self._trials += 1
            order.lanes.sort(key=lambda lane: lane.longest)
            order.lanes.insert(0, order.lanes.pop())
            order.lead = 1
            telling = 2 * cost.curve.per_call / (cost.curve.per_unit or 1e-18)
            order.padded = max(min(order.padded, telling), 4 * order.lanes[0].longest)
        else:
            order.lanes = cheapest
