import asyncio
import time

import pytest
import uvloop

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits
from carpool.batching.ticket import Cause
from carpool.batching.worker import Trouble
from tests.batching.rig import Request, fault


class Model:
    """Answers on the real loop. The time that a call takes is added to the batcher's clock."""

    def __init__(self, seconds=lambda rows: 0.0, trouble=lambda rows: None, **limits):
        self.seconds, self.trouble, self.skipped, self.sizes, self.timings = seconds, trouble, 0.0, [], []
        self.batcher = Batcher(Limits(**limits), self.timings.append, clock=self.clock)

    def clock(self):
        return time.monotonic() + self.skipped

    def request(self, rows=1, timeout=30.0, **fields):
        now = self.clock()
        return Request(
            [0] * rows, rows, "k", now, now + timeout, clock=self.clock, answers=[], chunks=[], **fields
        )

    def add_worker(self):
        worker = Replica(self)
        self.batcher.add_worker(worker)
        return worker


class Replica:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def run(self, call):
        self.calls += 1
        asyncio.get_running_loop().call_soon(self.end, call)

    def end(self, call):
        rows = sum(map(len, call.payloads))
        self.model.sizes.append(rows)
        self.model.skipped += self.model.seconds(rows)
        if trouble := self.model.trouble(rows):
            call.fail(fault(trouble, rows))
        else:
            call.finish(call.payloads)


def warm_up(workers=1, rows=1, **options):
    async def main():
        model = Model(**options)
        model.workers = [model.add_worker() for _ in range(workers)]
        return model, await model.batcher.warm_up(lambda: model.request(rows))

    return uvloop.run(main())


def test_warm_up_learns_the_cost_on_every_worker_and_reports_no_call():
    model, failure = warm_up(workers=3, seconds=lambda rows: 0.03 + 2e-4 * rows)
    snapshot = model.batcher.snapshot()
    assert (failure, model.timings, snapshot.cap, snapshot.queued) == (None, [], 256, 0)
    assert all(worker.calls for worker in model.workers)
    assert sorted(set(model.sizes)) == [2**n for n in range(9)]
    assert snapshot.call_cost == pytest.approx(0.03, rel=0.25)


def test_warm_up_stops_at_a_knee():
    model, _ = warm_up(seconds=lambda rows: 0.02 + (0.1 if rows > 8 else 0))
    assert (max(model.sizes), model.batcher.snapshot().cap) == (16, 8)


def test_warm_up_of_a_slow_model_is_short():
    model, failure = warm_up(seconds=lambda rows: 5.0)
    assert (failure, model.sizes) == (None, [1, 1])


def test_warm_up_returns_the_examples_own_failure():
    model, failure = warm_up(trouble=lambda rows: Trouble.DIED)
    assert (failure.message, model.sizes) == ("failed on 1", [1])


def test_warm_up_finds_a_memory_limit():
    model, failure = warm_up(seconds=lambda rows: 0.05, trouble=lambda rows: rows > 8 and Trouble.TOO_LARGE)
    assert (failure, model.batcher.snapshot().cap) == (None, 8)


def test_an_example_larger_than_a_call_is_cut():
    model, failure = warm_up(rows=10, max_batch_size=4)
    assert (failure, set(model.sizes)) == (None, {4})


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_drain_cuts_a_window_short_and_waits_for_every_answer(run):
    async def main():
        model = Model(max_wait=1000.0)
        model.add_worker()
        await model.batcher.drain()
        requests = [model.request(timeout=2000.0) for _ in range(5)]
        for request in requests:
            model.batcher.submit(request)
        await model.batcher.drain()
        return [request.answer for request in requests]

    assert run(main()) == [[0]] * 5


def test_drain_ends_when_the_last_caller_leaves_or_expires():
    async def main():
        model = Model()
        leaves, expires = model.request(timeout=float("inf")), model.request(timeout=0.0003)
        expires.then = lambda _: asyncio.get_running_loop().call_soon(model.batcher.cancel, leaves)
        model.batcher.submit(leaves)
        model.batcher.submit(expires)
        await model.batcher.drain()
        return leaves, expires

    leaves, expires = uvloop.run(main())
    assert (leaves.answers, expires.cause) == ([], Cause.EXPIRED)
    assert expires.ended >= expires.deadline
