"""Reads from an ONNX graph's operations which outputs may depend on other rows, or vary in length.

The file's own shapes may be mislabelled, so they are inferred afresh, for a batch of a size that nothing
else has. Any axis whose size is a multiple of that holds rows. One pass then follows the inputs' values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx
from msgspec import Struct

from .onnx_outline import attributes, integer_constants
from .tensor_graph import Feeds, Port, Structure

_ROWS = 10_007  # A prime.
_Shape = list[int | None]

_READS_NO_VALUES = {"Shape", "Size", "OptionalHasElement", "SequenceLength"}
# The inputs whose values decide the size of the result.
_SIZING_INPUTS = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape", "If"), slice(0, 1)),
    **dict.fromkeys(("Compress", "Reshape", "Expand", "Tile", "TopK", "Pad", "OneHot", "Split"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Resize"), slice(1, None)),
    **dict.fromkeys(("NonMaxSuppression", "Range", "Loop"), slice(None)),
}
_SCALES_BY_WHOLE_BATCH = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
# Operations that work along an axis, and the axis if none is given.
_DEFAULT_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin"), 0),
}
_LOOKUPS = {"Gather", "GatherElements", "GatherND"}
_SLIDING = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "InstanceNormalization"}


class _Flow(Struct, frozen=True):
    """How a tensor depends on the inputs."""

    has_values: bool = False  # And not merely their shapes.
    is_counted: bool = False  # It comes from a range, as an index of each row's own place does.
    mixed_by: str | None = None
    is_variable: bool = False


def read_structure(outline: Any, inputs: Sequence[Port], row: Feeds) -> Structure:
    is_dynamic = all((port.shape or ())[:1] == (-1,) for port in inputs if not port.optional)
    graph = _with_shapes(outline, inputs, row).graph
    walk = _Walk(is_dynamic)
    for port in inputs:
        if not port.optional or (port.shape or ())[:1] == (-1,):
            walk.flows[port.name] = _Flow(has_values=True)
    walk.through(graph)

    structure = Structure()
    for output in graph.output:
        flow = walk.flows.get(output.name, _Flow())
        if flow.mixed_by:
            structure.mixed[output.name] = flow.mixed_by
        leading = (walk.shapes.get(output.name) or [None])[0]
        if flow.is_variable and leading != (_ROWS if is_dynamic else 1):
            is_declared_as_one = not is_dynamic and _declared(outline, output.name)[:1] == [1]
            if not is_declared_as_one:
                structure.variable.add(output.name)
    return structure


def _declared(outline: Any, name: str) -> _Shape:
    return next(_shape(value) or [] for value in outline.graph.output if value.name == name)


def _with_shapes(outline: Any, inputs: Sequence[Port], row: Feeds) -> Any:
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    del model.graph.value_info[:]
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    required = {port.name for port in inputs if not port.optional}
    for value in model.graph.input:
        if value.name in required:
            sizes = [_ROWS, *row[value.name].shape[1:]] if value.name in row else [_ROWS]
            for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
                if dim.dim_value <= 0:
                    dim.dim_value = size
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except onnx.shape_inference.InferenceError:  # The runtime is more lenient. Axis 0 then stands for rows.
        return model


def _shape(value: Any) -> _Shape | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]


class _Walk:
    def __init__(self, is_dynamic: bool) -> None:
        self._is_dynamic = is_dynamic
        self._constants: dict[str, list[int]] = {}
        self.flows: dict[str, _Flow] = {}
        self.shapes: dict[str, _Shape | None] = {}

    def through(self, graph: Any) -> None:
        self._constants |= integer_constants(graph)
        self.shapes |= {
            value.name: _shape(value) for value in (*graph.input, *graph.value_info, *graph.output)
        }
        for node in graph.node:
            if node.op_type != "Constant":
                self.flows |= dict.fromkeys(filter(None, node.output), self._flow_after(node))

    def _flow_after(self, node: Any) -> _Flow:
        sources = [self._flow(name) for name in node.input] + self._subgraph_results(node)
        has_values = any(source.has_values for source in sources)
        sizing = sources if node.op_type == "Loop" else sources[: len(node.input)]
        sizing = sizing[_SIZING_INPUTS.get(node.op_type, slice(0))]
        is_sized_by_values = any(source.has_values for source in sizing)
        if node.op_type == "StringNormalizer" and attributes(node).get("stopwords"):
            is_sized_by_values = has_values
        mixed_by = next((source.mixed_by for source in sources if source.mixed_by), None)
        if not mixed_by and has_values and (is_sized_by_values or self._mixes(node)):
            mixed_by = f"{node.op_type} {node.name}".strip()
        is_variable = is_sized_by_values or any(source.is_variable for source in sources)
        if node.op_type in _READS_NO_VALUES and not is_variable:
            return _Flow()
        is_counted = node.op_type == "Range" or any(source.is_counted for source in sources)
        return _Flow(has_values, is_counted, mixed_by, is_variable)

    def _flow(self, name: str) -> _Flow:
        return self.flows.get(name, _Flow())

    def _subgraph_results(self, node: Any) -> list[_Flow]:
        results = []
        for attribute in node.attribute:
            if attribute.HasField("g"):
                for inner, outer in zip(attribute.g.input, node.input, strict=False):
                    self.flows[inner.name] = self._flow(outer)
                self.through(attribute.g)
                results += [self._flow(output.name) for output in attribute.g.output]
        return results

    def _row_axes(self, name: str) -> list[int] | None:
        """None where the shapes do not tell."""
        shape = self.shapes.get(name)
        if shape is None or not self._is_dynamic:
            return None
        axes = [axis for axis, size in enumerate(shape) if size and size % _ROWS == 0]
        return axes if axes or None not in shape else None

    def _mixes(self, node: Any) -> bool:
        kind = node.op_type
        if kind in _READS_NO_VALUES or not node.input:
            return False
        if kind in _SCALES_BY_WHOLE_BATCH or self._loses_rows(node):
            return True
        settings = attributes(node)
        if kind == "Scan":
            scanned = node.input[-settings["num_scan_inputs"] :]
            axes = settings.get("scan_input_axes", [0] * len(scanned))
            return any(self._is_row_axis(name, axis) for name, axis in zip(scanned, axes, strict=True))
        if not self._flow(node.input[0]).has_values:
            return False
        return any(self._is_row_axis(node.input[0], axis) for axis in self._axes_worked_on(node, settings))

    def _loses_rows(self, node: Any) -> bool:
        """Whether the shapes show rows that are merged, paired with each other, or dealt out anew."""
        before = [self._row_axes(name) for name in node.input if self._flow(name).has_values]
        after = self._row_axes(node.output[0]) if node.output else None
        if after is None or not any(before):
            return False
        if len(after) != 1:
            return True
        if node.op_type == "Reshape" and before[0]:
            old, new = self.shapes[node.input[0]] or [], self.shapes[node.output[0]] or []
            outer = [old[: before[0][0]], new[: after[0]]]
            if old[before[0][0]] == new[after[0]] == _ROWS and None not in (*outer[0], *outer[1]):
                return len({math.prod(size or 0 for size in sizes) for sizes in outer}) > 1
        return False

    def _is_row_axis(self, name: str, axis: int) -> bool:
        if not self._flow(name).has_values:
            return False
        shape, axes = self.shapes.get(name), self._row_axes(name)
        if axis < 0 and shape is not None:
            axis += len(shape)
        return axis == 0 if axes is None else axis in axes

    def _axes_worked_on(self, node: Any, settings: dict[str, Any]) -> Sequence[int]:
        """The axes of its first input along which an operation combines or moves values."""
        kind, first = node.op_type, node.input[0]
        every_axis = range(len(self.shapes.get(first) or [None]))
        given = self._constants.get(node.input[1], [0]) if len(node.input) > 1 and node.input[1] else None
        if kind.startswith("Reduce") or kind in ("CumSum", "CumProd"):
            axes: list[int] | None = settings.get("axes", given)
            return axes or (() if settings.get("noop_with_empty_axes") else every_axis)
        if kind in _DEFAULT_AXES:
            return [settings.get("axis", _DEFAULT_AXES[kind])]
        if kind == "MeanVarianceNormalization":
            return list(settings.get("axes", [0]))
        if kind == "BatchNormalization" and settings.get("training_mode"):
            return [0]
        if kind in _LOOKUPS and not settings.get("batch_dims"):
            indices = self._flow(node.input[1])
            if indices.has_values and not indices.is_counted:
                return [settings.get("axis", 0)]
        if self._row_axes(first) is None:  # The rest are common along an axis 0 that is not the rows.
            return ()
        if kind in ("LSTM", "GRU", "RNN"):
            return [settings.get("layout", 0)]
        if kind in _SLIDING:
            return every_axis[1:]
        if kind == "Slice":
            has_axes = len(node.input) > 3 and node.input[3]
            return self._constants.get(node.input[3], []) if has_axes else settings.get("axes", [0])
        if kind == "Split":
            return [settings.get("axis", 0)]
        if kind == "MatMul":
            return [-1]
        return ()
