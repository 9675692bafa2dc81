"""The short cut for small requests with no `parameters`, which most clients send over and over.

A request's outline is its message without the id and the values. The first request with an outline goes
the general way, and what that made of it is kept as a `Plan`. The same is done for replies. Nothing here
reports a fault: whatever it cannot take goes the general way, which gives the same for all that both take.
On four floats it saves about an eighth of the front's time for each call.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from carpool.handlers.contract import Decoded

from ...config.options import ServerOptions
from ...protocols.v2.inputs import inline_bytes, read_inputs
from ...protocols.v2.options import request_options
from ...protocols.v2.shared_memory import SharedMemory
from ...serving.description import ModelName
from ...serving.models import Models
from ...serving.request import Inference, RequestOptions
from ...wire.grpc.schema import MESSAGES
from ...wire.v2.messages import Input, Request
from ...wire.v2.tensors import DTYPES, Array, pack_tensor
from .messages import CONTENTS, fill_contents, to_response, typed_values

MAX_MESSAGE_BYTES = 32 << 10

_MAX_OUTLINE_BYTES = 1 << 10
_MAX_PLANS = 1024
_MAX_REPLY_OUTLINES = 64  # For each plan.
_STRUCT_CODES = {np.dtype(code).name: code for code in "dfqihbQIHB"}

_parse_request = MESSAGES["ModelInferRequest"].FromString
_parse_response = MESSAGES["ModelInferResponse"].FromString


class Plan:
    """What requests with one outline have in common."""

    def __init__(
        self, message: Any, inference: Inference, typed: bool, memory: SharedMemory, server: ServerOptions
    ) -> None:
        self.model, self.typed = inference.model, typed
        self.model_name = ModelName(message.model_name, message.model_version or None)
        self.inline_bytes = inline_bytes(self.model, server, binary=not typed)
        self._memory = memory
        self._form, self._parameters, self._wanted = inference.form, inference.parameters, inference.state
        self._inputs = [(tensor.name, list(tensor.shape), tensor.datatype) for tensor in message.inputs]
        self._reply_outlines: dict[Hashable, bytes] = {}
        self._rows, self._row_type = inference.decoded.rows, inference.decoded.key
        self._packed_bytes = _packed_bytes(inference, self._inputs[0][2])
        self.is_packed = self._packed_bytes is not None
        if typed and self._packed_bytes is not None:
            self._field, dtype = CONTENTS[self._inputs[0][2]][0], DTYPES[self._inputs[0][2]]
            count = self._packed_bytes // np.dtype(dtype).itemsize
            self._pack = struct.Struct(f"={count}{_STRUCT_CODES[dtype]}").pack

    def inference(self, values: Any, options: RequestOptions) -> Inference:
        """`values` are the raw contents, or the one input's typed contents."""
        decoded = self._from_contents(values) if self.typed else self._from_blobs(values)
        return Inference(self.model, decoded, self._form, options, self._parameters, False, self._wanted)

    def _from_blobs(self, blobs: list[bytes]) -> Decoded:
        if len(blobs[0]) == self._packed_bytes:
            return Decoded((self._row_type, blobs[0]), self._rows, self._row_type)
        return self._from_values([memoryview(blob) for blob in blobs])

    def _from_contents(self, contents: Any) -> Decoded:
        if self.is_packed:
            packed = self._pack(*getattr(contents, self._field))
            return Decoded((self._row_type, packed), self._rows, self._row_type)
        name, _, datatype = self._inputs[0]
        return self._from_values([typed_values(name, datatype, contents)])

    def _from_values(self, values: list[Any]) -> Decoded:
        inputs = [Input(*described, data) for described, data in zip(self._inputs, values, strict=True)]
        return read_inputs(self.model, Request(inputs), "", self._memory)

    def response(self, inference: Inference, result: Mapping[str, Array]) -> Any:
        key = tuple([(name, array.dtype, array.shape) for name, array in result.items()])
        outline = self._reply_outlines.get(key)
        if outline is None:
            response = to_response(inference, result, self.typed)
            fell_back_to_raw = self.typed and response.raw_output_contents
            if len(self._reply_outlines) < _MAX_REPLY_OUTLINES and not fell_back_to_raw:
                self._reply_outlines[key] = _reply_outline(response)
            return response
        response = _parse_response(outline)
        response.id = inference.options.id
        if self.typed:
            for output, array in zip(response.outputs, result.values(), strict=True):
                fill_contents(output, array)
        else:
            response.raw_output_contents.extend(map(pack_tensor, result.values()))
        return response


class TakenApart(Struct, gc=False):
    plan: Plan
    request_id: str
    values: Any

    def inference(self, options: RequestOptions) -> Inference | None:
        try:
            return self.plan.inference(self.values, request_options(options, self.request_id, {}))
        except Exception:  # The general way meets it again, and reports it.
            return None


class Plans:
    def __init__(self, models: Models, memory: SharedMemory) -> None:
        self._memory, self._server = memory, models.settings.server
        self._plans: dict[Hashable, Plan] = {}
        models.on_change.append(self._plans.clear)

    def find(self, data: bytes) -> TakenApart | None:
        if len(data) > MAX_MESSAGE_BYTES:
            return None
        try:
            outline, request_id, values = _take_apart(data)
        except Exception:  # The general way meets it again, and reports it.
            return None
        plan = self._plans.get(outline)
        return None if plan is None else TakenApart(plan, request_id, values)

    def learn(self, data: bytes, message: Any, inference: Inference, typed: bool) -> None:
        """From a request that the general way has decoded, with no await since it found the model."""
        if len(data) > MAX_MESSAGE_BYTES or inference.state.samples or inference.state.is_unbatched:
            return
        if any(part.parameters for part in (message, *message.inputs, *message.outputs)):
            return
        is_plain = len(message.inputs) == 1 if typed else bool(message.raw_input_contents)
        outline = _take_apart(data)[0]
        if is_plain and outline not in self._plans and len(outline[0]) <= _MAX_OUTLINE_BYTES:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[outline] = Plan(message, inference, typed, self._memory, self._server)


def _take_apart(data: bytes) -> tuple[tuple[bytes, int], str, Any]:
    """A request's outline, its id and its values."""
    message = _parse_request(data)
    request_id, values = message.id, message.raw_input_contents[:]
    blob_count = len(values)
    message.id = ""
    if blob_count:
        message.ClearField("raw_input_contents")
    elif len(inputs := message.inputs) == 1 and (tensor := inputs[0]).HasField("contents"):
        values = tensor.contents
        tensor.ClearField("contents")
        blob_count = -1
    return (message.SerializeToString(), blob_count), request_id, values


def _packed_bytes(inference: Inference, datatype: str) -> int | None:
    """The length of the model's input, if that is simply the one tensor's bytes."""
    data = inference.decoded.data
    if [spec.kind for spec in inference.model.signature.inputs] != ["array"] or type(data) is not tuple:
        return None
    (dtype, _), packed = data
    return len(packed) if dtype == DTYPES.get(datatype) and dtype in _STRUCT_CODES else None


def _reply_outline(response: Any) -> bytes:
    outline = _parse_response(response.SerializeToString())
    outline.ClearField("id")
    outline.ClearField("raw_output_contents")
    for output in outline.outputs:
        output.ClearField("contents")
    return bytes(outline.SerializeToString())
