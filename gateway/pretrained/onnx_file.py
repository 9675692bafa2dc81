"""Serves an ONNX file, with the signature that its graph declares."""

from __future__ import annotations

import keyword
import os
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from carpool.handlers.errors import BadInput, BadResult, MissingExtra
from carpool.handlers.schema import Tensor

from ..errors import StartupError
from ..logs import log
from ..model.declaration import model
from .signatures import signature

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(bool)": "bool",
    "tensor(string)": "str",
    **{f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_PREFERRED_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


@model
class OnnxModel:
    """An ONNX graph. Its inputs and outputs keep their names."""

    def __init__(self, path: str, *, outputs: Sequence[str] = (), providers: Sequence[Any] = ()) -> None:
        self._session, self._invalid_argument = _open(path, providers)
        inputs, self._outputs = self._session.get_inputs(), _chosen(self._session.get_outputs(), outputs)
        if not inputs:
            raise StartupError(f"{path} has no inputs")
        for node in inputs:
            if node.type not in _DTYPES:
                raise StartupError(
                    f"{path}: input {node.name!r} is a {node.type}, which no request can carry"
                )
        self.input_names = tuple(node.name for node in inputs)

        # Axis 0 holds rows if every input agrees on it. A run takes `_run_rows` of them; None for any.
        self._has_rows, self._run_rows = _batch_axis(inputs, self._outputs)
        self._row_symbols = {node.shape[0] for node in inputs if node.shape}
        self._one_by_one = not self._has_rows or not all(map(self._leads_with_rows, self._outputs))
        self._explain(path)

        annotated = [
            (
                _parameter_name(node.name, index),
                _annotation(node, self._has_rows, unknown_is_scalar=len(inputs) > 1),
            )
            for index, node in enumerate(inputs)
        ]
        results = {node.name: _annotation(node, self._keeps_rows(node)) for node in self._outputs}
        self.__signature__ = signature(annotated, results)

    def __call__(self, *inputs: NDArray[Any]) -> dict[str, Any]:
        rows = len(inputs[0])
        if self._one_by_one:
            runs = [self._run_one(inputs, row) for row in range(rows)]
            columns = [list(column) for column in zip(*runs, strict=True)]
        else:
            size = self._run_rows or rows
            runs = [
                self._run_some([array[at : at + size] for array in inputs]) for at in range(0, rows, size)
            ]
            columns = [_concatenate(column) for column in zip(*runs, strict=True)]
        return {node.name: column for node, column in zip(self._outputs, columns, strict=True)}

    def _run_some(self, inputs: list[NDArray[Any]]) -> list[Any]:
        rows = len(inputs[0])
        size = self._run_rows or rows
        if rows < size:  # Filled with a real row, because zeros may be invalid input.
            inputs = [array[np.minimum(np.arange(size), rows - 1)] for array in inputs]
        results = self._run(inputs)
        for node, result in zip(self._outputs, results, strict=True):
            if len(result) != size:
                raise BadResult(f"output {node.name!r} has {len(result)} entries for {size} rows")
        return [result[:rows] for result in results]

    def _run_one(self, inputs: Sequence[NDArray[Any]], row: int) -> list[Any]:
        results = self._run([array[row : row + 1] if self._has_rows else array[row, ...] for array in inputs])
        return [
            result[0] if self._keeps_rows(node) else result
            for node, result in zip(self._outputs, results, strict=True)
        ]

    def _run(self, inputs: Sequence[NDArray[Any]]) -> list[Any]:
        names = [node.name for node in self._outputs]
        try:
            return list(self._session.run(names, dict(zip(self.input_names, inputs, strict=True))))
        except self._invalid_argument as error:
            raise BadInput(f"the graph refused the input: {error}") from None

    def _leads_with_rows(self, node: Any) -> bool:
        return _leads_with(node, self._run_rows)

    def _keeps_rows(self, node: Any) -> bool:
        """Whether this output's axis 0 is the rows, rather than part of one row's result."""
        if not self._one_by_one:
            return True
        return self._has_rows and (
            _leads_with(node, 1) or (bool(node.shape) and node.shape[0] in self._row_symbols - {None})
        )

    def _explain(self, path: str) -> None:
        if not self._has_rows:
            cause = "its inputs share no batch axis, so each row is a whole input and runs alone"
        elif self._one_by_one:
            names = ", ".join(node.name for node in self._outputs if not self._leads_with_rows(node))
            cause = f"rows run one by one, because these outputs have no batch axis: {names}"
        elif self._run_rows:
            cause = f"its batch axis is fixed, so rows run {self._run_rows} at a time"
        else:
            return
        log.warning("%s: %s. Export it with a dynamic axis 0 to gain from batching.", path, cause)


def _open(path: str, providers: Sequence[Any]) -> tuple[Any, type[Exception]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read when the library loads.
    try:
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    except ImportError:
        raise MissingExtra("An ONNX model", "onnx") from None
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # Idle threads that spin take the cores that the front process needs between batches.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # Failures come back as exceptions; it would print callers' data too.
    available = onnxruntime.get_available_providers()
    if missing := [name for name in providers if name not in available]:
        raise StartupError(f"ONNX Runtime has no provider {missing[0]!r} here, only {', '.join(available)}")
    chosen = list(providers) or [name for name in _PREFERRED_PROVIDERS if name in available]
    try:
        return onnxruntime.InferenceSession(path, options, providers=chosen), InvalidArgument
    except Exception as error:  # Its errors share no base class.
        raise StartupError(f"ONNX Runtime cannot load {path}: {error}") from None


def _chosen(nodes: list[Any], names: Sequence[str]) -> list[Any]:
    by_name = {node.name: node for node in nodes}
    names = [names] if isinstance(names, str) else names
    if missing := [name for name in names if name not in by_name]:
        raise StartupError(f"the graph has no output {missing[0]!r}; its outputs are: {', '.join(by_name)}")
    return [by_name[name] for name in names] or nodes


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def _leads_with(node: Any, size: int | None) -> bool:
    if node.type.startswith("seq(map"):  # A classifier's scores by label, one map a row.
        return True
    return bool(node.shape) and _fixed(node.shape[0]) == size


def _batch_axis(inputs: list[Any], outputs: list[Any]) -> tuple[bool, int | None]:
    sizes = {_fixed(node.shape[0]) for node in inputs if node.shape}
    if len(sizes) != 1 or not all(node.shape for node in inputs):
        return False, None
    (size,) = sizes
    if size in (None, 1):
        return True, size
    # A fixed 3 may as well be an image's channels: it means rows only if every output has it too.
    has_rows = all(len(node.shape) > 1 for node in inputs) and all(
        _leads_with(node, size) for node in outputs
    )
    return has_rows, size if has_rows else None


def _annotation(node: Any, has_rows: bool, unknown_is_scalar: bool = False) -> Any:
    if node.type not in _DTYPES:
        return list
    sizes = [-1 if _fixed(size) is None else size for size in node.shape[1 if has_rows else 0 :]]
    # The runtime reports an unknown rank as it does a scalar.
    return Annotated[
        np.ndarray, Tensor(_DTYPES[node.type], sizes if node.shape or unknown_is_scalar else None)
    ]


def _parameter_name(name: str, index: int) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_input_{index}_"


def _concatenate(pieces: Sequence[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]
