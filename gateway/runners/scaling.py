"""When a model gains or loses workers. Pure: it is given the time."""

from __future__ import annotations

from msgspec import Struct

DELAY = 0.05  # A longer wait than this calls for more workers, unless the model has a latency target.
GROW_AFTER = 1.0
SHRINK_AFTER = 30.0
SPARE_LOAD = 0.6  # A worker may go if the rest would be busy for no more than this share of the time.


class LoadReading(Struct, frozen=True, kw_only=True):
    size: int  # Workers, with those that are still starting.
    up: int
    busy: int
    queued: int
    queue_delay: float  # Recent wait of a call's oldest request.
    last_call: float | None = None  # When one last ended.


class Scaler:
    def __init__(self, least: int, most: int, target_latency: float | None) -> None:
        self._least, self._most = least, most
        self._delay = DELAY if target_latency is None else target_latency / 2
        self._full_since: float | None = None
        self._late_since: float | None = None
        self._calm_since: float | None = None
        self._readings = self._busy = 0

    def wanted(self, now: float, reading: LoadReading) -> int:
        """How many workers there should be. Readings must come at an even pace."""
        size = reading.size
        if not self._is_late(now, reading):
            self._late_since = None
            return size - 1 if self._has_spare(now, reading) and size > self._least else size
        self._calm_since = None
        if self._late_since is None or reading.up < size:  # First see what the last ones achieve.
            self._late_since = now
        if now - self._late_since < GROW_AFTER:
            return size
        self._late_since = None
        return min(self._most, size + max(1, size // 2))

    def _is_late(self, now: float, reading: LoadReading) -> bool:
        # With a worker free, requests wait by choice or for their sequence, and another would not help.
        if not reading.queued or reading.busy < reading.up:
            self._full_since = None
            return False
        if self._full_since is None:
            self._full_since = now
        # The measured delay moves only when a call starts, so a long call would hide the wait behind it.
        stalled = now - max(self._full_since, reading.last_call or self._full_since)
        return max(reading.queue_delay, stalled) > self._delay

    def _has_spare(self, now: float, reading: LoadReading) -> bool:
        if self._calm_since is None:
            self._calm_since, self._readings, self._busy = now, 0, 0
        self._readings += 1
        self._busy += reading.busy
        if now - self._calm_since < SHRINK_AFTER:
            return False
        self._calm_since = None
        return self._busy / self._readings <= SPARE_LOAD * (reading.size - 1)
