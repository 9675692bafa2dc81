"""Request parameters. The front writes them in one canonical way; the worker gives them their types."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from carpool.handlers.errors import BadInput

from ..errors import StartupError

_SCALARS: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}
_KINDS = {types.BoolType: "bool", types.IntType: "int", types.FloatType: "float", types.StrType: "str"}
_encode_sorted = json.JSONEncoder(sort_keys=True).encode


class ParameterSpec(Struct, frozen=True):
    name: str
    kind: str  # One of the scalars, "list" or "any".
    required: bool
    default: str | None  # As JSON, if it can be written so.
    schema: dict[str, Any]


def parameter_type(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation | None if parameter.default is None else parameter.annotation
    return type(parameter.default) if type(parameter.default) in _SCALARS.values() else Any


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


class Parameters:
    """Checks names and plain types in the front. Equal requests give equal text, and so share batches."""

    def __init__(self, specs: Iterable[ParameterSpec], any_name: bool) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._any_name = any_name
        self._required = [spec.name for spec in self.specs.values() if spec.required]

    def takes(self, name: str) -> bool:
        return self._any_name or name in self.specs

    def encode(self, values: Mapping[str, Any]) -> str:
        """The text for `Inference.parameters`; empty if the defaults apply."""
        changed = {}
        for name, value in values.items():
            if not self.takes(name):
                known = ", ".join(self.specs) or "none"
                raise BadInput(f"unknown parameter {name[:80]!r}; this model takes: {known}")
            spec = self.specs.get(name)
            if spec is not None and spec.kind in _SCALARS and value is not None:
                value = _convert(name, value, _SCALARS[spec.kind])
            if spec is None or _to_json(value) != spec.default:
                changed[name] = value
        for name in self._required:
            if name not in changed:
                raise BadInput(f"parameter {name!r} is required")
        return _to_json(changed) if changed else ""

    def read_query(self, pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
        """Values from a query string, where everything is text and a list may repeat its name."""
        texts: dict[str, list[str]] = {}
        for name, text in pairs:
            texts.setdefault(name, []).append(text)
        return {name: self._from_texts(name, given) for name, given in texts.items()}

    def _from_texts(self, name: str, texts: list[str]) -> Any:
        kind = self.specs[name].kind if name in self.specs else "any"
        if len(texts) > 1:
            if kind in _SCALARS:
                raise BadInput(f"parameter {name!r} is given {len(texts)} times, but takes one value")
            return texts
        value: Any = texts[0]
        if kind != "str":
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return texts if kind == "list" and not isinstance(value, list) else value


def typed_parameters(encoded: str, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for the model, in the worker."""
    values = json.loads(encoded)
    return {name: _convert(name, value, annotations.get(name, Any)) for name, value in values.items()}


def _convert(name: str, value: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"parameter {name!r}: {error}") from None


def _to_json(value: Any) -> str:
    try:
        return _encode_sorted(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"parameters must be JSON values: {error}") from None
