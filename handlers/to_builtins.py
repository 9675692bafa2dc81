"""Turns what models return into plain Python values, which any process can unpickle and encode."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .arrow_frames import column_to_list, is_arrow_column, is_arrow_frame, to_pandas

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_NUMBER_CODES = "?bBhHiIlLqQefd"


def is_pandas(value: Any, *class_names: str) -> bool:
    """`isinstance`, without being the one to import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name, ()) for name in class_names))


def has_labels(value: Any) -> bool:
    """Whether one row's result has names, which an array of its values would lose."""
    if not is_pandas(value, "Series"):
        return is_arrow_frame(value)
    index = value.index
    return not (is_pandas(index, "RangeIndex") and index.step == 1 and index.name is None)


def is_media(value: Any) -> bool:
    images = sys.modules.get("PIL.Image")
    markers = sys.modules.get(f"{__package__}.media.schema")
    return isinstance(value, (getattr(images, "Image", ()), getattr(markers, "Audio", ())))


def to_array(value: Any) -> NDArray[Any]:
    """A NumPy view or copy of any library's tensor."""
    if isinstance(value, np.ma.MaskedArray):
        return np.array(value.tolist(), dtype=object) if value.mask.any() else np.asarray(value.data)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "bfloat" in str(value.dtype) or "float8" in str(value.dtype):
            value = value.float()
        value = value.numpy()
    elif hasattr(value, "toarray"):
        value = value.toarray()
    array = np.asarray(value)
    if array.dtype.kind == "V" and "float" in array.dtype.name:  # bfloat16 and its kin.
        return array.astype(np.float32)
    if array.dtype == np.longdouble:
        return array.astype(np.float64)
    return array


def array_to_list(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "M":  # `tolist` would turn nanoseconds into bare integers.
        return np.where(np.isnat(array), np.array(None), np.datetime_as_string(array)).tolist()
    if array.dtype.kind == "m":
        return array.astype("timedelta64[us]").tolist()
    if array.dtype.names:
        columns = {name: array_to_list(array[name].reshape(-1)) for name in array.dtype.names}
        records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return np.array(records, dtype=object).reshape(array.shape).tolist()
    return array.tolist()


def simplify(value: Any) -> Any:
    """One step towards plain values, for a type that msgspec does not know."""
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in _NUMBER_CODES:
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return array_to_list(to_array(value))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, bytes):
        return bytes(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if is_media(value):
        from .media.writing import media_to_base64

        return media_to_base64(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if is_arrow_frame(value):
        value = to_pandas(value)
    if is_pandas(value, "DataFrame"):
        from .tables.writing import records

        return records(value)
    if has_labels(value):
        from .tables.writing import labelled_values

        return labelled_values(value)
    if is_arrow_column(value):
        return column_to_list(value)
    if is_pandas(value, "Series", "Index", "Categorical"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return datetime.timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, PurePath) or is_pandas(value, "Period", "Interval"):
        return str(value)
    if hasattr(value, "__array__") or hasattr(value, "toarray"):
        return array_to_list(to_array(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView | Iterator):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be encoded")


def to_builtins(value: Any) -> Any:
    """A deep copy made of None, bool, int, float, str, bytes, lists and dicts with text keys."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return [item if type(item) in _SCALARS else to_builtins(item) for item in value]
    if isinstance(value, dict):
        return {key if type(key) is str else text_key(key): to_builtins(item) for key, item in value.items()}
    if kind is np.ndarray and value.dtype.char in _NUMBER_CODES:
        return value.tolist()
    if isinstance(value, datetime.date) and kind not in (datetime.date, datetime.datetime):
        return simplify(value)  # pandas' subclasses hold nanoseconds, or stand for a missing time.
    return to_builtins(msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=simplify))


def text_key(key: Any) -> str:
    key = to_builtins(key)
    return key if type(key) is str else msgspec.json.encode(key).decode().strip('"')
