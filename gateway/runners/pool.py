"""Keeps a model's workers alive."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from carpool.batching.ticket import Cause, Failure

from ..errors import StartupError
from ..logs import log
from .replica import Replica

if TYPE_CHECKING:
    from ..models.served import ServedModel

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_SETTLED_SECONDS = 10.0
# Finding the request that kills a worker takes several deaths in a row, and others wait meanwhile.
_FREE_DEATHS_IN_CALLS = 8


class Workers(Protocol):
    """Whatever supplies a model's batcher with workers."""

    @property
    def ready(self) -> bool: ...

    async def stop(self) -> None: ...


class Pool:
    def __init__(self, model: ServedModel, launch: Callable[[int], Awaitable[Replica]]) -> None:
        """`launch` returns a loaded replica for a slot, or raises StartupError."""
        self._model = model
        self._label = model.name
        self._batcher = model.batcher
        self._launch = launch
        self._keepers: list[asyncio.Task[None]] = []
        self.live: set[Replica] = set()

    @property
    def ready(self) -> bool:
        return bool(self.live)

    def keep(self, slot: int, replica: Replica, load_seconds: float) -> None:
        self._enlist(replica, load_seconds)
        self._keepers.append(asyncio.create_task(self._keep(slot, replica)))

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(replica.stop() for replica in list(self.live)))

    def _enlist(self, replica: Replica, load_seconds: float) -> None:
        if replica.ended.done():
            return
        replica.label = self._label
        replica.on_lost = self._discharge
        self.live.add(replica)
        self._model.down = None
        self._batcher.add_worker(replica, restart_seconds=load_seconds)

    def _discharge(self, replica: Replica) -> None:
        self.live.discard(replica)
        self._batcher.remove_worker(replica)

    async def _keep(self, slot: int, replica: Replica) -> None:
        setbacks = 0
        while True:
            born = time.monotonic()
            how = await asyncio.shield(replica.ended)
            settled = time.monotonic() - born > _SETTLED_SECONDS
            setbacks = 0 if replica.answered or settled else setbacks + 1
            log.warning("%s: worker %d %s; starting another", self._label, slot, how)
            self._model.meter.restarts += 1
            await asyncio.sleep(_pause(setbacks - _FREE_DEATHS_IN_CALLS * replica.died_in_call))
            replica = await self._replace(slot)

    async def _replace(self, slot: int) -> Replica:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                replica = await self._launch(slot)
            except (StartupError, OSError) as error:
                failures += 1
                pause = _pause(failures)
                log.error(
                    "%s: worker %d did not start; next try in %g s: %s", self._label, slot, pause, error
                )
                if not self.live and failures > 2:
                    message = f"model {self._label!r} has no working worker; it is being restarted"
                    self._model.down = Failure(Cause.REFUSED, message, retry_after=pause)
                    self._batcher.fail_waiting(self._model.down)
                await asyncio.sleep(pause)
            else:
                self._enlist(replica, time.monotonic() - began)
                return replica


def _pause(setbacks: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(setbacks - 1, 16), _LONGEST_PAUSE) if setbacks > 0 else 0.0
