"""Server reflection, by which a client such as grpcurl learns the schema.

grpcio-reflection is not used: it lacks v1, and accepts only a narrow range of protobuf versions.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from copy import deepcopy
from typing import Any

from grpc import StatusCode

from ...wire.grpc.schema import FILES, MESSAGES, POOL
from .messages import parse, write

REFLECTION = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


class Reflection:
    def __init__(self, grpc_streams: str) -> None:
        self._files = {file.name: _as_served(file, grpc_streams) for file in FILES}
        self._services = []
        self._file_names: dict[str, str] = {}  # Of methods, which the pool does not find as symbols.
        for file in FILES:
            for service in file.service:
                name = f"{file.package}.{service.name}"
                self._services.append({"name": name})
                self._file_names |= {f"{name}.{method.name}": file.name for method in service.method}

    async def converse(
        self, messages: AsyncIterator[bytes], headers: Mapping[str, str], context: Any
    ) -> None:
        async for data in messages:
            request = parse("ServerReflectionRequest", data)
            try:
                fields = self._answer(request)
            except (KeyError, TypeError):
                fields = _error(StatusCode.NOT_FOUND, "the schema has nothing of that name")
            response = MESSAGES["ServerReflectionResponse"](
                valid_host=request.host, original_request=request, **fields
            )
            await write(context, response.SerializeToString())

    def _answer(self, request: Any) -> dict[str, Any]:
        match request.WhichOneof("message_request"):
            case "list_services":
                return {"list_services_response": {"service": self._services}}
            case "file_by_filename":
                return self._file(request.file_by_filename)
            case "file_containing_symbol":
                symbol = request.file_containing_symbol
                return self._file(self._file_names.get(symbol) or POOL.FindFileContainingSymbol(symbol).name)
            case "all_extension_numbers_of_type":
                message = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                return {"all_extension_numbers_response": {"base_type_name": message.full_name}}
            case "file_containing_extension":
                return _error(StatusCode.NOT_FOUND, "the schema has no extensions")
        return _error(StatusCode.INVALID_ARGUMENT, "the request asks for nothing")

    def _file(self, name: str) -> dict[str, Any]:
        """No file imports another, so each is a whole answer."""
        return {"file_descriptor_response": {"file_descriptor_proto": [self._files[name]]}}


def _as_served(file: Any, grpc_streams: str) -> bytes:
    file = deepcopy(file)
    for method in file.service[0].method:
        if method.name == "ModelStreamInfer" and grpc_streams == "mlserver":
            method.output_type = ".inference.ModelInferResponse"
    return bytes(file.SerializeToString())


def _error(code: Any, message: str) -> dict[str, Any]:
    return {"error_response": {"error_code": code.value[0], "error_message": message}}
