"""From a `ModelInferRequest` to its model's queue, and `ModelInfer`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from msgspec import Struct, structs

from carpool.handlers.errors import BadInput

from ...errors import Failed, HttpError
from ...protocols.base import read_options
from ...protocols.v2.inference import to_inference
from ...protocols.v2.inputs import inline_bytes
from ...protocols.v2.shared_memory import shared_memory_of
from ...serving.job import Inference, RequestOptions, infer
from ...serving.served import ServedModel
from ...wire.grpc.schema import chosen_values
from ...wire.http import Head
from ...wire.v2.messages import count_in, flag_in
from ...wire.v2.tensors import Array
from ..http.plan import explain
from ..telemetry.observing import GRPC
from .bursts import Bursts
from .fast_path import Plan, Plans
from .messages import is_typed, parse, to_request, to_response

if TYPE_CHECKING:
    from ..service import Service

_WANTS_FINAL = "triton_enable_empty_final_response"


class Accepted(Struct, gc=False):
    inference: Inference
    arrival: float
    nbytes: int
    typed: bool
    plan: Plan | None = None  # If it came by the fast path.
    wants_final: bool = False  # An empty reply after a generator's last chunk.

    def response(self, result: Mapping[str, Array]) -> Any:
        if self.plan is None:
            return to_response(self.inference, result, self.typed)
        return self.plan.response(self.inference, result)


class Inferring:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._memory = shared_memory_of(service.registry)
        self._plans = Plans(service.registry)
        self._bursts = Bursts()

    async def answer(self, data: bytes, headers: Mapping[str, str], context: Any) -> bytes:
        arrival, seconds_left = monotonic(), context.time_remaining()
        self._bursts.open_calls += 1
        try:
            if (burst := self._bursts.join(arrival)) is not None:
                await burst
            accepted = await self.accept(
                data, headers, arrival, seconds_left, client_of(self.service, context)
            )
            answer = await infer(accepted.inference, arrival, accepted.nbytes)
        finally:
            self._bursts.open_calls -= 1
        response: bytes = accepted.response(answer.result).SerializeToString()
        if answer.headers:
            context.set_trailing_metadata(tuple(filter(_suits_metadata, answer.headers.items())))
        return response

    async def accept(
        self,
        data: bytes,
        headers: Mapping[str, str],
        arrival: float,
        seconds_left: float | None = None,
        client: str | None = None,
        in_stream: bool = False,
    ) -> Accepted:
        service, model = self.service, None
        try:
            options = _options(headers, seconds_left, client)
        except BadInput:
            pass  # Refused below, once it is known against which model to count it.
        else:
            if not service.closed and (read := self._plans.read(data, options)):
                inference, plan = read
                return Accepted(inference, arrival, len(data), plan.typed, plan)
        message = parse("ModelInferRequest", data)
        wants_final = in_stream and flag_in(chosen_values(message.parameters), _WANTS_FINAL)
        try:
            model = service.registry.find(message.model_name, message.model_version or None)
            if service.closed:
                raise HttpError(503, "the server is shutting down")
            options, typed = _options(headers, seconds_left, client), is_typed(message)
            inference = await self._decode(model, data, message, options, typed, arrival)
        except Exception as error:
            service.count_refusal(
                Head(GRPC, "", "", dict(headers), client), model, explain(error)[0], arrival
            )
            raise
        return Accepted(inference, arrival, len(data), typed, None, wants_final)

    async def _decode(
        self,
        model: ServedModel,
        data: bytes,
        message: Any,
        options: RequestOptions,
        typed: bool,
        arrival: float,
    ) -> Inference:
        def decode() -> Inference:
            return to_inference(model, to_request(message), options, self._memory, over_grpc=True)

        nbytes, deadline = len(data), arrival + min(model.timeout, options.timeout or math.inf)
        priority = count_in(chosen_values(message.parameters), "priority") or options.priority
        if model.batcher.overloaded and (
            refusal := model.batcher.refusal(arrival, deadline, nbytes, priority)
        ):
            raise Failed(refusal)
        if nbytes > inline_bytes(model, self.service.options, binary=not typed):
            return await model.decoding.run(decode, nbytes, deadline, priority)
        inference = decode()
        self._plans.learn(data, message, inference, typed)
        return inference


def client_of(service: Service, context: Any) -> str | None:
    """The caller's address, if that is logged. gRPC gives `ipv4:10.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    if not service.options.access_log:
        return None
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]") or None


def _options(headers: Mapping[str, str], seconds_left: float | None, client: str | None) -> RequestOptions:
    options = read_options(headers, client=client)
    if seconds_left is None:
        return options
    return structs.replace(options, timeout=min(seconds_left, options.timeout or math.inf))


def _suits_metadata(header: tuple[str, str]) -> bool:
    name, value = header
    is_reserved = name.startswith("grpc-") or name.endswith("-bin") or name in ("content-type", "te")
    is_plain = all(letter.isalnum() or letter in "-_." for letter in name)
    return is_plain and not is_reserved and value.isascii() and value.isprintable()
