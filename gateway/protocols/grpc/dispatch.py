"""Finds each call's method. Every call passes through here, so a method added later needs a key too."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from ...errors import HttpError
from ...server.observing import GRPC
from ..base import Head
from .errors import describe
from .inferring import Inferring
from .methods import Method, Methods
from .schema import MESSAGES, SERVICE
from .wire import parse

if TYPE_CHECKING:
    from ...server.service import Service

_HEALTH = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")

# Takes the request's bytes or a stream of them, the headers and gRPC's context.
Behaviour = Callable[[Any, Mapping[str, str], Any], Awaitable[bytes | None]]


class Dispatcher(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        self._service = service
        inferring = Inferring(service)
        unary: dict[str, Behaviour] = {
            name: partial(_answer, method) for name, method in Methods(service).by_name().items()
        }
        unary["ModelInfer"] = inferring.answer
        self._methods = {
            f"/{SERVICE}/{name}": (grpc.unary_unary_rpc_method_handler, behaviour)
            for name, behaviour in unary.items()
        }
        self._methods[f"/{SERVICE}/ModelStreamInfer"] = (
            grpc.stream_stream_rpc_method_handler,
            inferring.converse,
        )

    def service(self, handler_call_details: Any) -> Any:
        """Called with the headers alone, so the message of a caller without a key is never read."""
        path, headers = handler_call_details.method, _headers(handler_call_details.invocation_metadata or ())
        try:
            if path not in _HEALTH:
                self._service.access.admit(headers)
        except HttpError as error:
            if path.endswith("Infer"):
                self._service.count_refusal(Head(GRPC, "", "", headers), None, error.status)
            return _refusal(error)
        if path not in self._methods:
            return None
        make_handler, behaviour = self._methods[path]

        async def handle(request: Any, context: Any) -> bytes | None:
            try:
                return await behaviour(request, headers, context)
            except Exception as error:
                verdict = describe(error)
            await context.abort(*verdict)
            return None

        return make_handler(handle)


async def _answer(method: Method, data: bytes, headers: Mapping[str, str], context: Any) -> bytes:
    fields = await method.answer(parse(method.request, data), headers)
    return bytes(MESSAGES[method.response](**fields).SerializeToString())


def _refusal(error: HttpError) -> Any:
    async def refuse(messages: AsyncIterator[bytes], context: Any) -> None:
        await context.abort(*describe(error))

    return grpc.stream_stream_rpc_method_handler(refuse)


def _headers(metadata: Iterable[tuple[str, str | bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in metadata:
        if isinstance(value, str):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
