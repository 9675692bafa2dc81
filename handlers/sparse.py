"""The arrays that `scipy.sparse.save_npz` writes, as one dense matrix.

This needs no SciPy, whose compiled code trusts the indices that it is given. NumPy checks each one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import memory
from .contract import InputLimits
from .errors import BadInput, TooLarge

_ENTRY_BYTES = 24  # An entry's indices, once they are spelled out.

_Arrays = Mapping[str, NDArray[Any]]
_Entries = tuple[tuple[NDArray[Any], ...], NDArray[Any]]  # An array of indices for each axis, and the values.


def is_sparse(arrays: _Arrays) -> bool:
    return {"format", "shape", "data"} <= arrays.keys() and arrays["format"].ndim == 0


def to_dense(arrays: _Arrays, limits: InputLimits) -> NDArray[Any]:
    try:
        shape, dtype = tuple(arrays["shape"].tolist()), arrays["data"].dtype
        _check_size(shape, dtype.itemsize, limits)
        cells = math.prod(max(int(size), 1) for size in shape)
        memory.reserve(cells * dtype.itemsize + arrays["data"].size * _ENTRY_BYTES)
        indices, values = _READERS[arrays["format"].astype(str).item()](arrays, shape)
        if dtype.kind not in "biuf" or len(indices) != len(shape):
            raise ValueError
        if any(axis.shape != values.shape or axis.min(initial=0) < 0 for axis in indices):
            raise ValueError
        dense = np.zeros(shape, dtype)
        np.add.at(dense, indices, values)  # Entries at the same place add up.
    except BadInput:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError):
        raise BadInput("the .npz file is not a whole sparse matrix of real numbers; use save_npz") from None
    return dense


def _check_size(shape: tuple[int, ...], itemsize: int, limits: InputLimits) -> None:
    count = math.prod(max(int(size), 1) for size in shape)
    if count > limits.max_tensor_elements or count * itemsize > limits.max_inflated_bytes:
        raise TooLarge(
            f"once dense, a sparse matrix of shape {list(shape)} has more than {limits.max_tensor_elements} "
            f"elements (max_tensor_elements) or {limits.max_inflated_bytes} bytes (max_inflated_bytes)"
        )


def _expand(arrays: _Arrays, length: int) -> NDArray[Any]:
    """Each entry's index along the compressed axis."""
    starts, count = arrays["indptr"], len(arrays["data"])
    if starts.shape != (length + 1,) or (starts[0], starts[-1]) != (0, count):
        raise ValueError
    if (starts[1:] < starts[:-1]).any():
        raise ValueError
    return np.repeat(np.arange(length), np.diff(starts))


def _csr(arrays: _Arrays, shape: tuple[int, ...]) -> _Entries:
    rows = _expand(arrays, math.prod(shape[:-1]))
    return (rows, arrays["indices"])[-len(shape) :], arrays["data"]  # A vector has no axis of rows.


def _csc(arrays: _Arrays, shape: tuple[int, ...]) -> _Entries:
    return (arrays["indices"], _expand(arrays, shape[1])), arrays["data"]


def _coo(arrays: _Arrays, shape: tuple[int, ...]) -> _Entries:
    if "coords" not in arrays:
        return (arrays["row"], arrays["col"]), arrays["data"]
    if len(arrays["coords"]) != len(shape):
        raise ValueError
    return tuple(arrays["coords"]), arrays["data"]


def _bsr(arrays: _Arrays, shape: tuple[int, ...]) -> _Entries:
    _, height, width = arrays["data"].shape
    blocks, down, across = np.nonzero(arrays["data"])
    rows = _expand(arrays, shape[0] // height)[blocks] * height + down
    columns = arrays["indices"][blocks].astype(np.int64) * width + across
    return (rows, columns), arrays["data"][blocks, down, across]


def _dia(arrays: _Arrays, shape: tuple[int, ...]) -> _Entries:
    diagonals, columns = np.nonzero(arrays["data"])
    rows = columns - arrays["offsets"][diagonals]
    inside = (rows >= 0) & (rows < shape[0]) & (columns < shape[1])
    return (rows[inside], columns[inside]), arrays["data"][diagonals, columns][inside]


_READERS = {"csr": _csr, "csc": _csc, "coo": _coo, "bsr": _bsr, "dia": _dia}
