"""The short cut for the commonest JSON requests: a few numbers, or one row of a table, and no options.

It never reports a fault. Whatever it cannot take goes the general way, which gives the same input for
all that both can take.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from carpool.handlers.contract import Decoded
from carpool.handlers.schema import TensorRole

from ...serving.description import ModelDescription
from ...wire.v2.messages import Input
from ...wire.v2.tensors import DTYPES, read_tensor

MAX_BODY_BYTES = 16 << 10

_MAX_OUTLINES = 256
_NOT_TAKEN = (msgspec.DecodeError, struct.error, ValueError, OverflowError)
_CELL_TYPES = {"FP64": float, "INT64": int, "BOOL": bool, "BYTES": str}
_ONE_CELL = ((1,), (1, 1))
_STRUCT_CODES = {np.dtype(code).name: code for code in "dfqihbQIHB"}


class _Numbers(Struct, forbid_unknown_fields=True, gc=False):
    name: str
    shape: tuple[int, ...]
    datatype: str
    data: list[int | float]


class _ArrayRequest(Struct, forbid_unknown_fields=True, gc=False):
    inputs: tuple[_Numbers]
    id: str | None = None


class _Cell(Struct, forbid_unknown_fields=True, gc=False):
    name: str
    shape: tuple[int, ...]
    datatype: str
    data: tuple[float | int | bool | str]


class _RowRequest(Struct, forbid_unknown_fields=True, gc=False):
    inputs: list[_Cell]
    id: str | None = None


_decode_array = msgspec.json.Decoder(_ArrayRequest).decode
_decode_row = msgspec.json.Decoder(_RowRequest).decode

FastPathReader = Callable[
    [bytes], tuple[Decoded, str | None] | None
]  # Gives the input, and the request's id.
_Packing = tuple[Callable[..., bytes], int, Hashable]


class _ArrayReader:
    """Learns from the general way, once for each datatype and shape, what to pack the numbers into."""

    def __init__(self, model: ModelDescription) -> None:
        self._decoder, self._limits = model.decoder, model.limits
        self._packings: dict[tuple[str, tuple[int, ...]], _Packing | None] = {}

    def read(self, body: bytes) -> tuple[Decoded, str | None] | None:
        try:
            request = _decode_array(body)
            (tensor,) = request.inputs
            try:
                packing = self._packings[tensor.datatype, tensor.shape]
            except KeyError:
                packing = self._learn(tensor)
            if packing is None:
                return None
            pack, rows, key = packing
            return Decoded((key, pack(*tensor.data)), rows, key), request.id
        except _NOT_TAKEN:
            return None

    def _learn(self, tensor: _Numbers) -> _Packing | None:
        array = read_tensor(
            Input(tensor.name, list(tensor.shape), tensor.datatype, tensor.data), self._limits
        )
        decoded = self._decoder.from_tensors({tensor.name: array})
        key: Any = decoded.key
        packing = None
        # Packing rounds once, so it can stand for no other conversion than that from the widest float.
        is_direct = key[0] == DTYPES.get(tensor.datatype) or (tensor.datatype, key[0]) == ("FP64", "float32")
        if is_direct and key[0] in _STRUCT_CODES:
            pack = struct.Struct(f"={array.size}{_STRUCT_CODES[key[0]]}").pack
            if type(decoded.data) is tuple and decoded.data == (key, pack(*tensor.data)):
                packing = pack, decoded.rows, key
        if len(self._packings) >= _MAX_OUTLINES:
            self._packings.clear()
        self._packings[tensor.datatype, tensor.shape] = packing
        return packing


class _RowReader:
    def __init__(self, model: ModelDescription) -> None:
        self._from_rows = model.decoder.from_rows

    def read(self, body: bytes) -> tuple[Decoded, str | None] | None:
        try:
            request = _decode_row(body)
            row = {}
            for cell in request.inputs:
                (value,) = cell.data
                if type(value) is not _CELL_TYPES.get(cell.datatype):
                    if type(value) is not int or cell.datatype != "FP64":
                        return None
                    value = float(value)
                elif type(value) is int and not -(1 << 63) <= value < 1 << 63:
                    return None
                if cell.shape not in _ONE_CELL:
                    return None
                row[cell.name] = value
            if not 1 < len(row) == len(request.inputs):  # A lone tensor may be columns by position.
                return None
            return self._from_rows([row]), request.id
        except _NOT_TAKEN:
            return None


def fast_path_reader(model: ModelDescription) -> FastPathReader | None:
    kinds = [spec.kind for spec in model.signature.inputs]
    if kinds not in (["array"], ["frame"]) or any(spec.required for spec in model.signature.parameters):
        return None
    if model.signature.inputs[0].has_role(TensorRole.WHOLE):  # Its reply's shape depends on the request's.
        return None
    return (_ArrayReader if kinds == ["array"] else _RowReader)(model).read
