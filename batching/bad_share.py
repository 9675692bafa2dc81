"""How many of a key's requests make their call fail, and the batch size that then answers the most."""

from __future__ import annotations

from collections.abc import Callable

MEMORY = 0.97  # What came before counts this much at each culprit, so the last 30 or so decide.
BENEFIT_OF_DOUBT = 16.0  # Good requests that are assumed to have come first.
SURPRISING = 5  # Culprits. A clean run that should have held this many shows that the share has fallen.
CLEAR_GAIN = 0.95  # The share is an estimate, so a batch must look this much cheaper than lone calls.


class BadShare:
    def __init__(self, most: int) -> None:
        self.most_requests = self._most = most
        self.seconds_each = 0.0  # The model's time for one request, with its part of the re-runs.
        self.clean_run = 0
        self._bad, self._seen = 0.0, BENEFIT_OF_DOUBT
        self._rows = 1.0  # Of a request.
        self._failure_cost = 1.0  # A failed call's time, over that of one that succeeds.

    def passed(self, requests: int) -> None:
        self.clean_run += requests
        self._seen = max(self._seen + requests, (self._bad - 1) * self.clean_run / SURPRISING)

    def found_culprit(self) -> None:
        self.clean_run = 0
        self._bad, self._seen = MEMORY * self._bad + 1, MEMORY * self._seen + 1

    def call_failed(self, rows_each: float, relative_seconds: float) -> None:
        self._rows += 0.2 * (rows_each - self._rows)
        self._failure_cost += 0.2 * (min(relative_seconds, 2.0) - self._failure_cost)

    def resize(self, seconds_for_rows: Callable[[float], float]) -> None:
        """Find the size at which a request costs least, if each call that fails is run again in halves."""
        good = 1 - (self._bad - 1) / self._seen  # One culprit is no rate.
        if good >= 1:
            return
        call = seconds_for_rows(self._rows)
        search = call * (good + (1 - good) * self._failure_cost)  # Expected, for `size` requests.
        self.most_requests, self.seconds_each = 1, search
        to_beat, size = CLEAR_GAIN * search, 1
        while size < self._most:
            size *= 2
            half, call, clean = call, seconds_for_rows(size * self._rows), good**size
            search = call * (clean + (1 - clean) * self._failure_cost) + 2 * (search - clean * half)
            if search / size <= to_beat:
                self.most_requests = size
                self.seconds_each = to_beat = search / size
