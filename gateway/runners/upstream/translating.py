"""Says a batch of JSON items in an upstream's protocol, and reads its results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from carpool.handlers import jsonio
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import from_lists, object_array, text_if_utf8

from ...wire import mlflow, openai, tfserving
from ...wire.rows import UNREADABLE, Mismatch
from ...wire.v2.messages import Input
from ...wire.v2.rest import Body, read_reply, write_request, write_tensor
from ...wire.v2.tensors import DTYPES, JSON_LENGTH, TEXT_TYPES, Array, datatype_of, read_tensor
from .link import UpstreamRequest, UpstreamResponse
from .replica import UpstreamServer

_BINARY_ONLY = {"FP16", "BF16"}  # Triton has no JSON for them.
_MAX_METADATA_BYTES = 4 << 20


class Translator(ABC):
    takes_parameters = True

    async def greet(self, replica: UpstreamServer) -> None:  # noqa: B027 (most protocols have nothing to ask)
        """Learn what is needed of a replica that has come up."""

    @abstractmethod
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body: ...

    def load(self, response: UpstreamResponse, limits: InputLimits) -> Any:
        return jsonio.loads(response.body, limits)

    @abstractmethod
    def read(self, reply: Any) -> Any:
        """What a model would have returned. May raise `Mismatch` or any of `rows.UNREADABLE`."""


def _json(document: Any) -> Body:
    return jsonio.dumps(document, nan_tokens=True), []


class ToPredict(Translator):
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body:
        return _json(tfserving.write_request(jsonio.wrap_b64(items), parameters))

    def read(self, reply: Any) -> Any:
        return jsonio.unwrap_b64(reply[tfserving.RESULT_KEYS["instances"]])


class ToInvocations(Translator):
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body:
        return _json(mlflow.write_request(items, parameters, as_records=type(items[0]) is dict))

    def read(self, reply: Any) -> Any:
        return reply[mlflow.RESULT_KEY]


class ToEmbeddings(Translator):
    def __init__(self, model: str) -> None:
        self._model = model

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body:
        # A lone list of numbers would be read as one text's tokens.
        texts = [[item] if type(item) is int else item for item in items]
        return _json(openai.write_request(self._model, texts, parameters))

    def read(self, reply: Any) -> Any:
        return openai.read_vectors(reply)


class ToListRoute(Translator):
    def __init__(self, request_field: str | None, reply_field: str | None) -> None:
        self._request_field, self._reply_field = request_field, reply_field
        self.takes_parameters = request_field is not None

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body:
        return _json(items if self._request_field is None else {**parameters, self._request_field: items})

    def read(self, reply: Any) -> Any:
        if self._reply_field is not None:
            return reply[self._reply_field]
        if type(reply) is not dict:
            return reply
        lists = [value for value in reply.values() if type(value) is list]
        if len(lists) != 1:
            raise Mismatch(f"the reply has {len(lists)} lists; name the results in init.response_field")
        return lists[0]


class ToOpenInference(Translator):
    """An item that is an object gives a tensor for each field; any other gives one tensor."""

    def __init__(self, metadata: UpstreamRequest, limits: InputLimits) -> None:
        self._metadata, self._limits = metadata, limits
        self._declared: dict[str, tuple[str | None, int]] = {}  # Each input's dtype and rank.
        self._binary_reply = False

    async def greet(self, replica: UpstreamServer) -> None:
        response = await replica.fetch(self._metadata, _MAX_METADATA_BYTES)
        with suppress(*UNREADABLE):  # Many servers describe nothing, and take what they are given.
            metadata = jsonio.loads(response.body, self._limits)
            dtypes = DTYPES | {"BYTES": "bytes"}
            self._declared = {
                one["name"]: (dtypes.get(one["datatype"]), len(one["shape"])) for one in metadata["inputs"]
            }
            self._binary_reply = any(one["datatype"] in _BINARY_ONLY for one in metadata["outputs"])

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Body:
        if type(items[0]) is dict and items[0].keys() != {"b64"}:
            if any(type(item) is not dict or item.keys() != items[0].keys() for item in items):
                raise BadInput("every row must be an object with the same fields")
            columns = {name: [item[name] for item in items] for name in items[0]}
        else:
            columns = {next(iter(self._declared), "input-0"): items}
        request = {"inputs": [self._tensor(name, values) for name, values in columns.items()]}
        return write_request(request | ({"parameters": parameters} if parameters else {}), self._binary_reply)

    def _tensor(self, name: str, values: list[Any]) -> dict[str, Any]:
        dtype, rank = self._declared.get(name, (None, 0))
        array = _text_where_utf8(from_lists(values, dtype, name, self._limits))
        if rank == array.ndim + 1:
            array = array[..., None]
        holds_bytes = array.dtype.hasobject and bytes in map(type, array.flat)
        return write_tensor(name, array, binary=holds_bytes or datatype_of(array) in _BINARY_ONLY)

    def load(self, response: UpstreamResponse, limits: InputLimits) -> list[Input]:
        return read_reply(response.body, response.header(JSON_LENGTH), limits)

    def read(self, reply: list[Input]) -> Any:
        return {tensor.name: self._array(tensor) for tensor in reply}

    def _array(self, tensor: Input) -> Array:
        data = tensor.data
        if tensor.datatype not in TEXT_TYPES or type(data) is not list:
            return _text_where_utf8(read_tensor(tensor, self._limits, "output"))
        while data and type(data[0]) is list:
            data = [element for row in data for element in row]
        return object_array(data).reshape(tensor.shape)  # Some servers put any JSON values here.


def _text_where_utf8(array: Array) -> Array:
    if not array.dtype.hasobject:
        return array
    return object_array(list(map(text_if_utf8, array.flat))).reshape(array.shape)
