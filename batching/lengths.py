"""Chooses which length classes share a call, for a model that pads every row to the longest."""

from __future__ import annotations

from .cost import NOTICEABLE
from .curve import Curve
from .waiting import Lane


def cheapest_lanes(lanes: list[Lane], curve: Curve, max_rows: int, max_padded: float) -> list[Lane]:
    """The first lane, so that none starves, and the neighbours that give the most real length a second."""
    first = lanes[0]
    others = sorted(lanes[1:], key=lambda lane: -lane.longest)
    per_call = max(curve.per_call, NOTICEABLE)
    best, best_speed = [first], 0.0
    # Each longer lane is tried as the longest in the call, and then none is.
    for skipped in range(sum(lane.longest > first.longest for lane in others) + 1):
        chosen = [first, *others[skipped:]]
        rows = real = longest = 0
        for used, lane in enumerate(chosen, 1):
            longest = max(longest, lane.longest, 1)
            room = min(max_rows, max(1, int(max_padded / longest))) - rows
            if room <= 0:
                break
            taken = min(room, lane.rows)
            rows += taken
            real += taken * max(lane.longest, 1)
            speed = real / (per_call + curve.per_unit * rows * longest)
            if speed > best_speed:
                best, best_speed = chosen[:used], speed
    return best
