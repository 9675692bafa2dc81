"""The cache's rules, in one process, with the model on a thread that the test can hold."""

import asyncio
import json
import random
import sys
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from carpool.config.settings import load_settings
from carpool.errors import Failed
from carpool.handlers.contract import BodyHints
from carpool.handlers.forms import ReplyForm
from carpool.model.context import SequenceStep
from carpool.serving.accept import accept
from carpool.serving.awaiting import Awaited
from carpool.serving.cache_store import ENTRY_BYTES, CacheStore, Entry
from carpool.serving.description import ModelName
from carpool.serving.registry import Registry
from carpool.serving.request import Inference, RequestOptions
from carpool.worker.failures import status_of
from tests.serving import PATIENCE, write

MODELS = """
    import carpool, control

    class Base:
        def __init__(self):
            self.edition = control.edition

        def __call__(self, items: list[str | int | float | bool | dict], *, suffix: str = ""):
            if type(self) is cached:
                control.seen.extend(items)
                control.entered.set()
                control.open.wait()
            if "boom" in items:
                raise RuntimeError("boom")
            return [
                ValueError(item) if str(item).startswith("bad") else f"{item!r}{suffix}{self.edition}"
                for item in items
            ]

    @carpool.model(cache_bytes=control.cache_bytes, max_batch_size=control.max_batch_size)
    class cached(Base): ...

    @carpool.model(max_batch_size=control.max_batch_size)
    class plain(Base): ...

    @carpool.model(cache_bytes=10_000)
    def contextual(items: list, *, contexts: list[carpool.Context]):
        return [context.id for context in contexts]

    @carpool.model(cache_bytes=10_000)
    def streaming(items: list):
        control.seen.extend(items)
        yield items
"""


class Request:
    """A source and a parser."""

    priority_in_body = False

    def __init__(self, registry, name, items, form=None, suffix="", on_thread=False, **options):
        self.model_name, self.inline_bytes = ModelName(name), -1 if on_thread else 1 << 30
        self._form, self._suffix, self._awaited = form or ReplyForm(), suffix, Awaited()
        body = json.dumps(items).encode()
        self.job = accept(registry, self, self._awaited, body, RequestOptions(**options), time.monotonic())

    def parser_for(self, model):
        self._model = model
        return self

    def parse(self, body, options):
        decoded = self._model.decoder.from_value(json.loads(body), BodyHints(many=body.startswith(b"[")))
        parameters = self._model.parameters.encode({"suffix": self._suffix} if self._suffix else {})
        return Inference(self._model, decoded, self._form, options, parameters)

    async def outcome(self):
        try:
            answer = await asyncio.wait_for(self._awaited.answer, PATIENCE)
        except Failed as error:
            return status_of(error.failure), error.failure.message
        self.label = answer.headers.get("x-cache")
        return 200, answer.result

    async def answer(self):
        status, result = await self.outcome()
        assert status == 200, result
        return json.loads(result), self.label


@pytest.fixture
def started(tmp_path, monkeypatch):
    @asynccontextmanager
    async def start(cache_bytes=1 << 20, max_batch_size=256):
        control = SimpleNamespace(edition="", seen=[], entered=threading.Event(), open=threading.Event())
        control.cache_bytes, control.max_batch_size = cache_bytes, max_batch_size
        control.open.set()
        monkeypatch.setitem(sys.modules, "control", control)
        unhurried = {"timeout_ms": 1e9}  # Or a model that has been held would seem too slow to be in time.
        settings = load_settings([str(write(tmp_path, "cached.py", MODELS))], unhurried)
        registry = Registry(settings, in_process=True)

        async def hold(items, **options):
            control.open.clear()
            control.entered.clear()
            request = control.send(items, **options)
            assert await asyncio.to_thread(control.entered.wait, PATIENCE)
            return request

        control.registry, control.hold = registry, hold
        control.send = lambda items, name="cached", **options: Request(registry, name, items, **options)
        await registry.start()
        try:
            yield control
            control.open.set()
            await registry.drain()
            cache = registry.find("cached").cache
            assert (cache.runs, cache.waiters, cache.waiting_bytes) == ({}, 0, 0)
        finally:
            control.open.set()
            await registry.stop()

    return start


def scenario(body):
    def test(started):
        async def run():
            async with started() as server:
                await body(server)

        asyncio.run(run())

    return test


@scenario
async def test_only_unknown_rows_run(server):
    await server.send(list(range(900))).answer()
    server.seen.clear()
    rows = random.Random(0).sample(range(1000), 1000)
    assert await server.send(rows, on_thread=True).answer() == (list(map(str, rows)), "partial")
    assert sorted(server.seen) == list(range(900, 1000))
    assert await server.send(950).answer() == ("950", "hit")
    assert await server.send(["a", "a"]).answer() == (["'a'", "'a'"], "miss")
    meter = server.registry.find("cached").meter
    assert (meter.cache_hits, meter.cache_misses, meter.statuses()) == (902, 1001, {200: 4})


@scenario
async def test_whatever_the_model_can_tell_apart_is_kept_apart(server):
    for item in (
        1,
        1.0,
        True,
        "1",
        0.0,
        -0.0,
        1 << 70,
        {"a": 1, "b": 2},
        {"b": 2, "a": 1},
        {"a": 1.0, "b": 2},
    ):
        assert await server.send(item).answer() == (repr(item), "miss")
        assert await server.send(item, suffix="!").answer() == (f"{item!r}!", "miss")
        assert await server.send([item]).answer() == ([repr(item)], "hit")


