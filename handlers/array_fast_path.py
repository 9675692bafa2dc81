"""The short cut for small JSON bodies of numbers: from text to an array's bytes, with no NumPy call.

It never reports a fault. Whatever it cannot take goes to the general reader, which gives the same
answer for all that both can take.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from itertools import chain, starmap
from typing import Annotated, Any

import msgspec
import numpy as np

from .contract import Decoded, InputLimits, InputSpec, Reader
from .tensors import EXACT_IN_FLOAT

RowType = tuple[str, tuple[int, ...]]  # A dtype's name and one row's shape: the batch key of an array.

_CODES = {np.dtype(code).name: code for code in "dfeqihbQIHB"}  # NumPy and `struct` agree on these.
_MAX_BODY_BYTES = 64 << 10
_MAX_ELEMENTS = 8192
_MAX_WIDTHS = 512
_NOT_TAKEN = (msgspec.DecodeError, struct.error, ValueError, TypeError, IndexError, OverflowError)
_POINT = ord(".")

_Exact = Annotated[int, msgspec.Meta(ge=-EXACT_IN_FLOAT, le=EXACT_IN_FLOAT)]
_decode_floats = msgspec.json.Decoder(list[float | list[float]]).decode
_decode_integers = msgspec.json.Decoder(list[int | list[int]]).decode
_decode_either = msgspec.json.Decoder(list[_Exact | float | list[_Exact | float]]).decode


class _Packers(dict[int, tuple[RowType, Callable[..., bytes]]]):
    """By row width. Packing checks the count of values, and the range of each."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def __missing__(self, width: int) -> tuple[RowType, Callable[..., bytes]]:
        if len(self) >= _MAX_WIDTHS:
            self.clear()
        found = self[width] = (self.dtype, (width,)), struct.Struct(f"={width}{_CODES[self.dtype]}").pack
        return found


def fast_path_reader(spec: InputSpec, limits: InputLimits, general: Reader) -> Reader:
    """A reader that tries the short cut first, if this input has one."""
    rank = None if spec.shape is None else len(spec.shape)
    if (spec.dtype and spec.dtype not in _CODES) or (rank or 0) > 1 or limits.max_json_depth < 2:
        return general
    longest = min(_MAX_BODY_BYTES, limits.max_tensor_elements)
    fixed_width = spec.shape[0] if spec.shape and spec.shape[0] >= 0 else None
    # With no declared dtype, a decimal point anywhere in the body makes it float64.
    with_point, without_point = _Packers(spec.dtype or "float64"), _Packers(spec.dtype or "int64")
    decode: Callable[[bytes], Any] = _decode_either
    if spec.dtype:
        decode = _decode_floats if spec.dtype.startswith("float") else _decode_integers

    def read(body: bytes) -> Decoded:
        try:
            if len(body) <= longest:
                values = decode(body)
                first = values[0]
                packers = with_point if _POINT in body else without_point
                if type(first) is not list:
                    row_type, pack = packers[fixed_width or len(values)]
                    if not rank:
                        row_type = (packers.dtype, ())
                    return Decoded((row_type, pack(*values)), 1 if rank else len(values), row_type, rank == 1)
                if first and rank != 0:
                    row_type, pack = packers[fixed_width or len(first)]
                    data = pack(*first) if len(values) == 1 else b"".join(starmap(pack, values))
                    return Decoded((row_type, data), len(values), row_type)
        except _NOT_TAKEN:
            pass
        return general(body)

    return read


class ArrayFastPath:
    """The same short cut for rows that a protocol has already parsed."""

    def __init__(self, spec: InputSpec, limits: InputLimits) -> None:
        self._most = min(_MAX_ELEMENTS, limits.max_tensor_elements)
        self._width = spec.shape[0] if spec.shape and spec.shape[0] >= 0 else None
        self._packers: dict[frozenset[type], _Packers] = {}
        if (spec.dtype is None or spec.dtype in _CODES) and (spec.shape is None or len(spec.shape) == 1):
            self._packers[frozenset({int})] = _Packers(spec.dtype or "int64")
            self._packers[frozenset({float})] = floats = _Packers(spec.dtype or "float64")
            if spec.dtype:
                self._packers[frozenset({int, float})] = floats

    def pack(self, rows: Any) -> Decoded | None:
        if type(rows) is not list or set(map(type, rows)) != {list}:
            return None
        width = len(rows[0]) if self._width is None else self._width
        if len(rows) * width > self._most:
            return None
        packers = self._packers.get(frozenset(map(type, chain.from_iterable(rows))))
        if packers is None:
            return None
        row_type, pack = packers[width]
        try:
            return Decoded((row_type, b"".join(starmap(pack, rows))), len(rows), row_type)
        except _NOT_TAKEN:
            return None
