import asyncio
import contextvars
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import carpool
from tests.serving import PATIENCE, ROOT, wait_until

FULL_BATCHES = {"max_wait_ms": 1e6, "timeout_ms": 2e6}


def gather(*calls):
    async def run():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def test_threads_and_coroutines_of_two_loops_share_a_call():
    @carpool.batched(max_batch_size=4, **FULL_BATCHES)
    def sized(items):
        """Says how many rode along."""
        return np.array([[item, len(items)] for item in items])

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(sized, 0), pool.submit(sized.call, 1)]
        futures += [pool.submit(asyncio.run, sized.acall(item)) for item in (2, 3)]
    assert [future.result().tolist() for future in futures] == [[item, 4] for item in range(4)]
    assert (sized.__name__, sized.__doc__) == ("sized", "Says how many rode along.")


def test_an_async_function_runs_on_its_callers_loop_and_serves_threads_too():
    @carpool.batched
    async def where(items):
        return [(item, asyncio.get_running_loop()) for item in items]

    async def ask():
        return await where("a") == ("a", asyncio.get_running_loop())

    assert asyncio.run(ask()) and asyncio.run(ask())
    assert where.call("b")[0] == "b"


def test_instances_and_arguments_keep_calls_apart():
    class Model:
        def __init__(self, name):
            self.name = name

        @carpool.batched(max_batch_size=2, **FULL_BATCHES)
        async def tag(self, items, *, k=1):
            return [(self.name, item, repr(k), len(items)) for item in items]

    a, b = Model("a"), Model("b")
    cases = [(a, 1), (b, 1), (a, True), (a, [1]), (a, [1.0])] * 2
    results = gather(*(model.tag(item, k=k) for item, (model, k) in enumerate(cases)))
    assert results == [(model.name, item, repr(k), 2) for item, (model, k) in enumerate(cases)]


def test_each_culprit_gets_its_own_exception():
    @carpool.batched(max_batch_size=8, **FULL_BATCHES)
    def check(items):
        for item in items:
            if isinstance(item, BaseException):
                raise item
        return [KeyError(item) if item == "returned" else item for item in items]

    own = ZeroDivisionError("mine")
    results = gather(*map(check.acall, [0, own, 2, "returned", 4, SystemExit(), StopIteration(), 7]))
    assert [results[index] for index in (0, 1, 2, 4, 7)] == [0, own, 2, 4, 7]
    assert [type(results[index]) for index in (3, 5, 6)] == [KeyError, RuntimeError, RuntimeError]


def test_a_wrong_number_of_results_is_never_shared_out():
    @carpool.batched(max_batch_size=2, **FULL_BATCHES)
    def drops(items):
        return [item for item in items if item]

    dropped, kept = gather(drops.acall(0), drops.acall(1))
    assert "0 entries for 1 rows" in str(dropped) and kept == 1


def test_without_isolation_nothing_runs_twice_and_nobody_gets_a_neighbours_error():
    calls = []

    @carpool.batched(max_batch_size=2, isolate=False, **FULL_BATCHES)
    def charge(cards):
        calls.append(cards)
        raise ValueError(cards[0])

    errors = gather(charge.acall("4111"), charge.acall("5500"))
    assert len(calls) == 1 and all(type(e) is RuntimeError and "4111" not in str(e) for e in errors)


def test_cancelling_costs_the_others_nothing_and_a_waiting_item_never_runs():
    seen = []

    async def run():
        started, release = asyncio.Event(), asyncio.Event()

        @carpool.batched(max_batch_size=2, **FULL_BATCHES)
        async def slow(items):
            seen.append(items)
            started.set()
            await release.wait()
            return items

        leaves, stays = asyncio.create_task(slow(0)), asyncio.create_task(slow(1))
        await started.wait()
        waits = asyncio.create_task(slow(2))
        await asyncio.sleep(0)
        leaves.cancel()
        waits.cancel()
        await asyncio.wait([leaves, waits])
        release.set()
        return [await stays, *await asyncio.gather(slow(3), slow(4))]

    assert asyncio.run(run()) == [1, 3, 4]
    assert seen == [[0, 1], [3, 4]]


def test_a_loop_that_closes_during_a_call_does_not_block_the_next():
    started = threading.Event()

    @carpool.batched
    async def waits(items):
        started.set()
        if items == ["for ever"]:
            await asyncio.Future()
        return items

    async def leave():
        task = asyncio.create_task(waits("for ever"))
        await asyncio.to_thread(started.wait)
        return task

    asyncio.run(leave())
    assert gather(waits("next")) == ["next"]


def test_deadlines_a_full_queue_and_a_stuck_call():
    release, started = threading.Event(), threading.Event()

    def sticks(items):
        started.set()
        if "stuck" in items:
            release.wait(PATIENCE)
        return items

    hurried, small = carpool.batched(sticks, timeout_ms=200), carpool.batched(sticks, max_queue=1)
    with pytest.raises(TimeoutError):
        hurried("stuck")
    assert wait_until(lambda: gather(hurried.acall("next")) == ["next"])

    async def overfill():
        started.clear()
        tasks = [asyncio.create_task(small.acall("stuck"))]
        await asyncio.to_thread(started.wait)
        tasks.append(asyncio.create_task(small.acall("queued")))
        await asyncio.sleep(0)
        with pytest.raises(queue.Full):
            await small.acall("one too many")
        release.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(overfill()) == ["stuck", "queued"]


def test_a_callers_context_does_not_reach_the_batch():
    user = contextvars.ContextVar("user", default=None)

    @carpool.batched
    async def who(items):
        return [user.get()] * len(items)

    user.set("ann")
    assert gather(who(1)) == [None]


def test_misuse_is_named():
    with pytest.raises(TypeError, match="'max_batch_size'"):
        carpool.batched(max_batch=3)
    with pytest.raises(TypeError, match="workers cannot be 0"):
        carpool.batched(workers=0)
    with pytest.raises(TypeError, match="generator"):
        carpool.batched(lambda items: (yield items))

    async def blocks():
        return carpool.batched(list)(1)

    with pytest.warns(RuntimeWarning, match="acall"):
        assert asyncio.run(blocks()) == 1


def test_it_needs_no_web_framework_and_survives_a_fork():
    program = """
import os, sys, carpool
same = carpool.batched(list)
assert same(1) == 1
if os.fork() == 0:
    os._exit(same(7))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7 and same(2) == 2
assert not {"fastapi", "starlette", "uvicorn", "aiohttp", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT, timeout=PATIENCE)
