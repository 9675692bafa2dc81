"""Inference messages, to and from the forms that REST uses too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from carpool.handlers import memory
from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from ...errors import HttpError
from ...protocols.v2.outputs import output_tensors, reply_parameters
from ...serving.request import Inference
from ...wire.grpc.schema import MESSAGES, chosen_values, set_parameters
from ...wire.v2.messages import Input, Output, Request
from ...wire.v2.tensors import TEXT_TYPES, Array, byte_strings, pack_tensor

# For each datatype that has typed contents: their field, and the dtype that the field holds.
CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    "INT64": ("int64_contents", "int64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
    **dict.fromkeys(TEXT_TYPES, ("bytes_contents", "object")),
}

_INPUTS, _RAW_INPUT_CONTENTS = 5, 7
_LENGTH_DELIMITED = 2
_MOST_FIELDS = 10_000


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except (DecodeError, UnicodeError):
        raise BadInput("the message is not one that this method takes") from None


def without_tensors(data: bytes) -> bytes:
    """A `ModelInferRequest` less its inputs and their raw contents, found without parsing them."""
    return _set_aside(data, (_INPUTS, _RAW_INPUT_CONTENTS))[0]


def raw_contents_apart(data: bytes) -> tuple[bytes, list[memoryview]]:
    """A `ModelInferRequest` less its raw contents, and those. Protobuf would hold the GIL to copy them."""
    return _set_aside(data, (_RAW_INPUT_CONTENTS,))


def _set_aside(data: bytes, fields: tuple[int, ...]) -> tuple[bytes, list[memoryview]]:
    """The rest of the message, and these fields' values. An unusual message is left whole."""
    view = memoryview(data)
    kept: list[memoryview] = []
    values: list[memoryview] = []
    position = 0
    try:
        for _ in range(_MOST_FIELDS):
            if position == len(data):
                return b"".join(kept) if values else data, values
            tag, start = _varint(data, position)
            if tag & 7 != _LENGTH_DELIMITED:  # All of its known fields are.
                break
            length, start = _varint(data, start)
            if tag >> 3 in fields:
                values.append(view[start : start + length])
            else:
                kept.append(view[position : start + length])
            position = start + length
    except IndexError:
        pass
    return data, []


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[position + count] & 127) << 7 * count
        if data[position + count] < 128:
            return value, position + count + 1
    raise IndexError


def request_id_in(data: bytes) -> str:
    """Empty if the message is no inference request."""
    try:
        return str(parse("ModelInferRequest", data).id)
    except BadInput:
        return ""


async def write(context: Any, data: bytes) -> None:
    try:
        await context.write(data)
    except Exception:  # The caller has left, which is nobody's fault.
        raise HttpError(499, "the stream was closed") from None


def is_typed(message: Any) -> bool:
    """Whether the request's values are in typed contents, so that its reply's should be too."""
    return not message.raw_input_contents and any(tensor.HasField("contents") for tensor in message.inputs)


def to_request(message: Any, raw_contents: Sequence[memoryview] = ()) -> Request:
    blobs = raw_contents or list(message.raw_input_contents)
    inputs = [
        Input(tensor.name, list(tensor.shape), tensor.datatype, None, chosen_values(tensor.parameters))
        for tensor in message.inputs
    ]
    carried = [
        (ours, theirs)
        for ours, theirs in zip(inputs, message.inputs, strict=True)
        if not (ours.parameters or {}).get("shared_memory_region")
    ]
    if blobs and len(blobs) != len(carried):
        raise BadInput(f"raw_input_contents has {len(blobs)} entries for {len(carried)} inputs")
    for index, (ours, theirs) in enumerate(carried):
        if blobs and theirs.contents.ListFields():
            raise BadInput(f"input {show(ours.name)} has contents, but the request has raw_input_contents")
        if blobs:
            ours.data = memoryview(blobs[index])
        else:
            ours.data = typed_values(ours.name, ours.datatype, theirs.contents)
    outputs = [Output(output.name, chosen_values(output.parameters)) for output in message.outputs]
    return Request(inputs, message.id, chosen_values(message.parameters), outputs)


def typed_values(name: str, datatype: str, contents: Any) -> Array:
    if datatype not in CONTENTS:
        raise BadInput(f"input {show(name)} has datatype {show(datatype)}, which typed contents cannot hold")
    field, dtype = CONTENTS[datatype]
    values = getattr(contents, field)
    memory.reserve(len(values) * (memory.TEXT_BYTES if dtype == "object" else 3 * np.dtype(dtype).itemsize))
    return np.fromiter(memory.paced(values), dtype, len(values))


def to_response(inference: Inference, result: Mapping[str, Array], typed: bool) -> Any:
    model, wanted = inference.model, inference.state
    tensors = output_tensors(result, wanted, model.options.labels)
    response = MESSAGES["ModelInferResponse"](
        model_name=model.name, model_version=model.version, id=inference.options.id
    )
    set_parameters(response, reply_parameters(tensors, wanted))
    typed = typed and all(tensor.datatype in CONTENTS for tensor in tensors)
    for tensor in tensors:
        array = tensor.array
        output = response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=array.shape)
        set_parameters(output, tensor.parameters)
        if not typed:  # Clients find an output's entry by its position, so one in shared memory has one too.
            response.raw_output_contents.append(b"" if tensor.is_shared else pack_tensor(array))
        elif not tensor.is_shared:
            fill_contents(output, array)
    return response


def fill_contents(output: Any, array: Array) -> None:
    values = byte_strings(array) if array.dtype.hasobject else array.ravel().tolist()
    getattr(output.contents, CONTENTS[output.datatype][0]).extend(values)
