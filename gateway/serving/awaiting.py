"""Answers for callers that have a task of their own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

from msgspec import Struct

from carpool.batching.ticket import Failure, Timing

from ..errors import Failed
from ..worker.failures import status_of
from .job import SLOW_READER, Job

MAX_UNREAD_CHUNKS = 100_000


class Answer(Struct):
    result: Any
    timing: Timing
    headers: Mapping[str, str]


class Awaited:
    """A responder. `answer` raises `Failed` if the request does."""

    def __init__(self) -> None:
        self.answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._chunks: deque[Any] = deque()
        self._news: asyncio.Future[None] | None = None

    async def chunks(self) -> AsyncIterator[Any]:
        """Of a stream, each in the request's form. Raises `Failed`."""
        while self._chunks or not self.answer.done():
            if self._chunks:
                yield self._chunks.popleft()
            else:
                self._news = asyncio.get_running_loop().create_future()
                await self._news
        if (only := self.answer.result().result) is not None:
            yield only

    def succeed(self, job: Job, result: Any, timing: Timing, headers: dict[str, str] | None) -> Timing:
        if not self.answer.done():
            self.answer.set_result(Answer(result, timing, headers or {}))
        self._wake()
        return timing

    def emit(self, job: Job, chunk: Any, rows: int, headers: dict[str, str] | None) -> None:
        if len(self._chunks) >= MAX_UNREAD_CHUNKS:
            raise Failed(SLOW_READER)
        self._chunks.append(chunk)
        self._wake()

    def fail(self, job: Job, failure: Failure) -> int:
        if not self.answer.done():
            self.answer.set_exception(Failed(failure))
            self.answer.exception()  # Keeps asyncio from logging it, should the caller leave first.
        self._wake()
        return status_of(failure)

    def leave(self) -> None:
        self.answer.cancel()

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
