"""`ModelStreamInfer`."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from time import monotonic
from typing import Any, NamedTuple

from ...serving.job import Answer, AwaitedJob, submit
from ...serving.streams import stream
from ...wire.grpc.schema import MESSAGES
from .errors import describe
from .inferring import Accepted, Inferring, client_of
from .messages import request_id_in, write

MAX_OPEN_REQUESTS = 1024  # On one stream. Beyond it, the stream is not read until some are answered.

_StreamResponse = MESSAGES["ModelStreamInferResponse"]


class _Queued(NamedTuple):
    accepted: Accepted
    job: AwaitedJob
    answer: asyncio.Future[Answer]


class _Refused(NamedTuple):
    error: Exception
    request_id: str


async def converse(
    inferring: Inferring, messages: AsyncIterator[bytes], headers: Mapping[str, str], context: Any
) -> None:
    await _Conversation(inferring, headers, context).run(messages)


class _Conversation:
    """One stream. Its requests join their queues in order and run side by side, so they share batches.

    Replies of ordinary models keep the order of their requests: they stand in a line, which one task
    answers. A generator's chunks go as they come, each request's from a task of its own.
    """

    def __init__(self, inferring: Inferring, headers: Mapping[str, str], context: Any) -> None:
        self._inferring, self._headers, self._context = inferring, headers, context
        self._client = client_of(inferring.service, context)
        self._as_triton = inferring.service.options.grpc_streams == "triton"
        self._room = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._writing = asyncio.Lock()
        self._line: deque[_Queued | _Refused] = deque()
        self._tasks = asyncio.TaskGroup()

    async def run(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async with self._tasks:
                is_first = True
                async for data in messages:
                    await self._room.acquire()
                    await self._take(data, is_first)
                    is_first = False
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._abandon_line()

    async def _take(self, data: bytes, is_first: bool) -> None:
        try:
            if not is_first:  # The first was paid for with the call.
                self._inferring.service.access.admit(self._headers)
            accepted = await self._inferring.accept(
                data, self._headers, monotonic(), client=self._client, in_stream=True
            )
        except Exception as error:
            self._join_line(_Refused(error, request_id_in(data)))
            return
        if accepted.inference.model.signature.streams:
            self._tasks.create_task(self._relay(accepted))
            await asyncio.sleep(0)  # It joins its queue now, while its model is sure to be in service.
        else:
            answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
            job = submit(AwaitedJob, accepted.inference, accepted.arrival, accepted.nbytes, answer)
            self._join_line(_Queued(accepted, job, answer))

    def _join_line(self, request: _Queued | _Refused) -> None:
        self._line.append(request)
        if len(self._line) == 1:
            self._tasks.create_task(self._answer_line())

    async def _answer_line(self) -> None:
        while self._line:
            request = self._line[0]
            if isinstance(request, _Refused):
                await self._refuse(request.error, request.request_id)
            else:
                try:
                    response = request.accepted.response((await request.answer).result)
                except Exception as error:
                    await self._refuse(error, request.accepted.inference.options.id)
                else:
                    await self._send(response, final=True)
            self._line.popleft()
            self._room.release()

    def _abandon_line(self) -> None:
        for request in self._line:
            if isinstance(request, _Queued):
                request.job.cancel()
                request.answer.cancel()  # Also keeps asyncio from logging a failure that nobody read.

    async def _relay(self, accepted: Accepted) -> None:
        inference = accepted.inference
        try:
            async with aclosing(stream(inference, accepted.arrival, accepted.nbytes)) as chunks:
                async for chunk in chunks:
                    await self._send(accepted.response(chunk), final=False)
        except Exception as error:
            await self._refuse(error, inference.options.id)
        else:
            if accepted.wants_final and self._as_triton:
                await self._send(accepted.response({}), final=True)
        self._room.release()

    async def _refuse(self, error: Exception, request_id: str | None) -> None:
        if not self._as_triton or self._context.done():  # MLServer's replies have no place for an error.
            raise error
        await self._send(MESSAGES["ModelInferResponse"](id=request_id), final=True, error=describe(error)[1])

    async def _send(self, response: Any, final: bool, error: str = "") -> None:
        if self._as_triton:
            response.parameters["triton_final_response"].bool_param = final
            response = _StreamResponse(error_message=error, infer_response=response)
        async with self._writing:
            await write(self._context, response.SerializeToString())
