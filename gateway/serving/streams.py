"""Streamed answers, for callers that have a task of their own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from carpool.batching.ticket import Cause, Failure, Timing

from ..errors import Failed
from ..worker.messages import WithMetadata
from .job import Inference, Job, submit

MAX_UNREAD_CHUNKS = 100_000

SLOW_READER = Failure(Cause.BAD_INPUT, "the stream was ended because its reader fell too far behind", 408)


class _QueuedJob(Job, eq=False):
    """Its receiver is a queue of chunks, ended by None or a failure."""

    def emit(self, chunk: Any, start: int = 0) -> None:
        if self.receiver.qsize() < MAX_UNREAD_CHUNKS:
            self.receiver.put_nowait(
                chunk.result if type(chunk.result) is not WithMetadata else chunk.result.result
            )
        else:
            self.break_off(SLOW_READER)

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        if result is not None:  # A model that is no generator has this one chunk.
            self.receiver.put_nowait(result)
        self.receiver.put_nowait(None)

    def deliver_error(self, status: int, failure: Failure) -> None:
        self.receiver.put_nowait(failure)


async def stream(inference: Inference, arrival: float, nbytes: int = 0) -> AsyncGenerator[Any, None]:
    """Each chunk, in the request's form. Raises `Failed`. Close it to say that the caller has left."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    inference.streams = True
    job = submit(_QueuedJob, inference, arrival, nbytes, queue)
    try:
        while (item := await queue.get()) is not None:
            if isinstance(item, Failure):
                raise Failed(item)
            yield item
    finally:
        job.cancel()
