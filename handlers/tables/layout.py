"""The one form in which every table travels from the front process to the model.

Numbers and times are packed row after row into `bytes`, and all other cells go row after row into one
flat sequence. So cutting is slicing, joining is concatenating, and pickling copies memory. Each type is
settled when a request is decoded and is part of the batch key: a join never has to choose one.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import memory
from ..contract import Decoded, InputLimits
from ..errors import BadInput, TooLarge

MAX_COLUMNS = 100_000
STEP = 1 << 15  # Cells in one call into C. The event loop can take the GIL between such calls.
_CELL_BYTES = 24  # As read, as its column's type, and as packed.
_COLUMN_BYTES = 512

# The `struct` code of each type that is packed as it is.
PACKED = {"float64": "d", "float32": "f", "float16": "e", "bool": "?"} | {
    f"{sign}int{8 << size}": code
    for sign, codes in (("", "bhiq"), ("u", "BHIQ"))
    for size, code in enumerate(codes)
}

Name = str | int
Declared = tuple[tuple[str, str | None], ...]
# The layout's key, the packed cells, the other cells, and the caller's index.
Rows = tuple[str, bytes | bytearray, Sequence[Any], Sequence[Any] | None]


class Column(NamedTuple):
    type: str
    values: Any  # An array if the type is packed; otherwise a list, with None for a missing value.


class BadCell(Exception):
    """A value that its column cannot take. Whoever knows the column's name turns this into `BadInput`."""

    def __init__(self, row: int, value: Any, cause: str) -> None:
        super().__init__(f"{shown(value)} {cause}")
        self.row = row


def shown(value: Any) -> str:
    if value is None or value == "":
        return "a missing value"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:61] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(shown(name) for name in names[:12] if name != "") + more


def packed_dtype(type_name: str) -> str | None:
    if type_name.startswith("datetime64"):
        return type_name.partition(",")[0].rstrip("]") + "]"
    return type_name if type_name in PACKED else None


class Layout:
    """A table's names and types. `key` says the same as text, which hashes once and pickles as a copy."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.names: list[Name]
        self.types: list[str]
        self.names, self.types = json.loads(key)
        dtypes = [packed_dtype(name) for name in self.types]
        self.record = np.dtype([(str(place), dtype) for place, dtype in enumerate(dtypes) if dtype])
        self.objects = dtypes.count(None)
        uniform = len(set(self.types)) == 1 and self.types[0] in PACKED
        self.uniform: np.dtype[Any] | None = np.dtype(self.types[0]) if uniform else None


_remembered = lru_cache(maxsize=256)(Layout)


def layout_from(key: str) -> Layout:
    return _remembered(key) if len(key) <= 1 << 16 else Layout(key)


def layout_of(names: Sequence[Name], types: Sequence[str]) -> Layout:
    return layout_from(json.dumps([names, types], separators=(",", ":")))


def check_size(rows: int, columns: int, limits: InputLimits) -> None:
    if columns > MAX_COLUMNS:
        raise TooLarge(f"the table has more than {MAX_COLUMNS} columns")
    if rows * columns > limits.max_tensor_elements:
        raise TooLarge(f"the table has more than {limits.max_tensor_elements} cells (max_tensor_elements)")
    memory.reserve_up_to(rows * columns * _CELL_BYTES + columns * _COLUMN_BYTES, "cells")


def check_growth(nbytes: int, limits: InputLimits) -> None:
    """For a table that can be far larger than the body that carries it."""
    if nbytes > limits.max_inflated_bytes:
        raise TooLarge(
            f"the table inflates to more than {limits.max_inflated_bytes} bytes (max_inflated_bytes)"
        )
    memory.reserve_up_to(2 * nbytes, "inflated table")


def steps(values: Any) -> Iterator[Any]:
    return (values[piece] for piece in memory.steps(len(values), STEP))


def pack(
    names: Sequence[Name], columns: Sequence[Column], index: Sequence[Any] | None, single: bool = False
) -> Decoded:
    if not columns:
        raise BadInput("the table has no columns")
    count = len(columns[0].values)
    layout = layout_of(names, [column.type for column in columns])
    numbers = [(str(place), values) for place, (name, values) in enumerate(columns) if packed_dtype(name)]
    others = [values for name, values in columns if not packed_dtype(name)]
    packed = bytearray()  # Grown in steps: one join at the end would double the memory and hold the GIL.
    objects: list[Any] = []
    step = max(256, 2 * STEP // len(columns))  # Small enough for the records to stay in the cache.
    for start in range(0, count, step):
        memory.give_way()
        size = min(step, count - start)
        records = np.empty(size, layout.record)
        for field, values in numbers:
            records[field] = values[start : start + step]
        packed += records.tobytes()
        cells: list[Any] = [None] * (size * len(others))
        for place, values in enumerate(others):
            cells[place :: len(others)] = values[start : start + step]
        objects += cells
    nbytes = len(packed) + 64 * len(objects)
    return Decoded((layout.key, packed, objects, index), count, layout.key, single, 0, nbytes)


def cut(data: Rows, start: int, stop: int) -> Rows:
    key, packed, objects, index = data
    layout = layout_from(key)
    width, others = layout.record.itemsize, layout.objects
    labels = None if index is None else index[start:stop]
    return key, packed[start * width : stop * width], objects[start * others : stop * others], labels
