"""The protocol over HTTP: its paths, and bodies of JSON that binary tensors may follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from carpool.handlers import jsonio
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from .messages import Input, convert, count_in
from .tensors import JSON_LENGTH, Array, datatype_of, pack_tensor

Body = tuple[bytes, list[tuple[str, str]]]  # With the headers that it needs.

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
PATH = f"{MODEL_PATHS[0]}/infer"


def json_length(header: str | None) -> int | None:
    if header is not None and not (header.isascii() and header.isdigit() and len(header) < 19):
        raise BadInput(f"header {JSON_LENGTH} must be a number of bytes; got {header[:40]!r}")
    return None if header is None else int(header)


def split_body(body: bytes, length: int | None) -> tuple[bytes, memoryview]:
    """The JSON, and the bytes that follow it."""
    if length is None:
        length = len(body)
    elif length > len(body):
        raise BadInput(f"{JSON_LENGTH} is {length}, but the body has only {len(body)} bytes")
    return body[:length], memoryview(body)[length:]


def join_body(text: bytes, blobs: Sequence[bytes | memoryview]) -> Body:
    if not blobs:
        return text, []
    return b"".join([text, *blobs]), [(JSON_LENGTH, str(len(text)))]


def attach_binary(rest: memoryview, tensors: list[Input], role: str = "input") -> None:
    """Gives each binary tensor its part of what follows the JSON."""
    for tensor in tensors:
        if tensor.parameters and tensor.parameters.get("binary_data_size") is not None:
            name, size = show(tensor.name), count_in(tensor.parameters, "binary_data_size")
            if tensor.data is not None:
                raise BadInput(f"{role} {name} has both data and binary_data_size")
            if size > len(rest):
                raise BadInput(
                    f"{role} {name} has binary_data_size {size}, but {len(rest)} bytes are left "
                    f"after the JSON, whose length goes in {JSON_LENGTH}"
                )
            tensor.data, rest = rest[:size], rest[size:]
    if len(rest):
        raise BadInput(f"{len(rest)} bytes at the body's end belong to no {role}'s binary_data_size")


def detach_binary(entries: list[dict[str, Any]]) -> list[bytes]:
    """Takes out the data that is to follow the JSON, and leaves its size."""
    blobs = []
    for entry in entries:
        if type(entry.get("data")) is bytes:
            blobs.append(entry.pop("data"))
            entry["parameters"] = {**entry.get("parameters", {}), "binary_data_size": len(blobs[-1])}
    return blobs


def write_tensor(name: str, array: Array, binary: bool = False, datatype: str = "") -> dict[str, Any]:
    """An entry of `inputs` or `outputs`, whose data is flat values, or bytes for `detach_binary`."""
    data = pack_tensor(array) if binary else array.ravel().tolist()
    datatype = datatype or datatype_of(array)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": data}


def write_request(request: dict[str, Any], binary_reply: bool) -> Body:
    if binary_reply:
        request = request | {"parameters": {"binary_data_output": True, **request.get("parameters", {})}}
    blobs = detach_binary(request["inputs"])
    return join_body(jsonio.dumps(request, nan_tokens=True), blobs)


def read_reply(body: bytes, length_header: str | None, limits: InputLimits) -> list[Input]:
    """Its outputs, which have the fields of inputs."""
    text, rest = split_body(body, json_length(length_header))
    outputs = convert(jsonio.loads(text, limits)["outputs"], list[Input])
    attach_binary(rest, outputs, "output")
    return outputs
