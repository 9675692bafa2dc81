"""An ONNX model without its weights: cheap to keep, copy and search."""

from __future__ import annotations

import math
from typing import Any

import onnx
import onnx.inliner

from ..errors import StartupError

_MAX_KEPT_ELEMENTS = 1024  # Shapes, axes and indices are this small.


def read_outline(path: str) -> Any:
    """Each large initializer becomes an input of the same type and shape."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise StartupError(f"cannot load {path} as ONNX: {error}") from None
    graph = model.graph
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if math.prod(tensor.dims) > _MAX_KEPT_ELEMENTS or tensor.data_location == tensor.EXTERNAL:
            if tensor.name not in declared:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return onnx.load_from_string(model.SerializeToString())  # A message frees its memory only as a whole.


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def integer_constants(graph: Any) -> dict[str, list[int]]:
    """The graph's own small tensors of integers, flattened, by name."""
    values: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            (values[node.output[0]],) = attributes(node).values()
    found = {}
    for name, value in values.items():
        if isinstance(value, onnx.TensorProto):
            is_small = math.prod(value.dims) <= _MAX_KEPT_ELEMENTS and value.data_location != value.EXTERNAL
            if is_small and value.data_type in (value.INT32, value.INT64):
                found[name] = onnx.numpy_helper.to_array(value).reshape(-1).tolist()
        elif isinstance(value, int):
            found[name] = [value]
        elif isinstance(value, list) and all(isinstance(item, int) for item in value):
            found[name] = value
    return found
