"""The Open Inference Protocol from a client's side: inputs as tensors, and replies as plain values."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from .http import HttpRequest
from .inputs import CSV, JSON, BenchInput

DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in (("INT", "i"), ("UINT", "u"))
    for size in (1, 2, 4, 8)
}
_INFERRED = {"b": "BOOL", "i": "INT64", "u": "UINT64", "f": "FP64"}


class Spec(Struct):
    """One input, as the model's metadata declares it."""

    name: str
    datatype: str
    shape: list[int] = []


def to_request(item: BenchInput, specs: Sequence[Spec]) -> dict[str, Any]:
    """The request's JSON form, with flat `data` that may hold bytes."""
    value = item.value()
    if isinstance(value, dict) and isinstance(tensors := value.get("inputs"), list):
        flat = [{**tensor, "data": np.ravel(np.array(tensor["data"], object)).tolist()} for tensor in tensors]
        return {**value, "inputs": flat}
    declared = {spec.name: spec for spec in specs}
    table = item.content_type == CSV or (isinstance(value, list) and value and isinstance(value[0], dict))
    if table and len(specs) != 1:
        value = {name: [[row[name]] for row in value] for name in value[0]}
    elif item.content_type == CSV:
        value = [list(row.values()) for row in value]
    if not isinstance(value, dict) or (len(specs) == 1 and specs[0].name not in value):
        if len(specs) > 1:
            raise ValueError(f"the model takes an object with the keys {', '.join(declared)}")
        value = {specs[0].name if specs else "input": value}
    return {"inputs": [_tensor(name, value[name], declared.get(name)) for name in declared or value]}


def _tensor(name: str, value: Any, spec: Spec | None) -> dict[str, Any]:
    datatype = spec.datatype if spec else _INFERRED.get(np.array(value).dtype.kind, "BYTES")
    if datatype != "BYTES" and datatype not in DTYPES:
        raise ValueError(f"input {name} has the datatype {datatype}, which cannot be written")
    if datatype != "BYTES" and isinstance(value, dict):
        value = list(value.values())
    array = np.array(value, DTYPES.get(datatype, object))
    rank = len(spec.shape) if spec and spec.shape else 2 if datatype != "BYTES" else 1
    shape = [1] * (rank - array.ndim) + list(array.shape)
    if len(shape) == rank + 1 and shape[-1] == 1:
        shape.pop()
    data = array.ravel().tolist()
    if datatype == "BYTES":
        data = [each if isinstance(each, str | bytes) else json.dumps(each) for each in data]
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def to_http(request: dict[str, Any], binary: bool) -> HttpRequest:
    """A file's bytes cannot be written in JSON, so they go in binary in any case."""
    tensors, blobs = [], []
    for tensor in request["inputs"]:
        if binary or (tensor["data"] and isinstance(tensor["data"][0], bytes)):
            blobs.append(pack(tensor))
            parameters = {**tensor.get("parameters", {}), "binary_data_size": len(blobs[-1])}
            tensor = {key: value for key, value in tensor.items() if key != "data"} | {
                "parameters": parameters
            }
        tensors.append(tensor)
    request = {**request, "inputs": tensors}
    if binary:
        request["parameters"] = {"binary_data_output": True, **request.get("parameters", {})}
    head = json.dumps(request, separators=(",", ":")).encode()
    if not blobs:
        return HttpRequest(head, {"content-type": JSON})
    headers = {"content-type": "application/octet-stream", "inference-header-content-length": str(len(head))}
    return HttpRequest(head + b"".join(blobs), headers)


def pack(tensor: dict[str, Any]) -> bytes:
    if tensor["datatype"] != "BYTES":
        return np.array(tensor["data"], DTYPES[tensor["datatype"]]).tobytes()
    items = (item.encode() if isinstance(item, str) else item for item in tensor["data"])
    return b"".join(struct.pack("<I", len(item)) + item for item in items)


def unpack(datatype: str, raw: bytes) -> Any:
    if datatype in DTYPES:
        return np.frombuffer(raw, DTYPES[datatype]).tolist()
    if datatype != "BYTES":
        return raw
    items, at = [], 0
    while at < len(raw):
        end = at + 4 + int.from_bytes(raw[at : at + 4], "little")
        items.append(_maybe_json(raw[at + 4 : end]))
        at = end
    return items


def outputs(reply: dict[str, Any], binary: bytes) -> dict[str, Any]:
    """What must be the same alone and under load. The reply's `id` and parameters need not be."""
    found, at = {}, 0
    for tensor in reply["outputs"]:
        data = tensor.get("data")
        if data is None:
            size = tensor["parameters"]["binary_data_size"]
            data, at = unpack(tensor["datatype"], binary[at : at + size]), at + size
        elif tensor["datatype"] == "BYTES":
            data = list(map(_maybe_json, data))
        found[tensor["name"]] = [tensor["shape"], data]
    return found


def _maybe_json(item: Any) -> Any:
    """Results that are objects travel as JSON text, and their floats deserve the tolerance too."""
    try:
        return json.loads(item) if item[:1] in ("{", "[", b"{", b"[") else item
    except (ValueError, TypeError):
        return item
