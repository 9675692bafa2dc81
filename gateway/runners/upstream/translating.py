"""Says a batch of JSON items in an upstream's protocol, and reads its results."""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from carpool.handlers import jsonio
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import from_lists, object_array, text_if_utf8

from ...wire.rows import UNREADABLE, Mismatch
from ...wire.v2.tensors import JSON_LENGTH
from .link import Fields, UpstreamRequest
from .replica import UpstreamServer

Message = tuple[bytes, Fields]

_DTYPES = {"BOOL": "bool", "BYTES": "bytes"} | {
    f"{word}{bits}": f"{kind}{bits}"
    for word, kind in (("INT", "int"), ("UINT", "uint"), ("FP", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()} | {"object": "BYTES"}
_MAX_METADATA_BYTES = 4 << 20


class Translator(ABC):
    takes_parameters = True

    async def greet(self, replica: UpstreamServer) -> None:  # noqa: B027 (most protocols have nothing to ask)
        """Learn what is needed of a replica that has come up."""

    @abstractmethod
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message: ...

    @abstractmethod
    def read(self, reply: Any) -> Any:
        """What a model would have returned. May raise `Mismatch` or any of `rows.UNREADABLE`."""


def _json(document: Any) -> Message:
    return jsonio.dumps(document, nan_tokens=True), []


class ToPredict(Translator):
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message:
        return _json(
            {"instances": jsonio.wrap_b64(items)} | ({"parameters": parameters} if parameters else {})
        )

    def read(self, reply: Any) -> Any:
        return jsonio.unwrap_b64(reply["predictions"])


class ToInvocations(Translator):
    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message:
        name = "dataframe_records" if type(items[0]) is dict else "inputs"
        return _json({name: items} | ({"params": parameters} if parameters else {}))

    def read(self, reply: Any) -> Any:
        return reply["predictions"]


class ToEmbeddings(Translator):
    def __init__(self, model: str) -> None:
        self._model = model

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message:
        # A lone list of numbers would be read as one text's tokens.
        texts = [[item] if type(item) is int else item for item in items]
        return _json({**parameters, "model": self._model, "input": texts})

    def read(self, reply: Any) -> Any:
        by_index = {entry["index"]: entry["embedding"] for entry in reply["data"]}
        vectors = [by_index[index] for index in range(len(reply["data"]))]
        return [np.frombuffer(base64.b64decode(v), "<f4").tolist() if type(v) is str else v for v in vectors]


class ToListRoute(Translator):
    def __init__(self, request_field: str | None, reply_field: str | None) -> None:
        self._request_field, self._reply_field = request_field, reply_field
        self.takes_parameters = request_field is not None

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message:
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

    async def greet(self, replica: UpstreamServer) -> None:
        response = await replica.fetch(self._metadata, _MAX_METADATA_BYTES)
        with suppress(*UNREADABLE):  # Many servers describe nothing, and take what they are given.
            inputs = jsonio.loads(response.body, self._limits)["inputs"]
            self._declared = {
                one["name"]: (_DTYPES.get(one["datatype"]), len(one["shape"])) for one in inputs
            }

    def write(self, items: list[Any], parameters: dict[str, Any]) -> Message:
        if type(items[0]) is dict and items[0].keys() != {"b64"}:
            if any(type(item) is not dict or item.keys() != items[0].keys() for item in items):
                raise BadInput("every row must be an object with the same fields")
            columns = {name: [item[name] for item in items] for name in items[0]}
        else:
            columns = {next(iter(self._declared), "input-0"): items}
        inputs, binary = [], []
        for name, values in columns.items():
            dtype, rank = self._declared.get(name, (None, 0))
            array = from_lists(values, dtype, name, self._limits)
            shape = [*array.shape, 1] if rank == array.ndim + 1 else list(array.shape)
            tensor: dict[str, Any] = {"name": name, "shape": shape, "datatype": _DATATYPES[array.dtype.name]}
            if isinstance(data := _data(array), bytes):
                binary.append(data)
                inputs.append(tensor | {"parameters": {"binary_data_size": len(data)}})
            else:
                inputs.append(tensor | {"data": data})
        header, _ = _json({"inputs": inputs} | ({"parameters": parameters} if parameters else {}))
        return b"".join([header, *binary]), [(JSON_LENGTH, str(len(header)))] if binary else []

    def read(self, reply: Any) -> Any:
        outputs = {}
        for tensor in reply["outputs"]:
            dtype, data = _DTYPES[tensor["datatype"]], tensor["data"]
            array = _elements(data) if dtype == "bytes" else from_lists(data, dtype, "output", self._limits)
            outputs[tensor["name"]] = array.reshape(tensor["shape"])
        return outputs


def _data(array: NDArray[Any]) -> list[Any] | bytes:
    """JSON, unless the protocol has none for these values."""
    if array.dtype == np.float16:
        return array.astype("<f2").tobytes()
    values: list[Any] = array.reshape(-1).tolist()
    if not array.dtype.hasobject:
        return values
    texts = list(map(text_if_utf8, values))
    if bytes not in map(type, texts):
        return texts
    return b"".join(len(value).to_bytes(4, "little") + value for value in values)


def _elements(data: list[Any]) -> NDArray[Any]:
    while data and type(data[0]) is list:
        data = [element for row in data for element in row]
    return object_array(data)
