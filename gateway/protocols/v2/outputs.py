"""From a model's result to the output tensors that a request asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import object_array, show

from ...wire.v2.messages import Request, count_in, flag_in
from ...wire.v2.tensors import Array, datatype_of, pack_tensor
from . import content_types
from .shared_memory import SharedMemory, Window


class Asked(Struct, frozen=True):
    """How one output is wanted."""

    binary: bool = False
    classes: int = 0
    content_type: str = ""
    window: Window | None = None


class Wanted(Struct, frozen=True):
    """How a request wants its reply."""

    named: dict[str, Asked] = {}
    otherwise: Asked = Asked()
    text_type: str = "BYTES"
    content_type: str | None = None  # The request's own. None unless the caller uses MLServer's codecs.
    samples: Sequence[str] = ()  # The names of inputs that were a row each.
    is_unbatched: bool = False  # The inputs came with no axis for rows, so the outputs get none.


class OutputTensor(Struct):
    name: str
    datatype: str
    array: Array
    parameters: dict[str, Any]
    binary: bool
    is_shared: bool  # Its data is in shared memory, and not in the reply.


PLAIN = Wanted()


def read_wishes(request: Request, binary: bool, memory: SharedMemory) -> dict[str, Asked]:
    named = {}
    for output in request.outputs or ():
        parameters = output.parameters or {}
        if output.name in named:
            raise BadInput(f"output {show(output.name)} is asked for twice")
        named[output.name] = Asked(
            flag_in(parameters, "binary_data", binary),
            count_in(parameters, "classification"),
            content_types.content_type_in(parameters, content_types.OUTPUT_TYPES),
            memory.window(parameters),
        )
    return named


def output_tensors(result: Mapping[str, Array], wanted: Wanted, labels: Sequence[str]) -> list[OutputTensor]:
    """Also writes those that are wanted in shared memory."""
    if wanted.samples and not wanted.named and len(result) == 1:
        (array,) = result.values()
        if len(array) == len(wanted.samples):
            rows = array[:, None] if array.ndim == 1 else array
            result = dict(zip(wanted.samples, rows, strict=True))
    return [_tensor(name, array, wanted, labels) for name, array in result.items()]


def reply_parameters(tensors: Sequence[OutputTensor], wanted: Wanted) -> dict[str, Any]:
    """What lets MLServer's codecs decode the whole reply. Other callers get none: it crashes Proteus's."""
    if wanted.content_type is None:
        return {}
    if len(tensors) == 1 and tensors[0].parameters.get("content_type") in ("np", "str"):
        return {"content_type": tensors[0].parameters["content_type"]}
    is_table = all(tensor.array.shape[1:] == (1,) for tensor in tensors)
    return {"content_type": "pd"} if is_table and len(tensors) > 1 else {}


def _tensor(name: str, array: Array, wanted: Wanted, labels: Sequence[str]) -> OutputTensor:
    asked = wanted.named.get(name, wanted.otherwise)
    parameters: dict[str, Any] = {}
    if asked.classes:
        array = _top_classes(name, array, asked.classes, labels)
    is_text = array.dtype.hasobject
    if asked.content_type not in ("", "np") and not is_text:
        raise BadInput(f"output {show(name)} holds numbers, so it cannot be sent as {asked.content_type}")
    content_type = asked.content_type
    if is_text and content_type != "base64" and (not asked.binary or wanted.content_type is not None):
        text = content_types.as_text(array)
        if text is not None:
            array = text
        elif asked.binary or asked.window is not None:
            content_type = content_type or "np"
        else:
            content_type = "base64"  # JSON has no other way to hold such bytes.
    if content_type == "base64":
        array = content_types.to_base64(array)
    if wanted.is_unbatched:
        array = array[0, ...]
    if wanted.content_type is not None:
        array = array[:, None] if array.ndim == 1 else array
        content_type = content_type or ("str" if is_text else "np")
    if content_type:
        parameters["content_type"] = content_type
    if asked.window is not None:
        parameters |= asked.window.write(pack_tensor(array), f"output {show(name)}")
    datatype = wanted.text_type if is_text else datatype_of(array)
    return OutputTensor(name, datatype, array, parameters, asked.binary, asked.window is not None)


def _top_classes(name: str, array: Array, count: int, labels: Sequence[str]) -> Array:
    if array.dtype.kind not in "iuf":
        raise BadInput(f"output {show(name)} does not hold numbers, so it has no classification")
    scores = array.reshape(len(array), array.size // len(array))
    is_float = array.dtype.kind == "f"
    # Either reversal is exact, keeps equal scores in order, and leaves NaN last.
    order = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, : min(count, array.size)]
    best = np.take_along_axis(scores, order, axis=1)
    texts = [
        (f"{score:f}:{index}" if is_float else f"{score}:{index}")
        + (f":{labels[index]}" if index < len(labels) else "")
        for score, index in zip(best.ravel().tolist(), order.ravel().tolist(), strict=True)
    ]
    return object_array(texts).reshape(order.shape)
