"""What a model's calls cost: by rows, by total length or by padded size, whichever fits its timings."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from enum import IntEnum
from math import inf, log

from .curve import NOTICEABLE, PAUSE, Curve, fit_line

FIRST_ROWS = 32  # Allowed before anything is known.
ENOUGH_MIXED = 4
KEYS_KEPT = 256
CLEARLY_CHEAPER = 0.6
FAR_CHEAPER = 1 / 3
MOST_SKIPPED = 32  # Calls in a row of keys whose cost is far from the curve's.
BUSY_KEY_GAP = 8  # Calls. A far dearer key takes the curve over if two of its calls are this close.

Size = tuple[int, int, int]  # A call's work by each Measure.
Timed = tuple[Size, float]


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
        self._samples: dict[tuple[int, int, bool], deque[Timed]] = {}
        self._last_calls: dict[Hashable, Timed] = {}  # By key, the least recent first.
        self._reference: Timed | None = None  # The last call that the curve was to learn from.
        self._reference_key: Hashable = None
        self._skipped, self._since_dearer = 0, BUSY_KEY_GAP

    @property
    def trusted(self) -> bool:
        """Whether predictions are good enough to refuse a request on."""
        return self.curve.largest_known > 0 and not self.streams

    def of_rows(self, rows: float) -> float:
        curve = self.curve
        return curve.per_call + curve.per_unit * self.row_work * rows

    def of_size(self, size: Size) -> float:
        return self.curve.predict(size[self.measure])

    def timed(self, key: Hashable, size: Size, seconds: float) -> bool:
        """Note a key's latest call. Returns whether the curve should learn from it."""
        last_calls, call = self._last_calls, (size, seconds)
        if last_calls.pop(key, None) is None and len(last_calls) >= KEYS_KEPT:
            del last_calls[next(iter(last_calls))]
        last_calls[key] = call
        self._since_dearer += 1
        if key != self._reference_key and self._reference and not self._fits_in(self._reference, call):
            self._skipped += 1
            return False
        self._reference_key, self._reference, self._skipped = key, call, 0
        return True

    def _fits_in(self, reference: Timed, call: Timed) -> bool:
        """The curve follows the dearest busy key: a cheap key's small calls would pass for its best size."""
        if self._skipped >= MOST_SKIPPED:
            return True
        if not self._is_far_cheaper(reference, call):
            return not self._is_far_cheaper(call, reference)
        busy, self._since_dearer = self._since_dearer <= BUSY_KEY_GAP, 0
        if busy:
            self._samples.clear()
            self._start_over()
        return busy

    def _is_far_cheaper(self, call: Timed, other: Timed) -> bool:
        at_least = other[1] * min(1.0, call[0][self.measure] / other[0][self.measure])
        return other[1] > PAUSE and call[1] < FAR_CHEAPER * at_least

    def _start_over(self) -> None:
        self.curve = Curve()
        self._rows = self._work = 0.0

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
        return curve.ceiling * max(1.0, curve.resolution / curve.predict(curve.ceiling))

    def learn(self, size: Size, seconds: float) -> None:
        rows, total, padded = size
        self._calls += 1
        if padded > rows:
            mixed = padded > 1.5 * total
            self.mixed_calls += mixed
            if mixed and self.measure is Measure.PADDED and self.trusted:
                expected = self.curve.predict(padded)
                if min(seconds, expected) > 2 * self.curve.predict(total):
                    self.mixed_calls += ENOUGH_MIXED  # The padding was plainly paid for: no more trials.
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
        self.measure = best
        self._start_over()
        for kept in self._samples.values():
            for size, seconds in kept:
                self._add(size, seconds)
        return True


def _misfit(samples: list[Timed], measure: Measure) -> float:
    fixed, slope = fit_line([(size[measure], seconds, 1.0) for size, seconds in samples])
    errors = [abs(log(seconds / (fixed + slope * size[measure]))) for size, seconds in samples]
    return sum(errors) / len(errors)
