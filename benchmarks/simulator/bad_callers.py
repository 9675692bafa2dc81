"""Requests that raise or kill the worker, against the real batcher in virtual time.

python -m benchmarks.simulator.bad_callers --seed 11
"""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from random import Random
from statistics import median
from typing import Any

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits
from carpool.batching.ticket import Cause, Failure, Ticket, Timing
from carpool.batching.worker import Fault, Trouble

from .virtual import VirtualLoop
from .world import NOISE

PER_CALL, PER_ROW = 0.010, 0.00005
KILLER, RAISES = "killer", "raises"


class Request(Ticket, eq=False):
    trial: Any = None
    sent: Any = None  # The batcher drops the payload of one that expires.

    def succeed(self, result: Any, timing: Timing) -> None:
        self.trial.ended(self, None)

    def fail(self, failure: Failure) -> None:
        self.trial.ended(self, failure)

    def fingerprint(self) -> Any:
        return self.payload


@dataclass
class Outcome:
    """Of the good requests. A cause of None is an answer."""

    ends: Counter[Cause | None] = field(default_factory=Counter)
    refused_after: list[float] = field(default_factory=list)
    lost_after_blame: int = 0
    deaths: int = 0


class Trial:
    """It is also the one worker. A failing call takes `failure_cost` of the time of a good one."""

    def __init__(self, seed: int, timeout: float, max_batch_size: int, failure_cost: float, load: float):
        self.loop, self.outcome = VirtualLoop(), Outcome()
        self._arrivals, self._noise = Random(seed), Random(seed + 1)
        self._timeout, self._failure_cost, self._load = timeout, failure_cost, load
        self._blamed_at, self._stop = inf, 0.0
        self._batcher = Batcher(Limits(max_batch_size=max_batch_size), loop=self.loop, clock=self.loop.time)
        self._batcher.add_worker(self, load)

    def offer(self, rate: float, bad_share: float, seconds: float) -> Outcome:
        at, self._stop = 0.0, seconds
        while (at := at + self._arrivals.expovariate(rate)) < seconds:
            self.loop.call_at(at, self.send, RAISES if self._arrivals.random() < bad_share else at)
        self.loop.run(seconds + self._timeout + 1)
        return self.outcome

    def send(self, payload: Any) -> None:
        now = self.loop.now
        self._batcher.submit(Request(payload, 1, 0, now, now + self._timeout, trial=self, sent=payload))

    def ended(self, request: Request, failure: Failure | None) -> None:
        now, cause = self.loop.now, failure and failure.cause
        if request.sent == KILLER:
            if cause is Cause.MODEL:
                self._blamed_at = min(self._blamed_at, now)
            if now < self._stop:
                self.loop.call_later(0.05, self.send, KILLER)
        elif request.sent != RAISES:
            self.outcome.ends[cause] += 1
            self.outcome.lost_after_blame += cause is not None and request.arrival >= self._blamed_at
            if cause is Cause.REFUSED:
                self.outcome.refused_after.append(now - request.arrival)

    def run(self, call: Any) -> None:
        seconds = (PER_CALL + PER_ROW * len(call.payloads)) * max(0.5, self._noise.gauss(1, NOISE))
        if KILLER in call.payloads:
            self.loop.call_later(seconds, self._die, call)
        elif RAISES in call.payloads:
            fault = Fault(Trouble.ERROR, Failure(Cause.BAD_INPUT, "raised"))
            self.loop.call_later(seconds * self._failure_cost, call.fail, fault)
        else:
            self.loop.call_later(seconds, call.finish, call.payloads)

    def abort(self) -> None:
        raise AssertionError("no simulated call hangs")

    def _die(self, call: Any) -> None:
        self.outcome.deaths += 1
        self._batcher.remove_worker(self)
        call.fail(Fault(Trouble.DIED, Failure(Cause.MODEL, "died")))
        self.loop.call_later(self._load, self._batcher.add_worker, self, self._load)


def raising(seed: int, share: float, failure_cost: float, max_batch_size: int = 256) -> Outcome:
    """200 a second for 20 s, with 1 s deadlines."""
    return Trial(seed, 1.0, max_batch_size, failure_cost, 0.0).offer(200, share, 20)


def retried_killer(seed: int) -> Outcome:
    """50 a second for 20 s, with 3 s deadlines. A worker takes 2 s to load."""
    trial = Trial(seed, 3.0, 256, 1.0, 2.0)
    trial.loop.call_at(1.0, trial.send, KILLER)
    return trial.offer(50, 0.0, 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=11)
    first = parser.parse_args().seed
    seeds = range(100 * first, 100 * first + 6, 2)
    print("| Errors | Share | Good answered | Over no batching, worst | 503 | Its median wait | 504 |")
    for name, cost in (("slow", 1.0), ("quick", 0.03)):
        for share in (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.9):
            runs = [raising(seed, share, cost) for seed in seeds]
            alone = [raising(seed, share, cost, 1) for seed in seeds]
            worst = min(ours.ends[None] / theirs.ends[None] for ours, theirs in zip(runs, alone, strict=True))
            ends = sum((run.ends for run in runs), Counter())
            answered, refused, late = (ends[c] / ends.total() for c in (None, Cause.REFUSED, Cause.EXPIRED))
            wait = median([wait for run in runs for wait in run.refused_after] or [0])
            cells = f"{answered:.1%} | {worst:.2f} | {refused:.1%} | {1000 * wait:.0f} ms | {late:.1%}"
            print(f"| {name} | {share:.0%} | {cells} |")
    for seed in seeds:
        run = retried_killer(seed)
        lost = f"{run.ends.total() - run.ends[None]} of {run.ends.total()} good requests lost"
        print(f"a retried killer: {lost}, {run.lost_after_blame} sent after the blame; {run.deaths} deaths")


if __name__ == "__main__":
    main()
