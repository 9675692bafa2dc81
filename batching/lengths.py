"""Chooses which length classes share a call, for a model that pads every row to the longest."""

from __future__ import annotations

from math import inf

from .curve import Curve
from .waiting import Bucket

# Of a call's fixed cost. Less than all of it, because a bucket that is left behind gains rows while it waits.
WORTH_PADDING = 0.5
FIRST_ALLOWANCE = 1024  # The padding that is taken to cost as much as a call, until timings tell.


def padding_allowance(curve: Curve) -> float:
    if not (curve.per_unit or curve.largest_known):
        return FIRST_ALLOWANCE
    return WORTH_PADDING * max(curve.per_call, curve.resolution) / (curve.per_unit or 1e-18)


def cheapest_buckets(buckets: list[Bucket], curve: Curve) -> list[Bucket]:
    """Group the buckets by length into the cheapest calls, and return the group of the first bucket."""
    allowance = padding_allowance(curve)
    ranked = sorted(buckets, key=lambda bucket: bucket.longest)
    # For the shortest `stop` buckets: their least cost, and where the last of their calls then starts.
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
    first, stop = ranked.index(buckets[0]), len(ranked)
    while starts[stop] > first:
        stop = starts[stop]
    chosen = set(ranked[starts[stop] : stop])
    return [bucket for bucket in buckets if bucket in chosen]
