"""Puts a burst of calls back together, so that they share a batch.

grpcio hands its waiting calls over one at a time, some turns of the event loop apart. However many wait, a
quick model would then get each alone, and the work for each batch would be paid for each call.
With 256 callers and a trivial model, this raised batches from 1 row to 17, and doubled the throughput.
"""

from __future__ import annotations

import asyncio
from time import monotonic

QUIET_TURNS = 64  # Of the loop, each a few microseconds if idle. Its timers count whole milliseconds.
LONGEST_SECONDS = 0.008


class Bursts:
    """Calls are held from when two overlap until one turns out to be alone, so a lone caller never waits."""

    def __init__(self) -> None:
        self.open_calls = 0  # Kept by the owner.
        self._loop = asyncio.get_running_loop()
        self._held: list[asyncio.Future[None]] = []
        self._is_crowded = False
        self._quiet_turns = 0
        self._release_at = 0.0

    def join(self, now: float) -> asyncio.Future[None] | None:
        """What to wait for, if anything. A burst's calls go on in one turn of the loop, in their order."""
        if self.open_calls == 1 and not self._is_crowded:
            return None
        if not self._held:
            self._release_at = now + LONGEST_SECONDS
            self._loop.call_soon(self._release_if_over)
        self._quiet_turns = 0
        self._held.append(future := self._loop.create_future())
        return future

    def _release_if_over(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < QUIET_TURNS and monotonic() < self._release_at:
            self._loop.call_soon(self._release_if_over)
            return
        self._is_crowded = self.open_calls > 1
        held, self._held = self._held, []
        for future in held:
            if not future.done():
                future.set_result(None)
