"""Merges the Open Inference Protocol's `infer`, with JSON tensors, binary ones, or both.

In its trees a tensor is a description that belongs to no row, and the bytes of each row.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..runners.upstream.link import Fields, UpstreamResponse
from ..wire import rows
from ..wire.rows import Mismatch, Tree, open_list, open_object, value_of
from ..wire.v2.rest import join_body, json_length, split_body
from ..wire.v2.tensors import JSON_LENGTH, binary_rows
from .dialects import Dialect, Reading, Unmergeable
from .sharing import Extras

_REQUEST_FIELDS = {"id", "parameters", "inputs", "outputs"}
_TENSOR_FIELDS = {"name", "shape", "datatype", "parameters", "data"}
_UNMERGEABLE = (b'"sequence_', b'"shared_memory_', b"\\u")  # An escape could spell either.
_read_shape = msgspec.json.Decoder(list[int]).decode


class _Description(Struct, frozen=True):
    fields: tuple[tuple[str, bytes], ...]  # All but the shape and the data.
    row_shape: tuple[int, ...]
    nesting: tuple[int, ...] | None  # Of a row's JSON: () for flat. None for binary.
    parameters: tuple[tuple[str, bytes], ...] = ()  # Of a binary tensor, less its size.


class OpenInference(Dialect):
    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        fields, binary = _open(body, headers.get(JSON_LENGTH))
        request_id = fields.pop("id", None)
        given_id = None if request_id is None else value_of(request_id)
        tensors = _tensors(fields.pop("inputs"), binary)
        descriptions = tuple([tensor["description"] for tensor in tensors.values()])
        (count,) = {len(tensor["rows"]) for tensor in tensors.values()}
        others = tuple(sorted([(name, bytes(raw)) for name, raw in fields.items()]))
        described = [one.fields + one.parameters for one in descriptions]
        settings = b"".join([raw for _, raw in chain(others, *described)])
        if (
            not fields.keys() <= _REQUEST_FIELDS
            or any(
                name not in _TENSOR_FIELDS for description in descriptions for name, _ in description.fields
            )
            or any(sign in settings for sign in _UNMERGEABLE)
            or not isinstance(given_id, str | None)
        ):
            raise Unmergeable
        return Reading(
            {**fields, "inputs": tensors}, count, (others, descriptions), id=request_id if given_id else None
        )

    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        fields, binary = _open(response.body, response.header(JSON_LENGTH))
        tensors = _tensors(fields["outputs"], binary)
        if (found := {len(tensor["rows"]) for tensor in tensors.values()}) != {count}:
            raise Mismatch(f"the reply's outputs have {sorted(found)} rows for {count} rows")
        return {
            name: tensors if name == "outputs" else extras.sort(raw, (name,), count, alone)
            for name, raw in fields.items()
        }

    def write_request(self, tree: Tree) -> tuple[bytes, Fields]:
        return _write(tree, "inputs")

    def write_reply(self, tree: Tree, request_id: Raw | None) -> tuple[bytes, Fields]:
        if request_id is not None:
            tree = {**tree, "id": request_id}
        elif "id" in tree and value_of(tree["id"]):  # The upstream made one up for the batch.
            tree = {**tree, "id": str(uuid.uuid4())}
        return _write(tree, "outputs")


def _open(body: bytes, header_length: str | None) -> tuple[dict[str, Raw], memoryview]:
    text, binary = split_body(body, json_length(header_length))
    return open_object(rows.read(text)), binary


def _tensors(raw: Raw, binary: memoryview) -> dict[int, Tree]:
    """A tensor whose data does not fill its shape exactly would shift its neighbours' rows."""
    tensors = {}
    for position, entry in enumerate(open_list(raw)):
        fields = open_object(entry)
        count, *row_shape = _read_shape(fields.pop("shape"))
        if min([count, *row_shape]) < 1:
            raise Unmergeable("a tensor is empty")
        width, nesting, parameters = math.prod(row_shape), None, {}
        if "data" in fields:
            data, nesting = _json_rows(fields.pop("data"), count, width)
        else:
            parameters = open_object(fields.pop("parameters"))
            size = value_of(parameters.pop("binary_data_size"))
            if type(size) is not int or not 0 < size <= len(binary):
                raise Unmergeable("a tensor's bytes are missing")
            data = binary_rows(binary[:size], value_of(fields["datatype"]), count, width)
            binary = binary[size:]
        description = _Description(_frozen(fields), tuple(row_shape), nesting, _frozen(parameters))
        tensors[position] = {"description": description, "rows": data}
    if binary:
        raise Unmergeable("there are bytes that belong to no tensor")
    return tensors


def _frozen(fields: dict[str, Raw]) -> tuple[tuple[str, bytes], ...]:
    return tuple(sorted([(name, bytes(raw)) for name, raw in fields.items()]))


def _json_rows(raw: Raw, count: int, width: int) -> tuple[list[Any], tuple[int, ...]]:
    sizes, level = [], [value_of(raw)]
    while list in (kinds := set(map(type, level))):
        if len(kinds) > 1 or len(lengths := set(map(len, level))) > 1:
            raise Unmergeable("a tensor is ragged")
        sizes.append(lengths.pop())
        level = list(chain.from_iterable(level))
    if not sizes or len(level) != count * width or (len(sizes) > 1 and sizes[0] != count):
        raise Unmergeable("a tensor's data does not fill its shape")
    if count == 1:
        return [memoryview(raw)[1:-1]], tuple(sizes[1:])
    entries = open_list(raw)
    if len(entries) == count:
        return entries, tuple(sizes[1:])
    return [b",".join(entries[start : start + width]) for start in range(0, len(entries), width)], ()


def _write(tree: Tree, name: str) -> tuple[bytes, Fields]:
    entries, binary = [], []
    for tensor in tree[name].values():
        description, data = tensor["description"], tensor["rows"]
        entry: dict[str, Any] = {field: Raw(raw) for field, raw in description.fields}
        entry["shape"] = [len(data), *description.row_shape]
        if description.nesting is None:
            binary += data
            size = {"binary_data_size": sum(map(len, data))}
            entry["parameters"] = {field: Raw(raw) for field, raw in description.parameters} | size
        else:
            entry["data"] = Raw(b"[%b]" % b",".join(data))
        entries.append(entry)
    return join_body(rows.write({**tree, name: entries}), binary)
