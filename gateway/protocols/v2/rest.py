"""`infer` and `infer_stream`: tensors as JSON, or as bytes that follow the JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import structs

from carpool.handlers import jsonio
from carpool.handlers.compression import compress
from carpool.handlers.errors import BadInput
from carpool.handlers.results import SOLE_OUTPUT
from carpool.handlers.tensors import object_array

from ...config.options import ServerOptions
from ...serving.description import ModelDescription
from ...serving.request import Inference, RequestOptions
from ...wire.http import Reply
from ...wire.v2.messages import Input, Request, convert
from ...wire.v2.rest import attach_binary, detach_binary, join_body, json_length, split_body, write_tensor
from ...wire.v2.tensors import DATATYPES, JSON_LENGTH
from ..base import MAX_REQUEST_ID_CHARS, Protocol
from . import json_fast_path
from .inference import FLAT, to_inference
from .inputs import inline_bytes
from .options import new_id
from .outputs import PLAIN, OutputTensor, output_tensors, reply_parameters
from .shared_memory import SharedMemory

MAX_COMPRESSED_BYTES = 2 << 20  # It is done on the event loop, where more would hold up other callers.

_encode = jsonio.encode


class Infer(Protocol):
    reads = (JSON_LENGTH, "accept-encoding")
    streams = False
    priority_in_body = True

    def __init__(
        self, model: ModelDescription, headers: Mapping[str, str], memory: SharedMemory, server: ServerOptions
    ) -> None:
        self.model = model
        self._memory = memory
        self._json_length = json_length(headers.get(JSON_LENGTH))
        self._fast_path = json_fast_path.fast_path_reader(model) if self._json_length is None else None
        # Most clients list every coding that they know, unasked. One that names just one means it.
        coding = headers.get("accept-encoding", "").strip().lower()
        self._coding = coding if coding in ("gzip", "deflate") and not self.streams else None
        self._opening = b'{"model_name":%b,"model_version":%b,"id":' % (
            _encode(model.name),
            _encode(model.version),
        )
        is_binary = self._json_length is not None and self._json_length <= model.decoder.inline_bytes
        self.inline_bytes = inline_bytes(model, server, is_binary)

    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        if (
            self._fast_path is not None
            and len(body) <= json_fast_path.MAX_BODY_BYTES
            and (read := self._fast_path(body))
        ):
            decoded, request_id = read
            if not request_id or len(request_id) <= MAX_REQUEST_ID_CHARS:
                if request_id or not options.id:
                    options = structs.replace(options, id=request_id or new_id())
                return Inference(self.model, decoded, FLAT, options, "", self.streams, PLAIN)
        length = self._json_length
        if length == 0:
            raw = Request([_raw_input(self.model, body)], None, {"binary_data_output": True})
            return self._start(raw, options)
        text, rest = split_body(body, length)
        return self.parse_json(jsonio.loads(text, self.model.limits), rest, options)

    def parse_json(self, value: Any, rest: memoryview, options: RequestOptions) -> Inference:
        request = convert(value, Request)
        attach_binary(rest, request.inputs)
        return self._start(request, options)

    def _start(self, request: Request, options: RequestOptions) -> Inference:
        inference = to_inference(self.model, request, options, self._memory)
        if self.streams:
            wanted = inference.state
            if wanted.otherwise.binary or any(one.binary or one.window for one in wanted.named.values()):
                raise BadInput("a stream's events are JSON, so outputs cannot be binary or in shared memory")
            inference.streams = True
        return inference

    def render(self, inference: Inference, result: Any) -> Reply:
        if type(result) is tuple:
            dtype, shape, data = result
            request_id = _encode(inference.options.id)
            reply = Reply(b"%b%b%b%b}]}" % (self._opening, request_id, _sole_output(dtype, shape), data))
        else:
            reply = self.render_result(inference, result)
        if self._coding is not None and len(reply.body) <= MAX_COMPRESSED_BYTES:
            reply.body = compress(reply.body, self._coding)
            reply.headers = [*reply.headers, ("content-encoding", self._coding)]
        return reply

    def render_result(self, inference: Inference, result: Any) -> Reply:
        tensors = output_tensors(result, inference.state, self.model.options.labels)
        outputs = list(map(_write_output, tensors))
        blobs = detach_binary(outputs)
        parameters = reply_parameters(tensors, inference.state)
        text = b'%b%b%b,"outputs":%b}' % (
            self._opening,
            _encode(inference.options.id),
            b',"parameters":' + _encode(parameters) if parameters else b"",
            _encode(outputs),
        )
        body, headers = join_body(text, blobs)
        return Reply(body, "application/octet-stream", headers) if blobs else Reply(body)


class InferStream(Infer):
    streams = True


def _write_output(tensor: OutputTensor) -> dict[str, Any]:
    if tensor.is_shared:
        output = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.array.shape}
    else:
        output = write_tensor(tensor.name, tensor.array, tensor.binary, tensor.datatype)
    return output | {"parameters": tensor.parameters} if tensor.parameters else output


@lru_cache(maxsize=1024)
def _sole_output(dtype: str, shape: tuple[int, ...]) -> bytes:
    """All between a reply's id and its data."""
    outline = _encode({"name": SOLE_OUTPUT, "datatype": DATATYPES[dtype], "shape": shape})
    return b',"outputs":[%b,"data":' % outline[:-1]


def _raw_input(model: ModelDescription, body: bytes) -> Input:
    """A body with no JSON at all, whose type and shape the model must declare."""
    spec, *others = model.signature.inputs
    if not others and (spec.kind in ("json", "image", "audio", "bytes") or spec.dtype in ("str", "bytes")):
        return Input(spec.name, [1], "BYTES", object_array([body]))
    if others or spec.dtype is None or spec.shape is None or not math.prod(spec.shape):
        raise BadInput(f"{JSON_LENGTH} 0 needs a model with one input, of declared dtype and shape")
    shape = [1 if -1 in spec.shape else -1, *spec.shape]
    return Input(spec.name, shape, DATATYPES[spec.dtype], memoryview(body))
