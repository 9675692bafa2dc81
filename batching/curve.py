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
SHOCK = 4.0  # Two calls in a row this far from the line mean that nothing learned still holds.
NOTICEABLE = 1e-3  # Seconds. Calls are not made smaller to save less than this.
PAUSE = 0.02  # What a busy machine may add to any call. A few timings cannot tell that from the model's cost.
LONG = 5 * PAUSE  # No pause explains this much, twice in a row.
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


def _index(work: float) -> int:
    return round(BINS_PER_DOUBLING * log2(work))


class _Bin:
    """Recent calls of about one size. Medians shrug off a slow first call or a pause."""

    __slots__ = ("guessed", "rate", "rates", "seen", "work", "works")

    def __init__(self) -> None:
        self.works: deque[float] = deque(maxlen=15)
        self.rates: deque[float] = deque(maxlen=15)  # Seconds per unit of work.
        self.work = self.rate = 0.0
        self.seen = 0
        self.guessed = False  # Rescaled, and not timed since.

    @classmethod
    def of(cls, work: float, seconds: float, seen: int, *, guessed: bool) -> _Bin:
        made = cls()
        made.works.append(work)
        made.rates.extend([seconds / work] * (1 if guessed else SOLID))
        made.seen, made.guessed = seen, guessed
        return made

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
        self.largest_timed = (1.0, 1e-6)  # Work and seconds, solid or not.
        self.best_rate = 0.0  # The least seconds for a unit of work.
        self.slowdown = 1.0  # Of the last call, if it was a shock.
        self.calls = 0
        self._shock, self._worst_rate = 1.0, inf
        self._bins: dict[int, _Bin] = {}
        self._errors: deque[float] = deque(maxlen=64)
        self._surprises: list[float] = []
        self._fitted_at = 0
        self._timed_seconds = self._unfitted_seconds = 0.0

    def predict(self, work: float) -> float:
        return self.per_call + self.per_unit * work

    @property
    def resolution(self) -> float:
        """The least saving, in seconds, that is worth a smaller call and can be believed."""
        return NOTICEABLE if self._timed_seconds >= ENOUGH_TIMED else PAUSE

    @property
    def knows_slope(self) -> bool:
        """Whether the cost of a row has shown in calls by more than a pause could."""
        shown = self.per_unit * self.largest_timed[0]
        return shown > max(self.resolution, self.per_call / 4)

    def is_solid(self, work: float) -> bool:
        found = self._bins.get(_index(work))
        return found is not None and len(found.rates) >= SOLID

    def points(self) -> list[tuple[float, float]]:
        return [(b.work, b.work * b.rate) for _, b in sorted(self._bins.items())]

    def add(self, work: float, seconds: float) -> bool:
        """Record a call. True if the fit was renewed."""
        seconds = max(seconds, 1e-6)
        self.calls += 1
        self._unfitted_seconds += seconds
        self._timed_seconds += min(seconds, PAUSE)
        if self._follow_shock(work, seconds):
            self._refit()
            return True
        index = _index(work)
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
        found.seen = self.calls
        drifted = (not young or surprise != 1) and self._follow_drift(surprise)
        # Fitting takes tens of microseconds, so a quick model is refitted less often.
        due = self._unfitted_seconds > 0.05 or self.calls - self._fitted_at >= 64
        if young or drifted or (due and not self._surprises):
            self._refit()
            return True
        return False

    def _follow_shock(self, work: float, seconds: float) -> bool:
        """Start again from this call. It is guessed that the rows' cost has changed, not the fixed cost."""
        if not self.largest_known:
            return False
        expected, before = self.predict(work), self._shock
        shock = seconds / expected
        # At a size never tried it may be a knee, unless it is far worse than not batching at all.
        is_explained = (
            before == 1 and work > 1.25 * self.largest_known and seconds < 2 * work * self._worst_rate
        )
        if 1 / SHOCK < shock < SHOCK or is_explained or abs(seconds - expected) <= LONG:
            shock = 1.0
        self._shock, self.slowdown = shock, max(shock, 1.0)
        if shock == 1 or before == 1 or (shock > 1) != (before > 1):
            return False
        fixed, least = min(self.per_call, seconds / 2), min(b.work for b in self._bins.values())
        self._bins = {_index(work): _Bin.of(work, seconds, self.calls, guessed=False)}
        if work >= APART * least:
            guess = fixed + (seconds - fixed) * least / work
            self._bins[_index(least)] = _Bin.of(least, guess, self.calls, guessed=True)
        self._shock = self.slowdown = 1.0
        self._surprises.clear()
        self._errors.clear()
        return True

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
            in_use = b.seen > self.calls - DRIFT_RUN
            b.restart(b.rates[-1] if in_use else b.rate * factor, guessed=not in_use)
        run.clear()
        self._errors.clear()
        return True

    def _refit(self) -> None:
        for index, b in list(self._bins.items()):
            if b.seen > self._fitted_at:
                b.summarize()
            elif b.work > 1.5 * self.ceiling and self.calls - b.seen > FORGET_AFTER:
                del self._bins[index]
        self._fitted_at, self._unfitted_seconds = self.calls, 0.0
        bins = [b for _, b in sorted(self._bins.items())]
        solid = [b for b in bins if len(b.rates) >= SOLID]
        # A slope means something only between sizes that are well apart.
        sloped = bool(solid) and solid[-1].work >= APART * solid[0].work
        if sloped:  # The curve's shape may have changed with its speed.
            self._bins = {index: b for index, b in self._bins.items() if not b.guessed}
            bins = [b for b in bins if not b.guessed]
        self.largest_timed = bins[-1].work, bins[-1].work * bins[-1].rate
        self.best_rate, self._worst_rate = min(b.rate for b in bins), max(b.rate for b in bins)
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
