"""Finds the categories that an ONNX graph's encoders know, and the input column that each one reads."""

from __future__ import annotations

from typing import Any

import onnx
from msgspec import Struct

from .onnx_outline import attributes, integer_constants

_Columns = list[tuple[str, int] | None]  # For each column of a tensor, the input and column that it copies.

_KEEP_COLUMNS = {"Cast", "Flatten", "Identity", "Imputer", "Reshape", "Squeeze", "Unsqueeze"}
_CATEGORY_LISTS = ("cats_strings", "cats_int64s", "keys_strings", "keys_int64s")


class Categories(Struct):
    input: str
    width: int  # The input's number of columns.
    column: int
    values: list[Any]
    is_closed: bool  # The graph fails on any other value.


def read_categories(graph: Any) -> list[Categories]:
    """Where a column has several encoders, one that fails on other values comes last."""
    widths = {value.name: width for value in graph.input if (width := _width(value))}
    origins: dict[str, _Columns] = {name: [(name, at) for at in range(widths[name])] for name in widths}
    constants = integer_constants(graph)
    found = []
    for node in graph.node:
        if origins.keys().isdisjoint(node.input):
            continue
        if columns := _columns_after(node, origins, constants):
            origins[node.output[0]] = columns
        elif node.op_type in ("OneHotEncoder", "LabelEncoder"):
            settings = attributes(node)
            listed: list[Any] = next((settings[key] for key in _CATEGORY_LISTS if key in settings), [])
            values = [value.decode(errors="replace") if type(value) is bytes else value for value in listed]
            for name, column in filter(None, origins[node.input[0]]):
                if values and _is_text(graph, name) == isinstance(values[0], str):
                    found.append(Categories(name, widths[name], column, values, settings.get("zeros") == 0))
    return sorted(found, key=lambda categories: categories.is_closed)


def _columns_after(node: Any, origins: dict[str, _Columns], constants: dict[str, list[int]]) -> _Columns:
    first = origins.get(node.input[0], [])
    if node.op_type in _KEEP_COLUMNS:
        return first
    if node.op_type == "Where":  # How text is imputed.
        return origins.get(node.input[2], [])
    if node.op_type == "Concat":
        return [column for name in node.input for column in origins.get(name, [None])]
    if node.op_type in ("Gather", "ArrayFeatureExtractor"):
        return [first[at] for at in constants.get(node.input[1], []) if -len(first) <= at < len(first)]
    if node.op_type == "Slice" and len(node.input) > 2 and {*node.input[1:3]} <= constants.keys():
        return first[constants[node.input[1]][-1] : constants[node.input[2]][-1]]
    return []


def _width(value: Any) -> int:
    """0 for what is no table."""
    sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    if len(sizes) == 1:
        return 1
    return sizes[1] if len(sizes) == 2 and sizes[0] <= 1 else 0


def _is_text(graph: Any, name: str) -> bool:
    kind = next(value.type.tensor_type.elem_type for value in graph.input if value.name == name)
    return bool(kind == onnx.TensorProto.STRING)
