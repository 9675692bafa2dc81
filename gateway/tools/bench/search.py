"""The search for the highest rate that meets a latency aim."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable

from .results import Run

MAX_RATE = 1_000_000
MAX_TRIES = 10
CLOSE_ENOUGH = 1.06
FEWEST_REQUESTS = 10
ERRORS_ALLOWED_PERCENT = 0.1
GROWTH_ALLOWED = 0.04


def meets(run: Run, aim_p99_ms: float) -> bool:
    p99 = run.percentile("99")
    if (
        p99 is None
        or p99 > aim_p99_ms
        or run.counts.wrong
        or run.fell_short
        or run.counts.error_percent > ERRORS_ALLOWED_PERCENT
    ):
        return False
    # A short run can stay under a generous aim while its queue grows, and that rate would not last.
    medians = [moment.p50_ms for moment in run.timeline if moment.p50_ms is not None]
    return not medians or medians[-1] - medians[0] <= GROWTH_ALLOWED * run.load.duration_s * 1000


async def highest_rate(
    try_rate: Callable[[float], Awaitable[Run]], guess: float, aim_p99_ms: float
) -> float | None:
    """Doubles or halves until one rate meets the aim and another misses it, then narrows the gap."""
    met, missed, rate = 0.0, math.inf, guess
    for _ in range(MAX_TRIES):
        rate = min(float(f"{rate:.3g}"), MAX_RATE)
        run = await try_rate(rate)
        if meets(run, aim_p99_ms):
            met = rate
        else:
            missed = rate
        if missed <= met * CLOSE_ENOUGH or met == MAX_RATE:
            break
        if not met and rate * run.load.duration_s < 2 * FEWEST_REQUESTS:
            break
        rate = missed / 2 if not met else met * 2 if missed == math.inf else math.sqrt(met * missed)
    return met or None
