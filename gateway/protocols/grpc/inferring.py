"""`ModelInfer` and `ModelStreamInfer`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from ...errors import Failed, HttpError
from ...models.job import Inference, Terms, infer
from ...models.served import ServedModel
from ...models.streams import stream
from ...server.observing import GRPC
from ...server.plan import explain
from ..base import Head, read_terms
from ..v2.inference import to_inference
from ..v2.inputs import inline_bytes
from ..v2.messages import count_in, flag_in
from ..v2.shared_memory import shared_memory_of
from .errors import describe
from .schema import MESSAGES, chosen_values
from .wire import is_typed, parse, set_parameters, to_request, to_response

if TYPE_CHECKING:
    from ...server.service import Service

MAX_OPEN_REQUESTS = 1024  # On one stream. Beyond it, the stream is not read until some are answered.

_FINAL = "triton_final_response"


class _Accepted(Struct):
    inference: Inference
    arrival: float
    nbytes: int
    typed: bool


class Inferring:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._memory = shared_memory_of(service.registry)

    async def answer(self, data: bytes, headers: Mapping[str, str], context: Any) -> bytes:
        accepted = await self.accept(
            parse("InferRequest", data), len(data), headers, context.time_remaining()
        )
        answer = await infer(accepted.inference, accepted.arrival, accepted.nbytes)
        response = to_response(accepted.inference, answer.result, accepted.typed)
        if answer.headers:
            context.set_trailing_metadata(tuple(filter(_suits_metadata, answer.headers.items())))
        return bytes(response.SerializeToString())

    async def converse(
        self, messages: AsyncIterator[bytes], headers: Mapping[str, str], context: Any
    ) -> None:
        await _Conversation(self, headers, context).run(messages)

    async def accept(
        self, message: Any, nbytes: int, headers: Mapping[str, str], seconds_left: float | None = None
    ) -> _Accepted:
        service, arrival, model = self.service, monotonic(), None
        try:
            model = service.registry.find(message.model_name, message.model_version or None)
            if service.closed:
                raise HttpError(503, "the server is shutting down")
            terms = read_terms(headers)
            if seconds_left is not None:
                terms = structs.replace(terms, timeout=min(seconds_left, terms.timeout or math.inf))
            typed = is_typed(message)
            inference = await self._decode(model, message, terms, typed, nbytes, arrival)
        except Exception as error:
            service.count_refusal(Head(GRPC, "", "", dict(headers)), model, explain(error)[0], arrival)
            raise
        return _Accepted(inference, arrival, nbytes, typed)

    async def _decode(
        self, model: ServedModel, message: Any, terms: Terms, typed: bool, nbytes: int, arrival: float
    ) -> Inference:
        def decode() -> Inference:
            return to_inference(model, to_request(message), terms, self._memory, over_grpc=True)

        deadline = arrival + min(model.timeout, terms.timeout or math.inf)
        priority = count_in(chosen_values(message.parameters), "priority") or terms.priority
        if model.batcher.overloaded and (
            refusal := model.batcher.refusal(arrival, deadline, nbytes, priority)
        ):
            raise Failed(refusal)
        if nbytes <= inline_bytes(model, self.service.options, binary=not typed):
            return decode()
        return await model.decoding.run(decode, nbytes, deadline, priority)


class _Conversation:
    """One stream. Its requests join their queues in order and run side by side, so they share batches.

    Replies of ordinary models keep the order of their requests. A generator's chunks go as they come.
    """

    def __init__(self, inferring: Inferring, headers: Mapping[str, str], context: Any) -> None:
        self._inferring, self._headers, self._context = inferring, headers, context
        self._as_triton = inferring.service.options.grpc_streams == "triton"
        self._room = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._writing = asyncio.Lock()
        self._last_in_line: asyncio.Task[None] | None = None

    async def run(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                is_first = True
                async for data in messages:
                    await self._room.acquire()
                    await self._take(data, tasks, is_first)
                    is_first = False
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _take(self, data: bytes, tasks: asyncio.TaskGroup, is_first: bool) -> None:
        request_id = ""
        try:
            message = parse("InferRequest", data)
            request_id = message.id
            if not is_first:  # The first was paid for with the call.
                self._inferring.service.access.admit(self._headers)
            wants_final = flag_in(chosen_values(message.parameters), "triton_enable_empty_final_response")
            accepted = await self._inferring.accept(message, len(data), self._headers)
        except Exception as error:
            task = self._last_in_line = tasks.create_task(self._refuse(error, request_id, self._last_in_line))
        else:
            if accepted.inference.model.signature.streams:
                task = tasks.create_task(self._relay(accepted, wants_final))
            else:
                task = self._last_in_line = tasks.create_task(self._answer(accepted, self._last_in_line))
        task.add_done_callback(lambda _: self._room.release())
        await asyncio.sleep(0)  # It joins its queue now, while its model is sure to be in service.

    async def _answer(self, accepted: _Accepted, before: asyncio.Task[None] | None) -> None:
        inference = accepted.inference
        try:
            answer = await infer(inference, accepted.arrival, accepted.nbytes)
            response = to_response(inference, answer.result, accepted.typed)
        except Exception as error:
            await self._refuse(error, inference.terms.id, before)
        else:
            await _after(before)
            await self._send(response, final=True)

    async def _relay(self, accepted: _Accepted, wants_final: bool) -> None:
        inference = accepted.inference
        try:
            async with aclosing(stream(inference, accepted.arrival, accepted.nbytes)) as chunks:
                async for chunk in chunks:
                    await self._send(to_response(inference, chunk, accepted.typed), final=False)
        except Exception as error:
            await self._refuse(error, inference.terms.id, None)
        else:
            if wants_final and self._as_triton:
                await self._send(to_response(inference, {}, accepted.typed), final=True)

    async def _refuse(
        self, error: Exception, request_id: str | None, before: asyncio.Task[None] | None
    ) -> None:
        await _after(before)
        if not self._as_triton or self._context.done():  # MLServer's replies have no place for an error.
            raise error
        await self._send(MESSAGES["InferResponse"](id=request_id), final=True, error=describe(error)[1])

    async def _send(self, response: Any, final: bool, error: str = "") -> None:
        if self._as_triton:
            set_parameters(response, {_FINAL: final})
            response = MESSAGES["StreamResponse"](error_message=error, infer_response=response)
        async with self._writing:
            try:
                await self._context.write(response.SerializeToString())
            except Exception:  # The caller has left, which is nobody's fault.
                raise HttpError(499, "the stream was closed") from None


async def _after(task: asyncio.Task[None] | None) -> None:
    if task is not None:
        await task


def _suits_metadata(header: tuple[str, str]) -> bool:
    name, value = header
    is_reserved = name.startswith("grpc-") or name.endswith("-bin") or name in ("content-type", "te")
    is_plain = all(letter.isalnum() or letter in "-_." for letter in name)
    return is_plain and not is_reserved and value.isascii() and value.isprintable()
