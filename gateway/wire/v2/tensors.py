"""The protocol's datatypes, and a tensor's two layouts: JSON values and little-endian bytes."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from carpool.handlers import memory
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.npy import check_size
from carpool.handlers.tensors import MAX_RANK, cast, from_lists, object_array, show

from .messages import Input

Array = NDArray[Any]

JSON_LENGTH = "inference-header-content-length"  # The header that says where binary tensors begin.
TEXT_TYPES = ("BYTES", "STRING")  # STRING is Proteus's name.
DTYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()} | {"str": "BYTES", "bytes": "BYTES"}

_STORED = {datatype: np.dtype(dtype).newbyteorder("<") for datatype, dtype in DTYPES.items()}
_STORED |= {"BOOL": np.dtype("u1"), "BF16": np.dtype("<u2")}
_BY_DTYPE = {np.dtype(dtype): datatype for datatype, dtype in DTYPES.items()}  # `dtype.name` is slow.
_LENGTH = struct.Struct("<I")


def read_tensor(tensor: Input, limits: InputLimits, role: str = "input") -> Array:
    name, datatype, data = f"{role} {show(tensor.name)}", tensor.datatype, tensor.data
    is_text = datatype in TEXT_TYPES
    if not is_text and datatype not in _STORED:
        raise BadInput(f"{name} has datatype {show(datatype)}; expected one of {', '.join(_STORED)}, BYTES")
    _check_shape(name, tensor.shape, limits)
    if data is None:
        raise BadInput(f"{name} has no data, binary_data_size or shared_memory_region")
    if type(data) is memoryview:
        most = limits.max_tensor_elements if -1 in tensor.shape else math.prod(tensor.shape)
        array = _unpack_texts(name, data, most) if is_text else _unpack_numbers(name, datatype, data)
    elif type(data) is np.ndarray:
        array = data if is_text else cast(data, DTYPES[datatype], name)
    else:
        # NumPy has no bfloat16, and float32 holds its every value.
        array = from_lists(data, "str" if is_text else DTYPES.get(datatype, "float32"), name, limits)
    return _shaped(name, array, tensor.shape)


def _check_shape(name: str, shape: Sequence[int], limits: InputLimits) -> None:
    if len(shape) > MAX_RANK:
        raise BadInput(f"{name} has more than {MAX_RANK} axes")
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise BadInput(f"{name} has shape {list(shape)!s:.200}; expected sizes, with at most one -1")
    check_size(tuple(max(size, 1) for size in shape), limits)


def _shaped(name: str, array: Array, shape: list[int]) -> Array:
    try:
        return array.reshape(shape)
    except ValueError:
        # Proteus, and early MLServer clients, give one string's length as the shape.
        if array.dtype.hasobject and array.size == 1 and shape == [len(array.flat[0])]:
            return array.reshape(1)
        raise BadInput(f"{name} has {array.size} values, which do not make shape {shape}") from None


def _unpack_numbers(name: str, datatype: str, data: memoryview) -> Array:
    stored = _STORED[datatype]
    if len(data) % stored.itemsize:
        raise BadInput(f"{name} has {len(data)} bytes, but each {datatype} takes {stored.itemsize}")
    array: Array = np.frombuffer(data, stored)
    if datatype == "BF16":
        memory.reserve(4 * len(data))
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(bool) if datatype == "BOOL" else array


def _unpack_texts(name: str, data: memoryview, most: int) -> Array:
    memory.reserve(len(data) + min(most, len(data) // _LENGTH.size) * memory.TEXT_BYTES)
    offsets = _text_offsets(name, data, most)
    return object_array([bytes(data[start + _LENGTH.size : stop]) for start, stop in pairwise(offsets)])


def _text_offsets(name: str, data: memoryview, most: int) -> list[int]:
    """Where each element starts, and where the last one ends."""
    offsets, position, size = [0], 0, len(data)
    while position < size:
        if len(offsets) > most:
            raise BadInput(f"{name} has bytes left over after its {most} elements")
        start = position + _LENGTH.size
        position = start + (_LENGTH.unpack_from(data, position)[0] if start <= size else 0)
        if position > size:
            raise BadInput(
                f"{name} ends inside element {len(offsets) - 1}: each is a 4-byte length, then its bytes"
            )
        offsets.append(position)
    return offsets


def binary_rows(data: memoryview, datatype: str, count: int, width: int) -> list[memoryview]:
    """The bytes of each of `count` rows of `width` elements."""
    offsets: Sequence[int]
    if datatype == "BYTES":
        offsets = _text_offsets("a tensor", data, count * width)
    else:
        offsets = range(0, len(data) + 1, _STORED[datatype].itemsize)
    if len(offsets) != count * width + 1 or offsets[-1] != len(data):
        raise BadInput("a tensor's bytes do not fill its shape")
    return [data[start:stop] for start, stop in pairwise(offsets[::width])]


def datatype_of(array: Array) -> str:
    return "BYTES" if array.dtype.hasobject else _BY_DTYPE[array.dtype]


def byte_strings(array: Array) -> list[bytes]:
    """A text tensor's elements. A row for which a stream has nothing is empty."""
    return [item.encode() if type(item) is str else item or b"" for item in array.ravel().tolist()]


def pack_tensor(array: Array) -> bytes:
    if array.dtype.hasobject:
        return b"".join([part for item in byte_strings(array) for part in (_LENGTH.pack(len(item)), item)])
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
