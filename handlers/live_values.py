"""Values that pass between a pipeline and a model unencoded. They hold none of the user's classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .contract import InputSpec
from .to_builtins import is_media, is_pandas, text_key, to_array, to_builtins

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MEDIA_KINDS = ("image", "audio", "bytes")


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic) and not is_media(value)


def with_media(value: Any) -> Any:
    """As `to_builtins`, but images and clips stay what they are."""
    kind = type(value)
    if kind is list or kind is tuple:
        return [item if type(item) in _SCALARS else with_media(item) for item in value]
    if kind is dict:
        return {key if type(key) is str else text_key(key): with_media(item) for key, item in value.items()}
    return value if kind in _SCALARS else copy_media(value) if is_media(value) else to_builtins(value)


def copy_media(value: Any) -> Any:
    if hasattr(value, "getexif"):
        return value.copy()  # Always of Pillow's base class, and free of its file.
    from .media.schema import Audio

    return Audio(value.samples.copy(), value.rate)


def count_bytes(value: Any) -> int:
    """Roughly what it takes in memory. A long list is judged by its ends."""
    if isinstance(value, str | bytes):
        return len(value)
    if type(value) is dict:
        return sum(64 + count_bytes(item) for item in value.values())
    if type(value) is list:
        return len(value) * (16 + count_bytes(value[0]) + count_bytes(value[-1])) // 2 if value else 0
    if type(value) is np.ndarray:
        return value.nbytes
    if is_media(value):
        return int(4 * value.width * value.height if hasattr(value, "getexif") else value.samples.nbytes)
    return 8 * int(getattr(value, "size", 1))


def copy_of_array(value: Any) -> Any:
    array = to_array(value)
    return array.copy() if array.dtype.kind in "biufUS" else to_builtins(array)


def suited(value: Any, specs: Sequence[InputSpec]) -> Any:
    """The value with plain lists and objects wherever these inputs' decoders take nothing richer."""
    named = {spec.name: spec for spec in specs}
    if (
        isinstance(value, Mapping)
        and value.keys() <= named.keys()
        and (len(specs) > 1 or specs[0].kind != "json")
    ):
        return {name: _suited(item, named[name]) for name, item in value.items()}
    return _suited(value, next(spec for spec in specs if not spec.optional))


def _suited(value: Any, spec: InputSpec) -> Any:
    if spec.kind in _MEDIA_KINDS or (spec.kind == "array" and type(value) is np.ndarray):
        return value
    if spec.kind == "array" and type(value) is list and value and type(value[0]) is np.ndarray:
        is_regular = len({(getattr(row, "shape", None), getattr(row, "dtype", None)) for row in value}) == 1
        return np.stack(value) if is_regular else to_builtins(value)
    if spec.kind in ("frame", "series") and is_pandas(value, "DataFrame", "Series"):
        return value
    return to_builtins(value)
