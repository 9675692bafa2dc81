"""What runs a batched function: a thread for a plain one, its callers' event loop for an async one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import Struct

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Call, Fault, Trouble
from carpool.handlers.results import Results, match_rows

from ..worker.failures import is_out_of_memory

IDLE_SECONDS = 60.0  # After this a thread ends, until it is needed again.
LOOP_CHECK_SECONDS = 0.25

_LOOP_GONE = Failure(Cause.MODEL, "the event loop of the call has closed")


class Invocation(Struct):
    """One call of the function. All but the item are equal throughout a batch."""

    item: Any
    owner: tuple[Any, ...]  # The instance, for a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    home: asyncio.AbstractEventLoop | None


class _Worker:
    def __init__(
        self, function: Callable[..., Any], loop: asyncio.AbstractEventLoop, replace: Callable[[], None]
    ) -> None:
        self._function, self._loop, self._replace = function, loop, replace

    def _invoke(self, entries: list[Invocation]) -> Any:
        first = entries[0]
        return self._function(*first.owner, [entry.item for entry in entries], *first.args, **first.kwargs)

    def _finish(self, call: Call, returned: Any) -> None:
        matched = Results(match_rows(returned, len(call.payloads), shared=len(call.payloads) > 1))
        values = matched.values if matched.is_table or matched.is_named else matched.result
        failures = matched.failures
        # In a tuple, since a result may be of any type, even one that means something to the scheduler.
        results = [
            _failure(failures[row]) if row in failures else (value,) for row, value in enumerate(values)
        ]
        self._loop.call_soon_threadsafe(call.finish, results)

    def _fail(self, call: Call, error: BaseException) -> None:
        trouble = Trouble.TOO_LARGE if is_out_of_memory(error) else Trouble.ERROR
        self._loop.call_soon_threadsafe(call.fail, Fault(trouble, _failure(error)))


class ThreadWorker(_Worker):
    """A daemon thread, so that a stuck call cannot keep the program from ending."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def run(self, call: Call) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._serve, name="carpool-call", daemon=True).start()
                self._running = True
            self._calls.put(call)

    def abort(self) -> None:
        self._replace()  # A thread cannot be stopped, only left behind.

    def _serve(self) -> None:
        while True:
            try:
                self._answer(self._calls.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._running = False
                        return

    def _answer(self, call: Call) -> None:
        try:
            self._finish(call, self._invoke(call.payloads))
        except BaseException as error:
            self._fail(call, error)


class CoroutineWorker(_Worker):
    """Each call is a task of its own, so cancelling a caller never cancels its batch."""

    _running: Future[None] | None = None
    _check: asyncio.TimerHandle | None = None

    def run(self, call: Call) -> None:
        if self._check is not None:
            self._check.cancel()
        answering = self._answer(call)
        try:
            self._running = asyncio.run_coroutine_threadsafe(answering, call.payloads[0].home)
        except RuntimeError:
            answering.close()
            self._loop.call_soon(call.finish, [_LOOP_GONE] * len(call.payloads))
        else:
            self._check = self._loop.call_later(LOOP_CHECK_SECONDS, self._watch, call, self._running)

    def abort(self) -> None:
        if self._running is not None:
            with suppress(RuntimeError):  # Its loop has closed.
                self._running.cancel()
        self._replace()

    def _watch(self, call: Call, running: Future[None]) -> None:
        """A loop that ends may drop its tasks without a word, while other loops' callers wait their turn."""
        if running.cancelled() or call.payloads[0].home.is_closed():
            call.finish([_LOOP_GONE] * len(call.payloads))
        elif not running.done():
            self._check = self._loop.call_later(LOOP_CHECK_SECONDS, self._watch, call, running)

    async def _answer(self, call: Call) -> None:
        try:
            self._finish(call, await self._invoke(call.payloads))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail(call, error)


def _failure(error: BaseException) -> Failure:
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        # Raised in the caller, these would end its program, its task or its loop over an iterator.
        cause, error = error, RuntimeError(f"the batched function raised {type(error).__name__}")
        error.__cause__ = cause
    return Failure(Cause.BAD_INPUT, type(error).__name__, error)
