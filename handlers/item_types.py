"""The `T` of `list[T]`: its JSON Schema, which is all that the front knows of it, and what that tells."""

from __future__ import annotations

import math
from typing import Any

import msgspec

from .annotations import array_schema, is_array
from .contract import NO_LIMITS
from .tensors import from_lists

_MAX_EXAMPLE_DEPTH = 8
_EXAMPLE_TEXTS = {
    "date-time": "2024-01-31T12:00:00Z",
    "date": "2024-01-31",
    "time": "12:00:00",
    "duration": "PT1S",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "decimal": "1.5",
}


def json_schema(item: Any) -> dict[str, Any] | None:
    """Raises TypeError if JSON cannot be decoded as this type."""
    if item is Any:
        return None
    if hasattr(item, "model_json_schema"):
        return dict(item.model_json_schema())
    try:
        msgspec.json.Decoder(item)
        schema = msgspec.json.schema(item, schema_hook=_custom_schema)
    except NameError as error:
        raise TypeError(str(error)) from None
    return dict(msgspec.json.decode(msgspec.json.encode(schema, enc_hook=str)))  # Defaults may be the user's.


def _custom_schema(custom: type) -> dict[str, Any]:
    if is_array(custom):
        return {"type": "array", "items": {}}
    if not hasattr(custom, "model_validate"):
        raise TypeError(f"{getattr(custom, '__name__', custom)} is not a type that JSON can be decoded as")
    return {"title": custom.__name__}


def convert_custom(custom: Any, value: Any) -> Any:
    """Builds arrays, and lets pydantic check its own models."""
    if is_array(custom):
        return from_lists(value, array_schema(custom).dtype, "the array", NO_LIMITS)
    try:
        return custom.model_validate(value)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'item'}: {fault['msg']}" for fault in error.errors())
        raise ValueError("; ".join(faults)) from None


def holds_untyped_values(item: Any) -> bool:
    """Whether converting to this type can hand on a list or dict of the input itself."""
    seen, waiting = set(), list[Any]([msgspec.inspect.type_info(item)])
    while waiting:
        node = waiting.pop()
        if isinstance(node, msgspec.inspect.AnyType | msgspec.inspect.CustomType):
            return True
        if isinstance(node, tuple):
            waiting += node
        elif isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field) and id(node) not in seen:
            seen.add(id(node))
            waiting += msgspec.structs.astuple(node)
    return False


class ItemType:
    """A JSON Schema, or a part of one, with references followed."""

    def __init__(self, schema: Any, definitions: dict[str, Any] | None = None) -> None:
        schema = schema if isinstance(schema, dict) else {}
        self._definitions: dict[str, Any] = definitions or schema.get("$defs", {})
        if "$ref" in schema:
            schema = self._definitions.get(schema["$ref"].rpartition("/")[2], {})
        self._schema: dict[str, Any] = schema
        self._choices = [self._part(part) for part in schema.get("anyOf") or schema.get("oneOf") or ()]
        self.fields: dict[str, Any] = dict(schema.get("properties", {}))
        self.names: set[str] = (
            {schema["type"]} if isinstance(schema.get("type"), str) else set()
        )  # Empty: any.
        for value in schema.get("enum", ()):
            self.names.add("string" if isinstance(value, str) else "null" if value is None else "integer")
        for choice in self._choices:
            self.fields |= choice.fields
            if all(other.names for other in self._choices):
                self.names |= choice.names
        self.is_bytes: bool = schema.get("contentEncoding") == "base64" or any(
            c.is_bytes for c in self._choices
        )
        self.is_text = self.names - {"null"} == {"string"} and not self.is_bytes

    def _part(self, schema: Any) -> ItemType:
        return ItemType(schema, self._definitions)

    def allows(self, name: str) -> bool:
        return not self.names or name in self.names

    def field(self, name: str) -> ItemType:
        return self._part(self.fields.get(name))

    def element(self) -> ItemType:
        return self._part(self._schema.get("items"))

    def example(self, depth: int = 0) -> Any:
        """A value of this type. Raises LookupError if none can be made up."""
        schema = self._schema
        if depth > _MAX_EXAMPLE_DEPTH:
            raise LookupError("the type holds itself")
        for keyword in ("examples", "enum"):
            if schema.get(keyword):
                return schema[keyword][0]
        if "const" in schema:
            return schema["const"]
        if self._choices:
            return next((c for c in self._choices if c.names != {"null"}), self._choices[0]).example(
                depth + 1
            )
        match schema.get("type"):
            case "object" if self.fields or "additionalProperties" in schema:
                return {name: self.field(name).example(depth + 1) for name in schema.get("required", ())}
            case "array" if "prefixItems" in schema:
                return [self._part(part).example(depth + 1) for part in schema["prefixItems"]]
            case "array":
                return [self.element().example(depth + 1)] * schema.get("minItems", 1)
            case "string" if "pattern" not in schema:
                text = "aGk=" if self.is_bytes else _EXAMPLE_TEXTS.get(schema.get("format", ""), "hello")
                return text.ljust(schema.get("minLength", 0), "o")[: schema.get("maxLength")]
            case "integer" | "number" as name if "multipleOf" not in schema:
                return _example_number(schema, whole=name == "integer")
            case "boolean":
                return True
        raise LookupError("the type is too loose, or too strict")


def _example_number(schema: dict[str, Any], whole: bool) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    number = (
        1
        if low < 1 < high
        else low + 1
        if high == math.inf
        else high - 1
        if low == -math.inf
        else (low + high) / 2
    )
    return int(number) if whole else float(number)
