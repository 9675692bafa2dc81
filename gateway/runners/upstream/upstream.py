"""The replicas that stand for one upstream."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress

from ...errors import StartupError
from .address import Address
from .link import Unreachable, UpstreamConnection, UpstreamRequest
from .replica import Greeting, UpstreamServer

LONGEST_PATIENCE = 10.0


class Upstream:
    def __init__(
        self,
        addresses: Sequence[Address],
        timeout: float,
        health_path: str | None,
        greet: Greeting | None = None,
    ) -> None:
        if health_path is not None and not re.fullmatch(r"/[!-~]*", health_path):
            raise StartupError(f"the health path must be a path such as /ready, not {health_path!r}")
        self.replicas = [UpstreamServer(address, health_path, self._changed, greet) for address in addresses]
        # How long requests wait for an upstream that is away or refusing, before they are told so.
        self.patience = min(LONGEST_PATIENCE, timeout / 3)
        self.given_up = False  # It has been away for longer than that.
        self.on_change: list[Callable[[], None]] = []
        self._up = asyncio.Event()
        self._stopped = False
        self._giving_up: asyncio.TimerHandle | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._turn = 0

    @property
    def ready(self) -> bool:
        return self._up.is_set()

    def start(self) -> None:
        self._watchers = [asyncio.create_task(replica.watch()) for replica in self.replicas]
        self._changed()

    async def wait_ready(self, seconds: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._up.wait()
        return self.ready

    async def stop(self) -> None:
        self._stopped = True
        if self._giving_up is not None:
            self._giving_up.cancel()
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    def choose(self, avoiding: Container[UpstreamServer] = ()) -> UpstreamServer | None:
        """The healthy replica with the least in hand. Equals take turns."""
        self._turn = turn = (self._turn + 1) % len(self.replicas)
        chosen = None
        for replica in self.replicas[turn:] + self.replicas[:turn]:
            if replica.up and replica not in avoiding and (chosen is None or replica.busy < chosen.busy):
                chosen = replica
        return chosen

    async def open(
        self, request: UpstreamRequest, *, steady: bool, patient: bool
    ) -> tuple[UpstreamServer, UpstreamConnection]:
        """Send a request to whichever replica takes it. Raises `Unreachable` or `Lost`.

        `steady` prefers the first healthy one, for requests that build on each other.
        """
        ends = time.monotonic() + (self.patience if patient and not self.given_up else 0)
        while True:
            first = None if steady else self.choose()
            # One that is not ready is still asked, last: the request may be the one that loads its model.
            for replica in sorted(self.replicas, key=lambda replica: (replica is not first, not replica.up)):
                with suppress(Unreachable):
                    return replica, await replica.open(request)
            if (left := ends - time.monotonic()) <= 0 or not await self.wait_ready(left):
                raise Unreachable("the upstream cannot be reached")

    def _changed(self) -> None:
        if any(replica.up for replica in self.replicas):
            self._up.set()
            if self._giving_up is not None:
                self._giving_up.cancel()
            self._giving_up, self.given_up = None, False
        else:
            self._up.clear()
            if self._giving_up is None and not self._stopped:
                self._giving_up = asyncio.get_running_loop().call_later(self.patience, self._give_up)
        for listener in self.on_change:
            listener()

    def _give_up(self) -> None:
        self.given_up = True
        self._changed()
