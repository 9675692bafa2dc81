"""Builds the one DataFrame or Series that the model gets for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..arrow_frames import require_pyarrow
from ..contract import Joiner
from .arrow_types import arrow_type
from .layout import Layout, Rows, layout_from, packed_dtype
from .schema import CATEGORY, NULLABLE, categories_of

try:
    from pandas.api.internals import create_dataframe_from_blocks as _from_blocks
except ImportError:  # Before pandas 3.
    _from_blocks = None

_EXTENSIONS: dict[str, Any] = {name: pd.api.types.pandas_dtype(name) for name in NULLABLE.values()}
if isinstance(_text := pd.Series(["text"]).dtype, pd.StringDtype):
    _EXTENSIONS["str"] = _text


class FrameJoiner(Joiner):
    def join(self, datas: Sequence[Rows]) -> Any:
        layout = layout_from(datas[0][0])
        # A view, so that a model that renames its axis cannot change the next batch.
        names = (_remembered_names if len(layout.names) <= 4096 else _names)(layout).view()
        if layout.uniform is not None:
            block = np.frombuffer(_packed(datas), layout.uniform).reshape(-1, len(names))
            return pd.DataFrame(block, columns=names, copy=False)
        arrays = _arrays(layout, datas)
        if _from_blocks is None:
            frame = pd.DataFrame({place: pd.Series(one, dtype=one.dtype) for place, one in enumerate(arrays)})
            frame.columns = names
            return frame
        return _from_blocks(_blocks(arrays), index=pd.RangeIndex(len(arrays[0])), columns=names)

    def labels(self, data: Rows) -> Sequence[Any] | None:
        return data[3]


class SeriesJoiner(FrameJoiner):
    def __init__(self, name: str | None) -> None:
        self._name = name

    def join(self, datas: Sequence[Rows]) -> Any:
        (array,) = _arrays(layout_from(datas[0][0]), datas)
        return pd.Series(array, dtype=array.dtype, name=self._name, copy=False)


class ArrowJoiner(FrameJoiner):
    """For a class with the Arrow interface, such as a Polars frame or series, or a pyarrow table."""

    def __init__(self, kind: Any, series_name: str | None = None) -> None:
        self._pyarrow = require_pyarrow()
        self._kind, self._series_name = kind, series_name

    def join(self, datas: Sequence[Rows]) -> Any:
        pa, layout = self._pyarrow, layout_from(datas[0][0])
        columns = [
            pa.array(array, arrow_type(type_name), from_pandas=True)
            for array, type_name in zip(_arrays(layout, datas), layout.types, strict=True)
        ]
        names = [self._series_name] if self._series_name else list(map(str, layout.names))
        return self._convert(pa.table(columns, names))

    def _convert(self, table: Any) -> Any:
        pa, kind = self._pyarrow, self._kind
        if kind.__module__.startswith("polars."):
            frame = _to_polars(pa, table)
            if self._series_name:
                return frame.to_series()
            return frame.lazy() if hasattr(kind, "collect") else frame
        if kind is pa.Table:
            return table
        if kind is pa.RecordBatch:
            return table.combine_chunks().to_batches()[0]
        return getattr(kind, "from_arrow", kind)(table)


def _to_polars(pa: Any, table: Any) -> Any:
    """Categories become an Enum, because the codes of a Categorical depend on what the process has seen."""
    import polars as pl

    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_dictionary(column.type):
            columns.append(pl.Series(name, column))
            continue
        categories = column.chunk(0).dictionary.to_pylist()
        series = pl.Series(name, column.cast(column.type.value_type))
        columns.append(series.cast(pl.Enum(categories)) if series.dtype == pl.String else series)
    return pl.DataFrame(columns)


def _names(layout: Layout) -> pd.Index[Any]:
    return pd.Index(layout.names)


_remembered_names = lru_cache(maxsize=64)(_names)


def _packed(datas: Sequence[Rows]) -> bytearray:
    return bytearray().join([data[1] for data in datas])


def _arrays(layout: Layout, datas: Sequence[Rows]) -> list[Any]:
    records: Any = np.frombuffer(_packed(datas), layout.record) if layout.record.itemsize else np.empty(0)
    objects = list(chain.from_iterable([data[2] for data in datas]))
    arrays: list[Any] = []
    seen = 0
    for place, type_name in enumerate(layout.types):
        if not packed_dtype(type_name):
            arrays.append(_object_array(objects[seen :: layout.objects], type_name))
            seen += 1
        elif zone := type_name.partition(", ")[2][:-1]:
            arrays.append(
                pd.DatetimeIndex(records[str(place)].copy()).tz_localize("UTC").tz_convert(zone).array
            )
        else:
            arrays.append(records[str(place)])
    return arrays


def _object_array(values: list[Any], type_name: str) -> Any:
    if type_name in _EXTENSIONS:
        dtype = _EXTENSIONS[type_name]
        if type_name == "str":
            return pd.array(values, dtype=dtype)
        # Left to itself, pandas may pass whole numbers through floats on their way past a None.
        filled = np.array([value or 0 for value in values], dtype.numpy_dtype)
        return dtype.construct_array_type()(filled, np.array([value is None for value in values]))
    if type_name.startswith(CATEGORY):
        categories, ordered = categories_of(type_name)
        codes = {value: code for code, value in enumerate(categories)}
        return pd.Categorical.from_codes(
            [codes.get(value, -1) for value in values], pd.Index(categories), ordered
        )
    return np.fromiter(values, object, len(values))


def _blocks(arrays: list[Any]) -> list[tuple[Any, Any]]:
    blocks: list[tuple[Any, Any]] = []
    groups: dict[np.dtype[Any], list[int]] = {}
    for place, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            groups.setdefault(array.dtype, []).append(place)
        else:
            blocks.append((array, np.array([place])))
    for dtype, places in groups.items():
        block = np.empty((len(places), len(arrays[0])), dtype)
        for row, place in enumerate(places):
            block[row] = arrays[place]
        blocks.append((block, np.array(places)))
    return blocks
