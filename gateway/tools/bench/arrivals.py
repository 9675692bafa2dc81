"""When the requests of an open loop are due."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from .results import Load


def schedule(load: Load, seed: int = 0) -> Iterator[float]:
    """Seconds from the start, in order. The seed is fixed so that every server meets the same arrivals."""
    assert load.rate is not None
    first = load.rate
    slope = 0.0 if load.end_rate is None else (load.end_rate - first) / load.duration_s
    expected = first * load.duration_s + slope * load.duration_s**2 / 2
    for count in _at_unit_rate(load, random.Random(seed)):
        if count >= expected:
            return
        # The time by which `count` requests are expected: the root of first * t + slope * t * t / 2.
        yield 2 * count / (first + math.sqrt(max(first * first + 2 * slope * count, 0))) if count else 0.0


def expected_after(load: Load, at_s: float) -> int:
    """About how many requests are due from then to the end."""
    assert load.rate is not None
    last = load.rate if load.end_rate is None else load.end_rate
    rate = load.rate + (last - load.rate) * at_s / load.duration_s
    return math.ceil((rate + last) / 2 * (load.duration_s - at_s))


def _at_unit_rate(load: Load, chance: random.Random) -> Iterator[float]:
    if load.arrivals == "poisson":
        return itertools.accumulate((chance.expovariate(1) for _ in itertools.count()), initial=0.0)
    size = load.burst_size or 1
    return (float(number - number % size) for number in itertools.count())
