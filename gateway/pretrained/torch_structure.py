"""Reads from a PyTorch model's operations which outputs may depend on other rows, or vary in length.

The model is traced at two batch sizes. An axis whose size differs between the traces holds rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .tensor_graph import Structure

_Shape = tuple[int, ...]

_READS_NO_VALUES = {"empty_like", "full_like", "ones_like", "zeros_like"}
_READS_NO_VALUES |= {"new_empty", "new_full", "new_ones", "new_zeros"}
# They have a `dim`, but each row stays whole and in its place.
_KEEPS_ROWS = {
    "unsqueeze",
    "unsqueeze_",
    "squeeze",
    "squeeze_",
    "permute",
    "stack",
    "slice",
    "repeat_interleave",
}
_SCALES_BY_WHOLE_BATCH = ("_dynamic", "choose_qparams")
_LOOKUPS = {"index", "index_select", "embedding", "take"}


class _Step(Struct):
    """An operation on the inputs' values."""

    name: str
    sources: list[int]  # The earlier steps that made its arguments.
    before: list[_Shape]  # Of those arguments.
    after: list[_Shape]
    axes: list[int]  # Of its first argument, along which it works.
    is_variable: bool = False  # Values decide the size of its result.
    decides: bool = False  # It hands a value to the model's own code, which may branch on it.


class Trace(Struct):
    steps: list[_Step]
    outputs: dict[str, int | None]  # The step that made each.


def trace(forward: Callable[[dict[str, Any]], dict[str, Any]], tensors: dict[str, Any]) -> Trace:
    recorder = _Recorder(list(tensors.values()))
    with recorder:
        results = forward(tensors)
    return Trace(recorder.steps, {name: recorder.maker(result) for name, result in results.items()})


def compare(traces: Sequence[Trace]) -> Structure:
    """With one trace, only what needs no second batch size is found."""
    first, second = traces[0], traces[-1]
    mixed_everywhere = next((step.name for step in first.steps if step.decides), None)
    if [step.name for step in first.steps] != [step.name for step in second.steps]:
        mixed_everywhere, second = "operations that change with the batch size", first
    mixed: list[str | None] = []
    variable: list[bool] = []
    for step, twin in zip(first.steps, second.steps, strict=True):
        inherited = next(filter(None, (mixed[source] for source in step.sources)), None)
        mixes = step.is_variable or _mixes(step, twin, is_compared=second is not first)
        mixed.append(inherited or (step.name if mixes else None))
        variable.append(step.is_variable or any(variable[source] for source in step.sources))

    structure = Structure()
    for name, maker in first.outputs.items():
        if cause := mixed_everywhere or (maker is not None and mixed[maker]):
            structure.mixed[name] = cause
        if maker is not None and variable[maker]:
            structure.variable.add(name)
    return structure


def _mixes(step: _Step, twin: _Step, is_compared: bool) -> bool:
    if any(part in step.name for part in _SCALES_BY_WHOLE_BATCH):
        return True
    if not is_compared:
        return bool(step.before) and step.after[:1] == [()]
    before = [_row_axes(*shapes) for shapes in zip(step.before, twin.before, strict=False)]
    if not any(before) or not step.after:
        return False
    return len(_row_axes(step.after[0], twin.after[0])) != 1 or not set(step.axes).isdisjoint(before[0])


def _row_axes(shape: _Shape, twin: _Shape) -> list[int]:
    return [axis for axis, (size, other) in enumerate(zip(shape, twin, strict=False)) if size != other]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Follows values by their storage, so that views and writes in place are followed too."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.steps = [_Step("input", [], [], [], [])]
        self._makers = {_storage(tensor): 0 for tensor in inputs}
        self._counted: set[Any] = set()  # What comes from a range, as an index of each row's own place does.

    def maker(self, value: Any) -> int | None:
        return self._makers.get(_storage(value)) if isinstance(value, torch.Tensor) else None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = operation.__name__.partition(".")[0]
        taken, made = _tensors((args, kwargs)), _tensors(result)
        if name == "arange" or any(_storage(tensor) in self._counted for tensor in taken):
            self._counted.update(map(_storage, made))
        followed = [tensor for tensor in taken if self.maker(tensor) is not None]
        if not followed or name in _READS_NO_VALUES:
            return result

        tags = getattr(operation, "tags", None)
        step = _Step(
            name,
            [self._makers[_storage(tensor)] for tensor in followed],
            [tuple(tensor.shape) for tensor in followed],
            [tuple(tensor.shape) for tensor in made],
            self._axes(name, operation, args, kwargs or {}) if followed[0] is taken[0] else [],
        )
        if not hasattr(operation, "_schema"):  # Such as `cond`, whose branches are out of sight.
            step.decides = True
        elif name == "index":
            masks = [index for index in _tensors(args[1]) if index.dtype in (torch.bool, torch.uint8)]
            step.is_variable = any(self.maker(mask) is not None for mask in masks)
        else:
            step.is_variable = torch.Tag.dynamic_output_shape in (tags or ()) or "nms" in name
            step.decides = torch.Tag.data_dependent_output in (tags or ())
        self._makers |= dict.fromkeys(map(_storage, made), len(self.steps))
        self.steps.append(step)
        return result

    def _axes(self, name: str, operation: Any, args: Any, kwargs: dict[str, Any]) -> list[int]:
        if name in _KEEPS_ROWS or not hasattr(operation, "_schema"):
            return []
        parameters = operation._schema.arguments
        given = {one.name: one.default_value for one in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        axes = given.get("dim", given.get("dims"))
        if name in _LOOKUPS:
            indices = _tensors(args[1][:1] if name == "index" else args[1:])
            if not any(self.maker(one) is not None and _storage(one) not in self._counted for one in indices):
                return []
            axes = axes or 0
        if "batch_norm" in name and given.get("training"):
            axes = 0
        rank = _tensors((args, kwargs))[0].ndim or 1
        return [axis % rank for axis in pytree.tree_leaves(axes) if isinstance(axis, int)]


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: Any) -> Any:
    """Holds none of its memory, and is never equal to a later one at the same address."""
    return StorageWeakRef((tensor if tensor.layout == torch.strided else tensor._values()).untyped_storage())
