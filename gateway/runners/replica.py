"""The front's handle on one `Host`. Each runner supplies only the way that messages travel."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Call, Fault, Trouble

from ..errors import StartupError
from ..logs import Throttle
from ..model.streaming import Progress
from ..worker.execution import Answers, Chunk
from ..worker.host import Abandon, Broken

_throttle = Throttle(10)


class Replica(ABC):
    """A worker for the batcher, once `ask` has had a model loaded."""

    def __init__(self) -> None:
        self.label = "a model"
        self.on_lost: Callable[[Replica], None] | None = None
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.answered = False
        self.died_in_call = False
        self._call: Call | None = None
        self._question: asyncio.Future[Any] | None = None

    @abstractmethod
    def send(self, message: Any) -> None:
        """Pass a message to the host. Its answer goes to `received`, on the event loop."""

    @abstractmethod
    def kill(self) -> None:
        """End the host at once."""

    async def stop(self) -> None:
        """End the host, letting it clean up if it can."""
        self.kill()
        self.lost("was stopped")

    async def ask(self, message: Any) -> Any:
        if self.ended.done():
            raise StartupError(f"its worker {self.ended.result()}")
        self._question = asyncio.get_running_loop().create_future()
        self.send(message)
        answer = await self._question
        if isinstance(answer, Broken):
            raise StartupError(answer.reason)
        return answer

    def run(self, call: Call) -> None:
        self._call = call
        self.send(call.payloads)

    def abort(self) -> None:
        self._call = None
        self.died_in_call = True
        self.kill()
        self.lost("was stuck in a call")

    def received(self, answer: Any) -> None:
        if type(answer) is Progress:
            return self._pass_on(answer)
        call, self._call = self._call, None
        if call is None:
            if self._question is not None and not self._question.done():
                self._question.set_result(answer)
        elif type(answer) is Answers:
            self.answered = True
            call.finish(answer.results, answer.rows)
        else:
            self._log_fault(answer, len(call.payloads))
            call.fail(answer)

    def lost(self, how: str) -> None:
        """The host is gone. `how` completes "the worker ..."."""
        if self.ended.done():
            return
        self.ended.set_result(how)
        if self.on_lost is not None:
            self.on_lost(self)
        call, self._call = self._call, None
        if call is None:
            self.received(Broken(f"its worker {how}"))
        else:
            self.died_in_call = True
            call.fail(
                Fault(Trouble.DIED, Failure(Cause.MODEL, "the model's worker died", f"the worker {how}"))
            )

    def _pass_on(self, progress: Progress) -> None:
        if (call := self._call) is None:
            return
        for index, result in progress.chunks:
            call.emit(index, Chunk(result, progress.rows))
        for index, result in progress.ended:
            call.settle(index, result)
        if not call.wanted():
            self.send(Abandon())

    def _log_fault(self, fault: Fault, requests: int) -> None:
        # A request that fails alone is logged with its id; this covers calls that belong to no one.
        if requests > 1 and fault.failure.cause is Cause.MODEL:
            message = "%s: a call for %d requests failed: %s"
            _throttle.log(logging.WARNING, message, self.label, requests, fault.failure.detail)
