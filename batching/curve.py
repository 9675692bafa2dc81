"""Learns how long a call takes for its amount of work, and where more work stops paying."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from math import inf, log2
from statistics import median_low

BINS_PER_DOUBLING = 4
SOLID = 3  # Samples after which a bin is believed.
KNEE = 1.15  # The largest calls are this much dearer per unit than the best: stop at the best.
AMORTIZED = 24  # Work that takes this many times the fixed cost gains little from growing.
LEAST_OVERHEAD = 5e-5  # What a call costs the front, even if the fit finds nothing.
DRIFT = 1.3  # A call this far from others of its size is a surprise.
MISFIT = 2.0  # A call this far from the fitted line is a surprise even at a new size.
APART = 1.9  # The least ratio of two sizes that gives a slope.
DRIFT_RUN = 6  # Surprises in a row that mean the model's speed has changed.
NOTICEABLE = 1e-3  # Seconds. Calls are not made smaller to save less than this.
PAUSE = 0.02  # What a busy machine may add to any call. A few timings cannot tell that from the model's cost.
ENOUGH_TIMED = 32 * PAUSE  # Seconds of calls after which they can. A call counts for a pause at most.
FORGET_AFTER = 1024  # Calls. Sizes beyond the knee are then tried again.


def fit_line(points: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """Intercept and slope, neither negative, with the least relative error over (work, seconds, weight)."""
    total = sum_x = sum_y = sum_xx = sum_xy = 0.0
    for x, y, weight in points:
        weight /= y * y
        total += weight
        sum_x += weight * x
        sum_y += weight * y
        sum_xx += weight * x * x
        sum_xy += weight * x * y
    spread = total * sum_xx - sum_x * sum_x
    slope = (total * sum_xy - sum_x * sum_y) / spread if spread > 1e-9 * total * sum_xx else 0.0
    if slope <= 0:
        return sum_y / total, 0.0
    intercept = (sum_y - slope * sum_x) / total
    return (intercept, slope) if intercept > 0 else (0.0, sum_xy / sum_xx)


class _Bin:
    """Recent calls of about one size. Medians shrug off a slow first call or a pause."""

    __slots__ = ("guessed", "rate", "rates", "seen", "work", "works")

    def __init__(self) -> None:
        self.works: deque[float] = deque(maxlen=15)
        self.rates: deque[float] = deque(maxlen=15)  # Seconds per unit of work.
        self.work = self.rate = 0.0
        self.seen = 0
        self.guessed = False  # Rescaled, and not timed since.

    def summarize(self) -> None:
        self.work, self.rate = median_low(self.works), median_low(self.rates)

    def restart(self, rate: float, *, guessed: bool) -> None:
        self.guessed = guessed
        count = 1 if guessed else min(len(self.rates), SOLID)
        self.rates.clear()
        self.rates.extend([rate] * count)
        self.rate = rate


class Curve:
    def __init__(self) -> None:
        self.per_call = 0.0
        self.per_unit = 0.0
        self.margin = 1.0  # Nearly all calls end within this multiple of their prediction.
        self.largest_known = 0.0  # The most work in a solid bin.
        self.ceiling = inf  # The work beyond which calls are known not to pay.
        self._bins: dict[int, _Bin] = {}
        self._errors: deque[float] = deque(maxlen=64)
        self._surprises: list[float] = []
        self._calls = self._fitted_at = 0
        self._timed_seconds = self._unfitted_seconds = 0.0

    def predict(self, work: float) -> float:
        return self.per_call + self.per_unit * work

    @property
    def resolution(self) -> float:
        """The least saving, in seconds, that is worth a smaller call and can be believed."""
        return NOTICEABLE if self._timed_seconds >= ENOUGH_TIMED else PAUSE

    def is_solid(self, work: float) -> bool:
        found = self._bins.get(round(BINS_PER_DOUBLING * log2(work)))
        return found is not None and len(found.rates) >= SOLID

    def points(self) -> list[tuple[float, float]]:
        return [(b.work, b.work * b.rate) for _, b in sorted(self._bins.items())]

    def add(self, work: float, seconds: float) -> bool:
        """Record a call. True if the fit was renewed."""
        seconds = max(seconds, 1e-6)
        self._calls += 1
        self._unfitted_seconds += seconds
        self._timed_seconds += min(seconds, PAUSE)
        index = round(BINS_PER_DOUBLING * log2(work))
        found = self._bins.get(index)
        if found is None or found.guessed:
            found = self._bins[index] = _Bin()
        young = len(found.rates) < SOLID
        surprise = 1.0 if young else seconds / (work * found.rate)
        if self.largest_known and work <= 1.25 * self.ceiling:
            self._errors.append(error := seconds / self.predict(work))
            # A changed speed changes the sizes in use, and new sizes have no past to differ from.
            if work <= self.largest_known and not 1 / MISFIT < error < MISFIT:
                surprise = error
        found.works.append(work)
        found.rates.append(seconds / work)
        found.seen = self._calls
        drifted = (not young or surprise != 1) and self._follow_drift(surprise)
        # Fitting takes tens of microseconds, so a quick model is refitted less often.
        due = self._unfitted_seconds > 0.05 or self._calls - self._fitted_at >= 64
        if young or drifted or (due and not self._surprises):
            self._refit()
            return True
        return False

    def _follow_drift(self, surprise: float) -> bool:
        """When the model's speed changes, sizes that are not in use are guessed to change with it."""
        run = self._surprises
        if 1 / DRIFT < surprise < DRIFT or (run and (run[0] > 1) != (surprise > 1)):
            run.clear()
            return False
        run.append(surprise)
        if len(run) < DRIFT_RUN:
            return False
        factor = median_low(run)
        for b in self._bins.values():
            in_use = b.seen > self._calls - DRIFT_RUN
            b.restart(b.rates[-1] if in_use else b.rate * factor, guessed=not in_use)
        run.clear()
        self._errors.clear()
        return True

    def _refit(self) -> None:
        for index, b in list(self._bins.items()):
            if b.seen > self._fitted_at:
                b.summarize()
            elif b.work > 1.5 * self.ceiling and self._calls - b.seen > FORGET_AFTER:
                del self._bins[index]
        self._fitted_at, self._unfitted_seconds = self._calls, 0.0
        bins = [b for _, b in sorted(self._bins.items())]
        solid = [b for b in bins if len(b.rates) >= SOLID]
        # A slope means something only between sizes that are well apart.
        sloped = bool(solid) and solid[-1].work >= APART * solid[0].work
        if sloped:  # The curve's shape may have changed with its speed.
            self._bins = {index: b for index, b in self._bins.items() if not b.guessed}
            bins = [b for b in bins if not b.guessed]
        self.largest_known, self.ceiling = 0.0, inf
        if solid:
            self.largest_known = solid[-1].work
            longest = [b.work * b.rate for b in solid[-2:]]
            if len(longest) == 2 and longest[1] > PAUSE and longest[0] > PAUSE / 4:  # More than pauses.
                self._timed_seconds = ENOUGH_TIMED
            best = min(solid, key=lambda b: b.rate)
            if solid[-1].rate > KNEE * best.rate:
                self.ceiling = best.work
        self.per_call, self.per_unit = fit_line(
            [(b.work, b.work * b.rate, len(b.rates)) for b in bins if b.work <= 1.25 * self.ceiling]
        )
        if self.per_unit and sloped:
            overhead = max(self.per_call, LEAST_OVERHEAD)
            self.ceiling = min(self.ceiling, AMORTIZED * overhead / self.per_unit)
        errors = sorted(self._errors)
        self.margin = min(max(errors[(len(errors) - 1) * 9 // 10], 1.0), 2.0) if errors else 1.0
