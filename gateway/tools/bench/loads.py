"""The loads that the command line asks for."""

from __future__ import annotations

import math

from .generator import allow_connections
from .results import BenchError, Load
from .search import MAX_RATE

CLOSED_LOOP_CONNECTIONS = (1, 8, 64, 256)
OPEN_LOOP_CONNECTIONS = 4096
MAX_CONNECTIONS = 60_000


def choose_loads(
    *,
    connections: str | None,
    rate: str | None,
    arrivals: str | None,
    burst_size: int | None,
    searching: bool,
    duration_s: float,
    deadline_ms: float,
) -> list[Load]:
    levels = [] if connections is None else [_connections(word) for word in connections.split(",")]
    if rate is None and not searching:
        if arrivals or burst_size:
            raise BenchError("--arrivals and --burst-size shape an open loop: add --rate or --aim-p99-ms")
        return [
            Load(duration_s=duration_s, connections=level, deadline_ms=deadline_ms)
            for level in levels or CLOSED_LOOP_CONNECTIONS
        ]
    if rate is not None and searching:
        raise BenchError("--aim-p99-ms searches for the rate, so leave out --rate")
    if arrivals and burst_size:
        raise BenchError("bursts come at even intervals, so give --arrivals or --burst-size, not both")
    if len(levels) > 1:
        raise BenchError("in an open loop, --connections is one number: the most that may be open")
    return [
        Load(
            duration_s=duration_s,
            connections=levels[0] if levels else allow_connections(OPEN_LOOP_CONNECTIONS),
            deadline_ms=deadline_ms,
            rate=first,
            end_rate=last,
            arrivals="bursts" if burst_size else arrivals or "poisson",
            burst_size=burst_size,
        )
        for first, last in map(_rates, ("1" if rate is None else rate).split(","))
    ]


def _connections(word: str) -> int:
    if not word.strip().isdecimal() or not 1 <= float(word) <= MAX_CONNECTIONS:
        raise BenchError(
            f"--connections takes numbers from 1 to {MAX_CONNECTIONS:,}, as in 1,64; got {word!r}"
        )
    return int(word)


def _rates(word: str) -> tuple[float, float | None]:
    try:
        rates = [float(part) for part in word.split(":")]
    except ValueError:
        rates = [math.nan]
    if len(rates) > 2 or not any(rates) or not all(0 <= rate <= MAX_RATE for rate in rates):
        raise BenchError(
            f"--rate takes rates up to {MAX_RATE:,}, as in 500, 100,200 or the ramp 0:500; got {word!r}"
        )
    return rates[0], rates[1] if len(rates) > 1 else None