@scenario
async def test_a_shared_row_outlives_its_first_callers_deadline_and_departure(server):
    await server.hold("first")
    hasty, leaver = server.send(["a"], timeout=0.02), server.send(["a", "b"])
    patient, late = server.send(["b", "a"]), server.send("b", timeout=0.02)
    leaver.job.cancel()
    server.send("unwanted").job.cancel()
    assert [(await one.outcome())[0] for one in (hasty, late)] == [504, 504]
    server.open.set()
    assert await patient.answer() == (["'b'", "'a'"], "hit")
    assert server.seen == ["first", "a", "b"]


@scenario
async def test_a_bad_neighbour_fails_alone_and_is_not_remembered(server):
    for bad, status in (("bad", 400), ("boom", 500)):
        first = await server.hold([f"by {bad}", bad])
        second = server.send([f"by {bad}"])
        server.open.set()
        assert (await first.outcome())[0] == status
        assert (await second.answer())[0] == [f"'by {bad}'"]
        server.seen.clear()
        assert (await server.send([bad]).outcome())[0] == status
        assert bad in server.seen


@scenario
async def test_an_error_names_the_rows_place_in_the_whole_request(server):
    await server.send(["a", "b"]).answer()
    status, message = await server.send(["a", "b", None]).outcome()
    assert (status, message[:9]) == (400, "items[2]:")


@scenario
async def test_nobody_waits_for_a_slower_request(server):
    await server.hold("first")
    slower = [server.send("a", priority=9), server.send(list(range(300))), server.send("b", caller=1)]
    quicker = [server.send("a", priority=1), server.send(299), server.send("b", caller=2)]
    server.open.set()
    assert [(await one.answer())[1] for one in quicker + slower] == ["miss"] * 6


@scenario
async def test_what_passes_the_cache_by(server):
    passing = [{"headers": {"cache-control": value}} for value in ("no-cache", "max-age=0, No-Store")]
    passing.append({"sequence": SequenceStep(id=1, start=True, end=True)})
    for _ in ("unknown", "known"):
        for options in passing:
            assert await server.send("a", **options).answer() == ("'a'", "miss")
        assert server.seen.count("a") in (3, 7)
        await server.send("a").answer()
    for name in "xy":
        assert await server.send("a", "contextual", id=name).answer() == (name, None)
        assert (await server.send("s", "streaming").answer())[1] is None
    assert server.seen.count("s") == 2


@scenario
async def test_a_reload_empties_it_and_a_late_result_does_not_refill_it(server):
    await server.send("a").answer()
    old = await server.hold("b")
    server.edition = "2"
    await server.registry.reload()
    server.open.set()
    assert await old.answer() == ("'b'", "miss")
    assert await server.send(["a", "b"]).answer() == (["'a'2", "'b'2"], "miss")


def test_the_store_keeps_to_its_size_and_age():
    store = CacheStore(2 * (ENTRY_BYTES + 1), 10)
    for key in (b"a", b"b", b"b"):
        store.put(key, Entry(key, None, 0))
    assert store.get(b"a", 9).result == b"a"
    store.put(b"c", Entry(b"c", None, 5))
    store.put(b"huge", Entry(bytes(1000), None, 5))
    assert [store.get(key, 9) is not None for key in (b"a", b"b", b"c", b"huge")] == [
        True,
        False,
        True,
        False,
    ]
    assert store.get(b"a", 10) is None
    assert (len(store), store.nbytes) == (1, ENTRY_BYTES + 1)


@pytest.mark.parametrize("seed", range(2))
def test_every_answer_equals_the_uncached_one_in_any_history(started, seed):
    chance = random.Random(seed)
    good = [*"abcdefgh", "long " * 40, "longer " * 90, 1, 1.0, True, "1", {"a": 1}, *range(2, 20)]
    forms = [ReplyForm(), ReplyForm("values"), ReplyForm("columns"), ReplyForm(accept="application/msgpack")]

    def random_request():
        rows = chance.choices(good, k=chance.choice([1, 1, 2, 3, 8, 20]))
        if chance.random() < 0.15:  # One, since which of two a cut request meets first is a matter of timing.
            rows.insert(chance.randrange(len(rows) + 1), chance.choice(["bad 1", "bad 2", None, "boom"]))
        options = {"form": chance.choice(forms), "suffix": chance.choice(["", "", "", "!"]), "id": "same"}
        options |= {"priority": chance.choice([0, 0, 1]), "on_thread": chance.random() < 0.1}
        return rows[0] if len(rows) == 1 and chance.random() < 0.5 else rows, options

    async def run():
        async with started(cache_bytes=chance.choice([5000, 1 << 20]), max_batch_size=8) as server:
            pairs = []
            for step in range(300):
                rows, options = random_request()
                timeout = 0.002 if chance.random() < 0.1 else None
                pairs.append(
                    (server.send(rows, timeout=timeout, **options), server.send(rows, "plain", **options))
                )
                pairs[-1][0].is_hasty = timeout is not None
                if chance.random() < 0.15:
                    pairs.pop(-chance.randint(1, min(len(pairs), 4)))[0].job.cancel()
                if chance.random() < 0.2:
                    chance.choice([server.open.set, server.open.set, server.open.clear])()
                    await asyncio.sleep(chance.choice([0, 0.001, 0.005]))
                if step % 100 == 70:
                    server.edition = str(step)
                    await server.registry.reload()
            server.open.set()
            labels = set()
            for cached, plain in pairs:
                got, expected = await cached.outcome(), await plain.outcome()
                assert got == expected or (cached.is_hasty and got[0] in (503, 504))
                labels.add(cached.label if got[0] == 200 else got[0])
            assert labels >= {"hit", "partial", "miss", 400, 500}

    asyncio.run(run())
