"""Merges the Open Inference Protocol's `infer`, with JSON tensors, binary ones, or both.

In its trees a tensor is a description that belongs to no row, and the bytes of each row.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..runners.upstream.link import Fields, UpstreamResponse
from ..wire import rows
from ..wire.rows import Mismatch, Tree, open_list, open_object, value_of
from ..wire.v2.tensors import JSON_LENGTH
from .dialects import Dialect, Reading, Unmergeable
from .sharing import Extras

_WIDTHS = {"BOOL": 1, "BF16": 2} | {
    f"{kind}{bits}": bits // 8 for kind in ("INT", "UINT", "FP") for bits in (8, 16, 32, 64)
}
_REQUEST_FIELDS = {"id", "parameters", "inputs", "outputs"}
_TENSOR_FIELDS = {"name", "shape", "datatype", "parameters", "data"}
_UNMERGEABLE = (b'"sequence_', b'"shared_memory_', b"\\u")  # An escape could spell either.
_read_shape = msgspec.json.Decoder(list[int]).decode


class _About(Struct, frozen=True):
    fields: tuple[tuple[str, bytes], ...]  # All but the shape and the data.
    row_shape: tuple[int, ...]
    nesting: tuple[int, ...] | None  # Of a row's JSON: () for flat. None for binary.
    parameters: tuple[tuple[str, bytes], ...] = ()  # Of a binary tensor, less its size.


class OpenInference(Dialect):
    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        fields, binary = _open(body, headers.get(JSON_LENGTH))
        request_id = fields.pop("id", None)
        tensors = _tensors(fields.pop("inputs"), binary)
        abouts = tuple([tensor["about"] for tensor in tensors.values()])
        (count,) = {len(tensor["rows"]) for tensor in tensors.values()}
        others = tuple(sorted([(name, bytes(raw)) for name, raw in fields.items()]))
        settings = b"".join([raw for _, raw in chain(others, *(a.fields + a.parameters for a in abouts))])
        if (
            not fields.keys() <= _REQUEST_FIELDS
            or any(name not in _TENSOR_FIELDS for about in abouts for name, _ in about.fields)
            or any(sign in settings for sign in _UNMERGEABLE)
            or (
                request_id is not None
                and type(given := value_of(request_id)) is not str
                and given is not None
            )
        ):
            raise Unmergeable
        named = request_id is not None and value_of(request_id)
        return Reading(
            {**fields, "inputs": tensors}, count, (others, abouts), id=request_id if named else None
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
    size = len(body) if header_length is None else int(header_length)
    if not 0 < size <= len(body):
        raise Unmergeable("the length of its JSON is wrong")
    return open_object(rows.read(body[:size])), memoryview(body)[size:]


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
            data, binary = (
                _binary_rows(binary[:size], value_of(fields["datatype"]), count, width),
                binary[size:],
            )
        about = _About(_frozen(fields), tuple(row_shape), nesting, _frozen(parameters))
        tensors[position] = {"about": about, "rows": data}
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


def _binary_rows(data: memoryview, datatype: str, count: int, width: int) -> list[Any]:
    if datatype != "BYTES":
        step = width * _WIDTHS[datatype]
        if step * count != len(data):
            raise Unmergeable("a tensor's bytes do not fill its shape")
        return [data[start : start + step] for start in range(0, len(data), step)]
    marks = [0]
    while marks[-1] + 4 <= len(data):
        marks.append(marks[-1] + 4 + int.from_bytes(data[marks[-1] : marks[-1] + 4], "little"))
    if marks[-1] != len(data) or len(marks) - 1 != count * width:
        raise Unmergeable("a tensor's bytes do not fill its shape")
    return [data[start:stop] for start, stop in pairwise(marks[::width])]


def _write(tree: Tree, name: str) -> tuple[bytes, Fields]:
    entries, binary = [], []
    for tensor in tree[name].values():
        about, data = tensor["about"], tensor["rows"]
        entry: dict[str, Any] = {field: Raw(raw) for field, raw in about.fields}
        entry["shape"] = [len(data), *about.row_shape]
        if about.nesting is None:
            binary += data
            size = {"binary_data_size": sum(map(len, data))}
            entry["parameters"] = {field: Raw(raw) for field, raw in about.parameters} | size
        else:
            entry["data"] = Raw(b"[%b]" % b",".join(data))
        entries.append(entry)
    header = rows.write({**tree, name: entries})
    if not binary:
        return header, []
    return b"".join([header, *binary]), [(JSON_LENGTH, str(len(header)))]
