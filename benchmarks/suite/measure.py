"""Measures one server on one workload: start it, check its answers under load, time it, stop it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import uvloop

from carpool.bench.channel import Flight
from carpool.bench.generator import allow_connections, ask, generate
from carpool.bench.http import HttpChannel
from carpool.bench.results import Load, Run

from . import cache, wire, wrk
from .processes import Running, serving
from .rivals import SERVERS
from .workloads import WORKLOADS, Workload

PATIENCE_S = 60
WARM_UP_S = 1.0
MOST_CONNECTIONS = 8000
# Models this slow would spend many seconds working off a warm-up on all connections.
GENTLE_WARM_UP = {"minilm": 64, "resnet": 16}


class NotServing(Exception):
    pass


class Marker:
    """Judges replies against answers computed with no server."""

    def __init__(self, form: str, answers: Sequence[list[float] | None], tolerance: float) -> None:
        self._form, self._answers, self._tolerance = form, answers, tolerance
        self.bad_turned_away = 0

    def __call__(self, flight: Flight) -> bool:
        expected = self._answers[flight.index]
        if expected is None:
            self.bad_turned_away += flight.status >= 400
            return False
        if flight.status != 200:
            return False
        try:
            got = wire.decode(self._form, flight.body)
            if got == expected:
                return True
            return len(got) == len(expected) and np.allclose(got, expected, self._tolerance, self._tolerance)
        except (msgspec.DecodeError, LookupError, TypeError, ValueError):
            return False


def measure(
    server: str, name: str, loads: Sequence[int], seconds: int, overrides: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """One record for each load."""
    workload, form = WORKLOADS[name], SERVERS[server].wire
    settings = {**workload.settings, **SERVERS[server].settings_for(name), **overrides}
    items, answers = cache.samples(workload.model)
    requests = [wire.encode(form, workload.model, item) for item in items]
    headers = {"x-timeout-ms": str(workload.deadline_ms)} if workload.deadline_ms else {}
    marker = Marker(form, answers, workload.tolerance)
    allow_connections(max(MOST_CONNECTIONS, *loads))  # Before the server starts, which inherits the limit.
    began = time.monotonic()
    with serving(server, workload.model, settings) as running:
        url = f"http://127.0.0.1:{running.port}{wire.path(form)}"
        probe, channel = HttpChannel(url, requests[:1], {}), HttpChannel(url, requests, headers)
        uvloop.run(_until_answering(probe, marker, running))
        ready_s = round(time.monotonic() - began, 2)
        for level in loads:
            warm_up = uvloop.run(generate(channel, marker, _warm_up(workload, level)))
            if workload.wrk:
                figures = wrk.measure(url, channel.requests, level, seconds)
            else:
                marker.bad_turned_away = 0
                run = uvloop.run(generate(channel, marker, _load(workload, level, seconds)))
                figures = _figures(run, marker.bad_turned_away)
            figures["wrong"] = figures.get("wrong", 0) + warm_up.counts.wrong
            cell = {"server": server, "workload": name, "load": level, "settings": settings}
            yield {**cell, **figures, "ready_s": ready_s, "memory_mb": running.memory_mb()}
            if level != loads[-1]:
                uvloop.run(_until_answering(probe, marker, running))  # It has worked off its queue.


def _load(workload: Workload, level: int, seconds: float) -> Load:
    if workload.deadline_ms is None:
        return Load(duration_s=seconds, connections=level, deadline_ms=PATIENCE_S * 1000)
    return Load(
        duration_s=seconds,
        connections=allow_connections(MOST_CONNECTIONS),
        deadline_ms=workload.deadline_ms,
        rate=level,
        arrivals="poisson",
    )


def _warm_up(workload: Workload, level: int) -> Load:
    connections = 32 if workload.deadline_ms else min(level, GENTLE_WARM_UP.get(workload.model, level))
    return Load(duration_s=WARM_UP_S, connections=connections, deadline_ms=10_000)


def _figures(run: Run, bad_turned_away: int) -> dict[str, Any]:
    """Bad requests that got an error are left out: errors are what good requests suffered."""
    counts = run.counts
    return {
        "rps": run.throughput,
        "p50_ms": run.percentile("50"),
        "p99_ms": run.percentile("99"),
        "requests": counts.total - bad_turned_away,
        "errors": counts.refused + counts.failed + counts.late - bad_turned_away,
        "late": counts.late,
        "wrong": counts.wrong,
        "generator_limit": run.generator.limit,
    }


async def _until_answering(probe: HttpChannel, marker: Marker, running: Running) -> None:
    give_up = time.monotonic() + PATIENCE_S
    try:
        while not marker(flight := await ask(probe, 0, PATIENCE_S)):
            if flight.status == 200:
                raise NotServing(f"wrong answer ({flight.describe()})")
            if running.process.poll() is not None or time.monotonic() > give_up:
                raise NotServing(f"{flight.describe()}; see {running.log}")
            await asyncio.sleep(0.02)
    finally:
        await probe.close()
