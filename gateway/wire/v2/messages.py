"""An inference request, whether it came by REST or by gRPC."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

T = TypeVar("T")

Values = Mapping[str, Any]


class Input(Struct):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None  # JSON values, an array, or a memoryview in the binary layout.
    parameters: dict[str, Any] | None = None


class Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Request(Struct):
    inputs: list[Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"invalid request: {error!s:.300}") from None


def count_in(parameters: Values, name: str) -> int:
    """0 if it is absent."""
    value = parameters.get(name)
    if value is None:
        return 0
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise BadInput(f"parameter {name!r} is {show(value)}; expected a whole number, 0 or more")
    return value


def flag_in(parameters: Values, name: str, default: bool = False) -> bool:
    value = parameters.get(name)
    if value is None:
        return default
    if type(value) is not bool:
        raise BadInput(f"parameter {name!r} is {show(value)}; expected true or false")
    return value


def text_in(parameters: Values, name: str) -> str:
    """Empty if it is absent."""
    value = parameters.get(name)
    if value is not None and type(value) is not str:
        raise BadInput(f"parameter {name!r} is {show(value)}; expected text")
    return value or ""
