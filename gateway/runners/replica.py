"""The front's handle on one `Host`. Each runner supplies only the way that messages travel."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from typing import Any

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Call, Fault, Trouble

from ..errors import StartupError
from ..logs import Throttle
from ..worker.messages import Abandon, Answers, Batch, Broken, Chunk, StreamUpdate, ToFront, ToWorker

_throttle = Throttle(10)


class Replica(ABC):
    """A worker for the batcher, once `ask` has had a model loaded."""

    def __init__(self) -> None:
        self.label = "a model"
        self.on_lost: Callable[[Replica], None] | None = None
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.answered = False
        self.died_in_call = False
        self.last_call_times: tuple[float, float] | None = None  # Its start and end, by the worker's clock.
        self._calls: dict[int, Call] = {}  # Those in flight, by id.
        self._call_ids = count(1)
        self._question: asyncio.Future[Any] | None = None

    @abstractmethod
    def send(self, message: ToWorker) -> None:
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
        call_id = next(self._call_ids)
        self._calls[call_id] = call
        self.send(Batch.of(call.payloads, call_id))

    def abort(self) -> None:
        self._calls.clear()
        self.died_in_call = True
        self.kill()
        self.lost("was stuck in a call")

    def received(self, message: ToFront) -> None:
        if type(message) is Answers:
            self._finish(message)
        elif type(message) is StreamUpdate:
            self._pass_on(message)
        elif self._question is not None and not self._question.done():
            self._question.set_result(message)

    def lost(self, how: str) -> None:
        """The host is gone. `how` completes "the worker ..."."""
        if self.ended.done():
            return
        self.ended.set_result(how)
        if self.on_lost is not None:
            self.on_lost(self)
        self.received(Broken(f"its worker {how}"))
        failure = Failure(Cause.MODEL, "the model's worker died", f"the worker {how}")
        while self._calls:
            self.died_in_call = True
            self._calls.popitem()[1].fail(Fault(Trouble.DIED, failure))

    def _finish(self, answers: Answers) -> None:
        if (call := self._calls.pop(answers.call_id, None)) is None:
            return
        self.last_call_times = answers.started, answers.ended
        if isinstance(answers.results, Fault):
            self._log_fault(answers.results, len(call.payloads))
            call.fail(answers.results)
        else:
            self.answered = True
            call.finish(answers.results, answers.rows)

    def _pass_on(self, update: StreamUpdate) -> None:
        if (call := self._calls.get(update.call_id)) is None:
            return
        for index, result in update.chunks:
            call.emit(index, Chunk(result, update.rows))
        for index, result in update.ended:
            call.settle(index, result)
        if not call.wanted():
            self.send(Abandon(update.call_id))

    def _log_fault(self, fault: Fault, requests: int) -> None:
        # A request that fails alone is logged with its id; this covers calls that belong to no one.
        if requests > 1 and fault.failure.cause is Cause.MODEL:
            message = "%s: a call for %d requests failed: %s"
            _throttle.log(logging.WARNING, message, self.label, requests, fault.failure.detail)
