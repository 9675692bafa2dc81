"""Reads the annotations of a model's parameters and result."""

from __future__ import annotations

from collections import abc
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import numpy as np

from .schema import Tensor, dtype_name

_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)


def unwrap(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The bare type, and what `Annotated` adds to it."""
    if get_origin(annotation) is Annotated:
        inner, *markers = get_args(annotation)
        bare, inner_markers = unwrap(inner)
        return bare, (*inner_markers, *markers)
    if hasattr(annotation, "__value__") and get_origin(annotation) is None:  # A `type` statement.
        return unwrap(annotation.__value__)
    return annotation, ()


def item_annotation(bare: Any) -> Any | None:
    """The `T` of a list of `T`, or None if this is not a list."""
    if bare is Any:
        return Any
    if (get_origin(bare) or bare) not in _LISTS:
        return None
    item = next(iter(get_args(bare)), Any)
    return Any if item is object or isinstance(item, TypeVar) else item


def is_array(bare: Any) -> bool:
    origin = get_origin(bare) or bare
    return origin is np.ndarray or get_origin(getattr(origin, "__value__", None)) is np.ndarray


def optional_array(annotation: Any) -> Any | None:
    """The `T` of `T | None` if that is an array, with the markers of both; otherwise None."""
    bare, markers = unwrap(annotation)
    if get_origin(bare) not in (Union, UnionType):
        return None
    inner, *others = (member for member in get_args(bare) if member is not NoneType)
    if others or not is_array(unwrap(inner)[0]):
        return None
    return Annotated[inner, *markers] if markers else inner


def array_schema(annotation: Any) -> Tensor:
    """From a `Tensor` marker, and from the `np.float32` of `NDArray[np.float32]`."""
    bare, markers = unwrap(annotation)
    declared = next((marker for marker in reversed(markers) if isinstance(marker, Tensor)), Tensor())
    if declared.dtype or not is_array(bare) or not get_args(bare):
        return declared
    scalar = get_args(bare)[-1]
    scalar = next(iter(get_args(scalar)), None) if get_origin(scalar) is np.dtype else scalar
    if scalar is np.object_ or scalar not in np.sctypeDict.values():  # Such as `Any` or `np.floating`.
        return declared
    return Tensor(dtype_name(scalar), declared.shape)


def packages_named(annotation: Any) -> set[str]:
    """The modules that define the types and markers in an annotation."""
    bare, markers = unwrap(annotation)
    classes = [*getattr(bare, "__mro__", ()), *(m if isinstance(m, type) else type(m) for m in markers)]
    modules = {found.__module__ for found in (*classes, get_origin(bare)) if isinstance(found, type)}
    if isinstance(bare, ModuleType):  # `list[Image]`, after `from PIL import Image`.
        modules.add(bare.__name__)
    item = item_annotation(bare)
    return modules if item in (None, Any) else modules | packages_named(item)
