"""The real batcher, and the fixed windows that it is measured against."""

from __future__ import annotations

from collections import deque
from functools import cache
from math import inf, log
from typing import Any

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits

from .world import MAX_ROWS, Request, Scenario, World

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
WAITS = (0.0, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016)


class Replica:
    def __init__(self, world: World) -> None:
        self.world = world

    def run(self, call: Any) -> None:
        self.world.loop.call_later(self.world.call_seconds(call.tickets), call.finish, call.payloads)

    def abort(self) -> None:
        raise AssertionError("no simulated call hangs")


def adaptive(scenario: Scenario) -> float:
    """Default settings. It first learns, from nothing, on one run of the same load with another seed."""
    world = World(scenario)
    batcher = Batcher(Limits(max_batch_size=MAX_ROWS), loop=world.loop, clock=world.loop.time)
    for _ in range(scenario.replicas):
        batcher.add_worker(Replica(world))
    _warm_up(world, batcher)
    world.score(batcher, seed=100)
    return world.score(batcher)


def _warm_up(world: World, batcher: Batcher) -> None:
    """The calls that `Batcher.warm_up` makes, which itself needs a real event loop."""
    scheduler, rows, length = batcher._scheduler, 1, 40 if world.model.per_padded else 0
    while rows <= MAX_ROWS:
        work = rows * max(length, 1)
        for _ in range(3):
            seconds = world.call_seconds([Request(None, 1, 0, 0, 0, 0, length)] * rows)
            scheduler.policy.learn(0.0, 0, (rows, work, work), seconds, 0.0)
        if rows >= 4 and work > scheduler.costs.of(0).ceiling():
            return
        rows *= 2


class Window:
    """A fixed size and wait, with exact timers, length buckets, and early drop by the true cost."""

    def __init__(self, world: World, size: int, wait: float, bucket_ratio: float, drops_early: bool) -> None:
        self.world, self.size, self.wait = world, size, wait
        self.ratio, self.drops_early = bucket_ratio, drops_early
        self.free = world.scenario.replicas
        self.buckets: dict[int, deque[Request]] = {}
        self.timer_at = inf

    def submit(self, ticket: Request) -> None:
        bucket = int(log(ticket.length, self.ratio)) if self.ratio else 0
        self.buckets.setdefault(bucket, deque()).append(ticket)
        if self.free:
            self._dispatch()

    def _dispatch(self) -> None:
        loop = self.world.loop
        while self.free and (waiting := [queue for queue in self.buckets.values() if queue]):
            ready = [q for q in waiting if len(q) >= self.size or q[0].arrival + self.wait <= loop.now]
            if not ready:
                due = min(queue[0].arrival for queue in waiting) + self.wait
                if due < self.timer_at:
                    self.timer_at = due
                    loop.call_at(due, self._on_timer)
                return
            queue = min(ready, key=lambda queue: queue[0].arrival)
            if self.world.load.deadlines:
                self._drop(queue)
            if batch := [queue.popleft() for _ in range(min(self.size, len(queue)))]:
                self.free -= 1
                loop.call_later(self.world.call_seconds(batch), self._finish, batch)

    def _drop(self, queue: deque[Request]) -> None:
        now, model = self.world.loop.now, self.world.model
        longest = max(ticket.length for ticket in queue) if model.per_padded else 0
        while queue:
            needed = 1.15 * model.seconds(min(self.size, len(queue)), longest) if self.drops_early else 0
            if queue[0].deadline >= now + needed:
                return
            queue.popleft().fail(None)

    def _on_timer(self) -> None:
        self.timer_at = inf
        self._dispatch()

    def _finish(self, batch: list[Request]) -> None:
        self.free += 1
        self._dispatch()
        for ticket in batch:
            ticket.succeed(None, None)


@cache
def window(scenario: Scenario, size: int, wait: float, ratio: float = 0.0, drops_early: bool = True) -> float:
    world = World(scenario)
    return world.score(Window(world, size, wait, ratio, drops_early))


def best_window(scenario: Scenario) -> float:
    """Searches one setting at a time, on the very arrivals that it is scored on, until none improves."""
    model, clients = scenario.model, scenario.load.clients
    ratios = (2.0, 1.5, 4.0, 0.0) if model.per_padded else (0.0,)
    share = -(-clients // scenario.replicas)
    sizes = [size for size in SIZES if size <= (clients or MAX_ROWS)]
    size, wait = min(share or MAX_ROWS, model.best_rows), 0.002 if clients else 0.0
    sizes = sorted({size, *sizes})
    ratio = max(ratios, key=lambda r: max(window(scenario, size, w, r) for w in {wait, 0.0}))
    while True:
        before = window(scenario, size, wait, ratio)
        wait = _climb(WAITS, wait, lambda w: window(scenario, size, w, ratio))  # noqa: B023
        size = _climb(sizes, size, lambda s: window(scenario, s, wait, ratio))  # noqa: B023
        ratio = max(ratios, key=lambda r: window(scenario, size, wait, r))
        if (after := window(scenario, size, wait, ratio)) <= before * 1.001:
            return after


def _climb(values: Any, start: Any, score: Any) -> Any:
    """The best value within two steps, again and again."""
    while True:
        index = values.index(start)
        best = max([start, *values[max(index - 2, 0) : index + 3]], key=score)
        if best == start:
            return start
        start = best
