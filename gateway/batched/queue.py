"""The queue behind a batched function. All such queues share one background thread."""

from __future__ import annotations

import asyncio
import inspect
import os
import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits
from carpool.batching.ticket import Cause, Failure, Ticket, Timing

from ..config.options import ModelOptions
from .workers import CoroutineWorker, Invocation, ThreadWorker

_ERRORS: dict[Cause, type[Exception]] = {Cause.EXPIRED: TimeoutError, Cause.REFUSED: queue.Full}


class _BackgroundLoop:
    """An event loop on a thread of its own, started at its first use."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._inherited: list[asyncio.AbstractEventLoop | None] = []
        self._starting = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)

    def get(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            with self._starting:
                if self._loop is None:
                    loop = asyncio.new_event_loop()
                    threading.Thread(target=loop.run_forever, name=self._name, daemon=True).start()
                    self._loop = loop
        return self._loop

    def _after_fork(self) -> None:
        """Threads do not survive a fork, so the child starts its own."""
        self._inherited.append(self._loop)  # Closing it would disturb the parent's selector.
        self._loop, self._starting = None, threading.Lock()


_scheduling = _BackgroundLoop("carpool-batched")
_coroutines = _BackgroundLoop("carpool-coroutines")


class _Request(Ticket, eq=False):
    future: Future[Any] = None  # type: ignore[assignment]

    def succeed(self, result: Any, timing: Timing) -> None:
        with suppress(InvalidStateError):  # The caller has just left.
            self.future.set_result(result[0])

    def fail(self, failure: Failure) -> None:
        error = failure.detail
        if not isinstance(error, BaseException):
            error = _ERRORS.get(failure.cause, RuntimeError)(failure.message)
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class LocalQueue:
    def __init__(self, function: Callable[..., Any], options: ModelOptions) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._function, self._options = function, options
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(
        self,
        owner: tuple[Any, ...],
        item: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller_loop: asyncio.AbstractEventLoop | None,
    ) -> Future[Any]:
        """From any thread. Cancelling the future withdraws the item."""
        # An async function runs on its callers' loop, to which its sessions and locks may be bound.
        home = (caller_loop or _coroutines.get()) if self.is_async else None
        parameters = (_frozen(args), _frozen(dict(sorted(kwargs.items())))) if args or kwargs else None
        key, now = (home, *map(id, owner), parameters), monotonic()
        entry = Invocation(item, owner, args, kwargs, home)
        request = _Request(entry, 1, key, now, now + self._options.timeout_ms / 1000)
        request.future = Future()
        loop = _scheduling.get()
        # An empty context, so that a caller's variables never reach its batch-mates.
        loop.call_soon_threadsafe(self._accept, loop, request, context=Context())
        return request.future

    def _accept(self, loop: asyncio.AbstractEventLoop, request: _Request) -> None:
        if self._loop is not loop:
            self._loop, self._batcher = loop, Batcher(_limits(self._options))
            for _ in range(self._options.workers):
                _hire(self._function, self.is_async, self._batcher, loop)
        if not request.future.cancelled():
            self._batcher.submit(request)
            # In a list that is emptied, since a cycle would keep each item until the next collection.
            request.future.add_done_callback(partial(_withdraw, loop, self._batcher, [request]))


def _hire(
    function: Callable[..., Any], is_async: bool, batcher: Batcher, loop: asyncio.AbstractEventLoop
) -> None:
    replace = partial(_hire, function, is_async, batcher, loop)
    batcher.add_worker((CoroutineWorker if is_async else ThreadWorker)(function, loop, replace))


def _withdraw(
    loop: asyncio.AbstractEventLoop, batcher: Batcher, held: list[_Request], future: Future[Any]
) -> None:
    request = held.pop()
    if future.cancelled():
        loop.call_soon_threadsafe(batcher.cancel, request, context=Context())


def _frozen(value: Any) -> Hashable:
    """Equal only for arguments that the function cannot tell apart, so 1, 1.0 and True all differ."""
    kind: Any = type(value)
    if kind in (list, tuple):
        return kind, tuple(map(_frozen, value))
    if kind is dict:
        return kind, tuple([(_frozen(name), _frozen(entry)) for name, entry in value.items()])
    if kind is float:
        return kind, repr(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return kind, value


def _limits(options: ModelOptions) -> Limits:
    target, wait = options.target_latency_ms, options.max_wait_ms
    return Limits(
        max_batch_size=options.max_batch_size,
        max_queue=options.max_queue,
        target_latency=None if target is None else target / 1000,
        max_wait=None if wait is None else wait / 1000,
        call_timeout=(options.call_timeout_ms or options.timeout_ms) / 1000,
        isolate=options.isolate,
    )
