"""Chooses which length classes share a call, for a model that pads every row to the longest."""

from __future__ import annotations

from .cost import NOTICEABLE
from .curve import Curve
from .waiting import Lane

# Of a call's fixed cost. Less than all of it, because a lane that is left behind gains rows while it waits.
WORTH_PADDING = 0.3
FREE_PADDING = 4096  # Before the cost is known, this much is allowed, or as much as the real length.


def cheapest_lanes(lanes: list[Lane], curve: Curve, max_rows: int, max_padded: float) -> list[Lane]:
    """The first lane, so that none starves, and those whose padding costs less than a call of their own."""
    chosen, others = lanes[:1], lanes[1:]
    rows, longest = lanes[0].rows, lanes[0].longest
    real = rows * longest
    allowance = WORTH_PADDING * max(curve.per_call, NOTICEABLE) / (curve.per_unit or 1e-18)

    def padding(lane: Lane) -> int:
        gap = longest - lane.longest
        return lane.rows * gap if gap >= 0 else rows * -gap

    while others and rows < max_rows:
        lane = min(others, key=padding)
        others.remove(lane)
        added = lane.rows * lane.longest
        if padding(lane) > (allowance if curve.reach else max(FREE_PADDING, real + added)):
            break
        if (rows + 1) * max(longest, lane.longest) <= max_padded:
            chosen.append(lane)
            real += added
            rows, longest = rows + lane.rows, max(longest, lane.longest)
    return chosen
