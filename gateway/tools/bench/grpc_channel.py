"""Open Inference Protocol calls over gRPC, sent as ready-made bytes on one connection."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from carpool.handlers.errors import MissingExtra

from ...wire.v2.messages import Input
from . import tensors
from .channel import Flight
from .endpoint import LOOKUP_TIMEOUT_S, Endpoint
from .envelopes import UNFIT, unfit
from .generator import ask
from .http import CONNECT_AHEAD_S, MAX_REPLY_BYTES
from .inputs import BenchInput
from .results import BenchError

try:
    import grpc
    from google.protobuf.message import DecodeError

    from ...wire.grpc.schema import MESSAGES, SERVICE, set_parameters
except ImportError as error:
    raise BenchError(str(MissingExtra("a grpc:// URL", "grpc"))) from error

_OPTIONS = [("grpc.max_receive_message_length", MAX_REPLY_BYTES), ("grpc.enable_http_proxy", 0)]
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class GrpcChannel:
    def __init__(self, endpoint: Endpoint, messages: Sequence[bytes], method: str = "ModelInfer") -> None:
        self._address, self._method = endpoint.parts.netloc, f"/{SERVICE}/{method}"
        self._metadata = tuple(endpoint.headers.items())
        self._messages = messages
        self._channel: Any = None
        self._calls: set[asyncio.Task[None]] = set()
        self.size = len(messages)

    async def open(self, connections: int) -> None:
        """Calls share one connection, however many run at once."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected().channel_ready(), CONNECT_AHEAD_S)

    def send(self, flight: Flight) -> None:
        task = asyncio.ensure_future(self._call(self._connected(), flight))
        flight.hang_up = task.cancel
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    async def close(self) -> None:
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._channel is not None:
            await self._channel.close()
            self._channel = None

    def _connected(self) -> Any:
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, _OPTIONS)
            self._invoke = self._channel.unary_unary(self._method)
        return self._channel

    async def _call(self, channel: Any, flight: Flight) -> None:
        try:
            call = self._invoke(self._messages[flight.index], metadata=self._metadata)
            flight.body, flight.status = await call, 200
            for name, value in await call.trailing_metadata():
                if name == "x-batch-size":
                    flight.batch_size = value.encode()
                elif name == "server-timing":
                    flight.timing = value.encode()
        except grpc.aio.AioRpcError as error:
            flight.body, flight.status = (
                (error.details() or "").encode(),
                _STATUSES.get(error.code().name, 500),
            )
            # gRPC has one code for a server that refuses and for one that is not there.
            if flight.status == 503 and channel.get_state() != grpc.ChannelConnectivity.READY:
                flight.status, flight.body = 0, b"cannot connect, or the connection was lost"
        flight.on_done(flight)


async def declared_inputs(endpoint: Endpoint) -> list[tensors.Spec]:
    question = MESSAGES["ModelMetadataRequest"](name=endpoint.model).SerializeToString()
    channel = GrpcChannel(endpoint, [question], "ModelMetadata")
    try:
        reply = await ask(channel, 0, LOOKUP_TIMEOUT_S)
    finally:
        await channel.close()
    if reply.status != 200:
        raise BenchError(f"{endpoint.shown}: {reply.describe()}")
    inputs = MESSAGES["ModelMetadataResponse"].FromString(reply.body).inputs
    return [tensors.Spec(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in inputs]


def to_message(item: BenchInput, endpoint: Endpoint, specs: Sequence[tensors.Spec]) -> bytes:
    try:
        request = tensors.to_request(item, specs, binary=True)
        message = MESSAGES["ModelInferRequest"](model_name=endpoint.model)
        set_parameters(message, request.get("parameters", {}))
        for tensor in request["inputs"]:
            added = message.inputs.add(**{key: tensor[key] for key in ("name", "datatype", "shape")})
            set_parameters(added, tensor.get("parameters", {}))
            message.raw_input_contents.append(tensor["data"])
        for output in request.get("outputs", []):
            set_parameters(message.outputs.add(name=output["name"]), output.get("parameters", {}))
    except UNFIT as error:
        raise unfit(item, "gRPC", error) from None
    return bytes(message.SerializeToString())


def read_answer(reply: Flight) -> Any:
    try:
        message = MESSAGES["ModelInferResponse"].FromString(reply.body)
        outputs = [Input(tensor.name, list(tensor.shape), tensor.datatype) for tensor in message.outputs]
        for place, output in enumerate(outputs):
            if message.raw_output_contents:
                output.data = memoryview(message.raw_output_contents[place])
            else:
                fields = message.outputs[place].contents.ListFields()
                output.data = [value for _, values in fields for value in values]
        return tensors.to_answer(outputs)
    except (DecodeError, ValueError, IndexError):
        return reply.body
