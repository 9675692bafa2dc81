"""The schema that a model can declare for an array."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from typing import Any

import numpy as np


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a boolean or number type, or "str" or "bytes"."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind in "UT":
        return "str"
    if found.kind == "S":
        return "bytes"
    if found.kind not in "biuf" or found.itemsize > 8:
        raise TypeError(
            f"{dtype!r} is not a tensor dtype; use bool, int8 to int64, uint8 to uint64, "
            "float16 to float64, str or bytes"
        )
    return str(found.name)


@dataclass(frozen=True, init=False)
class Tensor:
    """An array's dtype and the shape of one row, with -1 for any size. Either may be left out.

    As in `Annotated[np.ndarray, Tensor("float32", (4,))]`.
    """

    dtype: str | None
    shape: tuple[int, ...] | None

    def __init__(self, dtype: Any = None, shape: Iterable[int | None] | int | None = None) -> None:
        sizes: list[Any] | None = None
        if shape is not None:
            sizes = [
                -1 if size is None else size for size in (shape if isinstance(shape, Iterable) else [shape])
            ]
            if not all(isinstance(size, Integral) and int(size) >= -1 for size in sizes):
                raise TypeError(f"a Tensor's shape holds one row's sizes, with -1 for any; got {shape!r}")
        object.__setattr__(self, "dtype", None if dtype is None else dtype_name(dtype))
        object.__setattr__(self, "shape", None if sizes is None else tuple(map(int, sizes)))


class TensorRole(Enum):
    """What a model file's input is to its rows, marked beside its `Tensor`."""

    COLUMN = "column"  # One value a row, so a table's column of that name can fill it.
    SHARED = "shared"  # One tensor for all of a request's rows.
    WHOLE = "whole"  # The file has no batch axis: a row is the whole tensor.
