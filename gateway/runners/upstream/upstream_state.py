"""What an upstream's replies have shown: whether they can be sliced, how much it takes, when it is busy."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import TypeVar

from ...worker.messages import Payload
from .link import UpstreamRequest, UpstreamResponse
from .replica import UpstreamServer

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

MOST_REMEMBERED = 1024
FIRST_PAUSE, LONGEST_PAUSE = 0.01, 1.0
MORE_CULPRITS = 6  # Allowed for, with no answer between, where a Retry-After has lately meant one row.

_BATCH_LIMIT = re.compile(
    rb"max\w*[ _-](\w+[ _-]){0,2}batch|batch.{0,40}(<=|\\u003c=|exceed|larger than|too large|too big|at most)"
    rb"|too many (inputs|instances|items|rows)|out of memory",
    re.IGNORECASE,
)


def remember(table: dict[Key, Value], key: Key, value: Value) -> Value:
    """Callers choose the keys, so the oldest entry makes room."""
    if key not in table and len(table) >= MOST_REMEMBERED:
        table.pop(next(iter(table)), None)
    table[key] = value
    return value


class RowMatch:
    """Whether a route gives one result a row.

    A model that always gives two results would pass for one that does whenever two rows share a call.
    So nothing is merged until a request sent alone has been answered row for row.
    """

    FIRST_PENALTY, LONGEST_PENALTY = 8, 4096

    def __init__(self) -> None:
        self.owed = 1  # Such answers still needed.
        self._penalty = self.FIRST_PENALTY

    def matched(self, merged: bool) -> None:
        if merged:
            self._penalty = self.FIRST_PENALTY
        elif self.owed:
            self.owed -= 1

    def mismatched(self, merged: bool) -> None:
        self.owed = self._penalty
        if merged:
            self._penalty = min(2 * self._penalty, self.LONGEST_PENALTY)


class SizeLimit:
    """Tells a call that failed for its size from one that failed for a row in it."""

    def __init__(self) -> None:
        self._largest = 0  # Rows in a call that succeeded.
        self._unexplained = 0  # Rows of a failed call that have yet to succeed in smaller ones.
        self._exists = False

    def succeeded(self, rows: int) -> None:
        self._largest = max(self._largest, rows)
        if self._unexplained > 0:
            self._unexplained -= rows
            self._exists = self._unexplained <= 0

    def explains(self, response: UpstreamResponse, rows: int, merged: bool) -> bool:
        if response.status == 413 or _BATCH_LIMIT.search(response.body[:2000]):
            return True
        if not merged:
            self._unexplained, self._exists = 0, False
        elif rows > self._largest:
            if self._exists:
                return True
            if self._unexplained <= 0:
                self._unexplained = rows
        return False


class Refusals:
    """A run of 429s and 503s for one kind of request. Other callers' credentials may have their own quota."""

    def __init__(self, now: float, more_culprits: int) -> None:
        self.since = now
        self.status = 503
        self.until: dict[UpstreamServer, float] = {}
        self.named_wait = False  # Whether the last one came with a Retry-After.
        # The requests that were in every refused call, and so may be the cause. None before the first.
        self.suspects: list[Payload] | None = None
        self._pause = FIRST_PAUSE
        self._may_probe = False
        self._more_culprits = more_culprits
        self._last_body: int | None = None  # Its hash, if a wait was named.

    def add(
        self,
        now: float,
        replica: UpstreamServer,
        request: UpstreamRequest,
        response: UpstreamResponse,
        group: list[Payload],
    ) -> None:
        asked = response.header("retry-after") or ""
        seconds = float(asked) if re.fullmatch(r"\d{1,6}(\.\d{1,6})?", asked) else 0.0
        before = group if self.suspects is None or self._is_retry(request) else self.suspects
        # An upstream that names a quota is taken at its word.
        self.suspects = _among(before, group) if response.status == 503 else []
        if not self.suspects and response.status == 503 and seconds and self._more_culprits:
            self.suspects, self._more_culprits = group, self._more_culprits - 1
        self._may_probe = response.status == 503 and len(group) > 1
        self.named_wait, self._last_body = seconds > 0, hash(request.body) if seconds else None
        self.status, self.until[replica] = response.status, now + max(seconds, self._pause)
        if not 0 < len(self.suspects) < len(before):  # Unless a search is closing in.
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def spares(self, request: UpstreamRequest, group: list[Payload]) -> bool:
        """Whether the group need not wait: others could explain the refusals, or it will show if they can."""
        if self._may_probe and len(group) == 1:
            self._may_probe = False
            return True
        if not self.suspects or self._is_retry(request):
            return False
        held = len(_among(self.suspects, group))
        return not held or (self.named_wait and held < len(self.suspects))

    @property
    def point_to_one_row(self) -> bool:
        return self.named_wait and len(self.suspects or ()) == 1

    def _is_retry(self, request: UpstreamRequest) -> bool:
        """A caller who sends the same again is no new witness, and has been told how long to wait."""
        return bool(self.suspects) and self.named_wait and hash(request.body) == self._last_body

    def resting(self, now: float) -> list[UpstreamServer]:
        return [replica for replica, until in self.until.items() if until > now]

    def is_stale(self, now: float) -> bool:
        return now > max(self.until.values()) + 2 * LONGEST_PAUSE


def _among(payloads: list[Payload], group: list[Payload]) -> list[Payload]:
    """By identity: equal requests from several callers are several witnesses."""
    present = set(map(id, group))
    return [payload for payload in payloads if id(payload) in present]
