"""The request parameters that a model declares, and their types."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from carpool.handlers.errors import BadInput

from ..errors import StartupError

SCALARS: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}
_KINDS = {types.BoolType: "bool", types.IntType: "int", types.FloatType: "float", types.StrType: "str"}


class ParameterSpec(Struct, frozen=True):
    name: str
    kind: str  # One of the scalars, "list" or "any".
    required: bool
    default: str | None  # As JSON, if it can be written so.
    schema: dict[str, Any]


def parameter_type(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation | None if parameter.default is None else parameter.annotation
    return type(parameter.default) if type(parameter.default) in SCALARS.values() else Any


def describe_parameter(parameter: inspect.Parameter) -> ParameterSpec:
    annotation = parameter_type(parameter)
    try:
        info = types.type_info(annotation)
        schema = msgspec.json.schema(annotation)
    except TypeError as error:
        raise StartupError(f"parameter {parameter.name} cannot be read from a request: {error}") from None
    default = None
    with suppress(TypeError, ValueError):
        default = json.dumps(parameter.default)
    return ParameterSpec(parameter.name, _kind(info), parameter.default is parameter.empty, default, schema)


def _kind(info: types.Type) -> str:
    if isinstance(info, types.Metadata):
        return _kind(info.type)
    if isinstance(info, types.UnionType):
        kinds = {_kind(option) for option in info.types if not isinstance(option, types.NoneType)}
        return kinds.pop() if len(kinds) == 1 else "any"
    if isinstance(info, types.LiteralType) and all(isinstance(value, str) for value in info.values):
        return "str"
    if isinstance(info, types.CollectionType | types.TupleType):
        return "list"
    return _KINDS.get(type(info), "any")


def typed_parameters(encoded: str, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for the model, in the worker."""
    values = json.loads(encoded)
    return {name: convert(name, value, annotations.get(name, Any)) for name, value in values.items()}


def convert(name: str, value: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"parameter {name!r}: {error}") from None
