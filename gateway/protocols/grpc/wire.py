"""Inference messages, to and from the forms that REST uses too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import object_array, show

from ...models.job import Inference
from ..v2.messages import Input, Output, Request
from ..v2.outputs import output_tensors, reply_parameters
from ..v2.tensors import TEXT_TYPES, Array, byte_strings, pack_tensor
from .schema import MESSAGES, chosen_values

# For each datatype that has typed contents: their field, and the dtype that the field holds.
_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    "INT64": ("int64_contents", "int64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
    **dict.fromkeys(TEXT_TYPES, ("bytes_contents", "object")),
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except (DecodeError, UnicodeError):
        raise BadInput("the message is not one that this method takes") from None


def is_typed(message: Any) -> bool:
    """Whether the request's values are in typed contents, so that its reply's should be too."""
    return not message.raw_input_contents and any(tensor.HasField("contents") for tensor in message.inputs)


def to_request(message: Any) -> Request:
    blobs = list(message.raw_input_contents)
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
        ours.data = memoryview(blobs[index]) if blobs else _typed_values(theirs)
    outputs = [Output(output.name, chosen_values(output.parameters)) for output in message.outputs]
    return Request(inputs, message.id, chosen_values(message.parameters), outputs)


def _typed_values(tensor: Any) -> Array:
    if tensor.datatype not in _CONTENTS:
        name, datatype = show(tensor.name), show(tensor.datatype)
        raise BadInput(f"input {name} has datatype {datatype}, which typed contents cannot hold")
    field, dtype = _CONTENTS[tensor.datatype]
    values = list(getattr(tensor.contents, field))
    return object_array(values) if dtype == "object" else np.array(values, dtype)


def to_response(inference: Inference, result: Mapping[str, Array], typed: bool) -> Any:
    model, wanted = inference.model, inference.state
    tensors = output_tensors(result, wanted, model.options.labels)
    response = MESSAGES["InferResponse"](
        model_name=model.name, model_version=model.version, id=inference.terms.id
    )
    set_parameters(response, reply_parameters(tensors, wanted))
    typed = typed and all(tensor.datatype in _CONTENTS for tensor in tensors)
    for tensor in tensors:
        array = tensor.array
        output = response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=array.shape)
        set_parameters(output, tensor.parameters)
        if not typed:  # Clients find an output's entry by its position, so one in shared memory has one too.
            response.raw_output_contents.append(b"" if tensor.is_shared else pack_tensor(array))
        elif not tensor.is_shared:
            values = byte_strings(array) if array.dtype.hasobject else array.ravel().tolist()
            getattr(output.contents, _CONTENTS[tensor.datatype][0]).extend(values)
    return response


def set_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
