"""What a model's calls cost: by rows, by total length or by padded size, whichever fits its timings."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from enum import IntEnum
from math import inf, log

from .curve import Curve, fit_line

FIRST_ROWS = 32  # Allowed before anything is known.
NOTICEABLE = 1e-3  # Seconds. Calls are not made smaller to save less than this.
ENOUGH_MIXED = 4
KEYS_KEPT = 256
CLEARLY_CHEAPER = 0.6

Size = tuple[int, int, int]  # A call's work by each Measure.


class Measure(IntEnum):
    ROWS = 0
    TOTAL = 1
    PADDED = 2


class Cost:
    def __init__(self) -> None:
        self.curve = Curve()
        # Until timings say otherwise: taking a padding model for one that does not pad costs the most.
        self.measure = Measure.PADDED
        self.row_work = 1.0  # Of the average recent row.
        self.pads = True  # Whether grouping by length may save time worth having.
        self.streams = False  # A stream lasts as long as its output, which its input does not tell.
        self.mixed_calls = 0  # Calls in which padded size and total length differed clearly.
        self._rows = self._work = 0.0
        self._calls = 0
        self._samples: dict[tuple[int, int, bool], deque[tuple[Size, float]]] = {}
        self._last_calls: dict[Hashable, tuple[Size, float]] = {}  # By key, the least recent first.

    @property
    def trusted(self) -> bool:
        """Whether predictions are good enough to refuse a request on."""
        return self.curve.reach > 0 and not self.streams

    def of_rows(self, rows: float) -> float:
        curve = self.curve
        return curve.per_call + curve.per_unit * self.row_work * rows

    def of_size(self, size: Size) -> float:
        return self.curve.predict(size[self.measure])

    def timed(self, key: Hashable, size: Size, seconds: float) -> None:
        last_calls = self._last_calls
        if last_calls.pop(key, None) is None and len(last_calls) >= KEYS_KEPT:
            del last_calls[next(iter(last_calls))]
        last_calls[key] = size, seconds

    def knows(self, key: Hashable) -> bool:
        return key in self._last_calls

    def discount(self, key: Hashable) -> float:
        """Below 1 for a key whose calls are much quicker than the curve, which all keys share."""
        last_call = self._last_calls.get(key)
        if last_call is None or not self.trusted:
            return 1.0
        ratio = last_call[1] / self.of_size(last_call[0])
        return ratio if ratio < CLEARLY_CHEAPER else 1.0

    def ceiling(self) -> float:
        """The work beyond which calls are known not to pay."""
        curve = self.curve
        if self.streams or curve.ceiling == inf:
            return inf
        return curve.ceiling * max(1.0, NOTICEABLE / curve.predict(curve.ceiling))

    def learn(self, size: Size, seconds: float) -> None:
        rows, total, padded = size
        self._calls += 1
        if padded > rows:
            mixed = padded > 1.5 * total
            self.mixed_calls += mixed
            if mixed and self.measure is Measure.PADDED and self.trusted:
                expected = self.curve.predict(padded)
                if min(seconds, expected) > 2 * self.curve.predict(total):
                    self.mixed_calls += ENOUGH_MIXED  # The padding was plainly paid for.
            # Kept by shape, so that a steady load cannot push out the calls that tell measures apart.
            shape = (rows.bit_length(), (padded // rows).bit_length(), mixed)
            self._samples.setdefault(shape, deque(maxlen=3)).append((size, max(seconds, 1e-6)))
            due = self._calls < 64 or self._calls % 256 == 0 or (mixed and self.mixed_calls <= ENOUGH_MIXED)
            if due and self._choose_measure():
                return
        self._add(size, seconds)

    def _add(self, size: Size, seconds: float) -> None:
        work = size[self.measure]
        self._rows = 0.9 * self._rows + size[0]
        self._work = 0.9 * self._work + work
        self.row_work = self._work / self._rows
        if self.curve.add(work, seconds):
            matters = self.curve.per_unit * self.row_work * FIRST_ROWS > NOTICEABLE / 4
            self.pads = (
                self.measure is Measure.PADDED and bool(self._samples) and (matters or not self.trusted)
            )

    def _choose_measure(self) -> bool:
        """Change to a measure that fits clearly better, and learn its curve from the kept calls."""
        # The quickest of each shape: a call is often slowed by something else, and never sped up.
        typical = [min(kept, key=lambda s: s[1] / s[0][self.measure]) for kept in self._samples.values()]
        if len(typical) < 3:
            return False
        misfits = [_misfit(typical, measure) for measure in Measure]
        best = Measure(misfits.index(min(misfits)))
        if misfits[best] > 0.85 * misfits[self.measure] - 0.005:
            return False
        self.measure, self.curve = best, Curve()
        self._rows = self._work = 0.0
        for kept in self._samples.values():
            for size, seconds in kept:
                self._add(size, seconds)
        return True


def _misfit(samples: list[tuple[Size, float]], measure: Measure) -> float:
    fixed, slope = fit_line([(size[measure], seconds, 1.0) for size, seconds in samples])
    return sum(abs(log(seconds / (fixed + slope * size[measure]))) for size, seconds in samples) / len(
        samples
    )
