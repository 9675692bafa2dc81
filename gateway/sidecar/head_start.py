"""Sends a lone request upstream before it has been read.

Such a request goes as it came anyway. Reading, queueing and counting it can then be done while the upstream
works, which matters because after each call this process's caches are cold and its code several times slower.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from ..config.options import ModelOptions
from ..runners.upstream.link import UpstreamRequest
from ..runners.upstream.replica import Sent
from ..runners.upstream.upstream import Upstream
from .merging import Envelope

CALM_SECONDS = 0.1  # Since requests last overlapped. In a crowd, a call of one row would be wasted.


class HeadStart:
    def __init__(self, upstream: Upstream, options: ModelOptions, has_suspects: Callable[[], bool]) -> None:
        self._upstream, self._has_suspects = upstream, has_suspects
        # A request that turns out to need splitting is sent again, and a fixed window must be waited for.
        self._allowed = options.isolate and options.max_wait_ms is None
        self._last: tuple[Envelope, int] | None = None  # The last request and its size, if it ran alone.
        self._overlapped_at = -inf
        self._open = False

    def send(self, envelope: Envelope, body: bytes, now: float) -> Sent | None:
        """For each arrival. Only a request like the last goes ahead, and only if that was alone and fine."""
        last, self._last = self._last, None
        if self._open:
            self._overlapped_at = now
        self._open = True
        if (
            last is None
            or now - self._overlapped_at < CALM_SECONDS
            or len(body) > 2 * last[1]
            or (envelope.target, envelope.shared_lines) != (last[0].target, last[0].shared_lines)
            or b"sequence_" in body
            or self._has_suspects()  # This may be one of them.
            or (replica := self._upstream.choose()) is None
        ):
            return None
        return replica.send_ahead(UpstreamRequest("POST", envelope.target, envelope.own_lines, body))

    def answered_alone(self, envelope: Envelope, size: int) -> None:
        self._open = False
        if self._allowed:
            self._last = envelope, size
