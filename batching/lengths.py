"""Chooses which length classes share a call, for a model that pads every row to the longest."""

from __future__ import annotations

from math import inf

from .curve import Curve
from .waiting import Lane

# Of a call's fixed cost. Less than all of it, because a lane that is left behind gains rows while it waits.
WORTH_PADDING = 0.5
FIRST_ALLOWANCE = 1024  # The padding that is taken to cost as much as a call, until timings tell.


def cheapest_lanes(lanes: list[Lane], curve: Curve) -> list[Lane]:
    """Splits the lanes by length into the calls that cost least in all, and gives the first lane's call."""
    allowance: float = FIRST_ALLOWANCE
    if curve.per_unit or curve.reach:
        allowance = WORTH_PADDING * max(curve.per_call, curve.resolution) / (curve.per_unit or 1e-18)
    ranked = sorted(lanes, key=lambda lane: lane.longest)
    # For the shortest `stop` lanes: their least cost, and where the last of their calls then starts.
    least, starts = [0.0], [0]
    for stop, top in enumerate(ranked, 1):
        padding, best, best_start = 0, inf, 0
        for start in range(stop - 1, -1, -1):
            added = ranked[start].rows * (top.longest - ranked[start].longest)
            if added > allowance:
                break
            padding += added
            if least[start] + padding < best:
                best, best_start = least[start] + padding, start
        least.append(best + allowance)
        starts.append(best_start)
    first, stop = ranked.index(lanes[0]), len(ranked)
    while starts[stop] > first:
        stop = starts[stop]
    chosen = set(ranked[starts[stop] : stop])
    return [lane for lane in lanes if lane in chosen]
