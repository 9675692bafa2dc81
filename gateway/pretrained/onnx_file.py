"""Serves an ONNX file, with the signature that its graph declares."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from carpool.handlers.errors import BadInput, MissingExtra
from carpool.handlers.tensors import show

from ..errors import StartupError
from ..logs import log
from ..model.declaration import model
from .tensor_graph import Feeds, Port, Structure, TensorGraph
from .tensor_model import TensorModel, chosen_outputs

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read when the library loads.
try:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    from .onnx_categories import read_categories
    from .onnx_outline import read_outline
    from .onnx_structure import read_structure
except ImportError:
    raise MissingExtra("An ONNX model", "onnx") from None

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(bool)": "bool",
    "tensor(string)": "str",
    **{f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_CPU = "CPUExecutionProvider"
_PREFERRED_PROVIDERS = ("CUDAExecutionProvider", _CPU)
_MAX_OVERRIDABLE = 16  # More are the weights, which some exporters list as inputs.


@model
class OnnxModel(TensorModel):
    """An ONNX graph. Its inputs and outputs keep their names."""

    def __init__(
        self, path: str, *, outputs: Sequence[str] = (), providers: Sequence[Any] = (), **settings: Any
    ) -> None:
        super().__init__(_OnnxGraph(path, outputs, providers), **settings)


class _OnnxGraph(TensorGraph):
    def __init__(self, path: str, outputs: Sequence[str], providers: Sequence[Any]) -> None:
        self.path = path
        self._outline = read_outline(path)  # First, so that its copy of the weights is gone by the next step.
        self._session = _open(path, providers)
        self._categories = read_categories(self._outline.graph)
        self.on_gpu = self._session.get_providers()[0] != _CPU
        self.outputs = chosen_outputs([_port(node) for node in self._session.get_outputs()], outputs)
        self._output_names = [port.name for port in self.outputs]

        # The runtime reports an unknown rank as it does a scalar.
        ranked = {value.name for value in self._outline.graph.input if _has_rank(value.type)}
        self.inputs = []
        for node in self._session.get_inputs():
            port = _port(node, node.name in ranked, node.type.startswith("optional"))
            if port.dtype is not None:
                self.inputs.append(port)
            elif not port.optional:
                raise StartupError(
                    f"{path}: input {node.name!r} is a {node.type}, which no request can carry"
                )
        overridable = self._session.get_overridable_initializers()
        if len(overridable) <= _MAX_OVERRIDABLE:
            self.inputs += [_port(node, True, True) for node in overridable if node.type in _DTYPES]

    def run(self, feeds: Feeds) -> list[Any]:
        try:
            return list(self._session.run(self._output_names, feeds))
        except InvalidArgument as error:
            raise BadInput(f"the graph refused the input: {error}") from None
        except Exception as error:
            if "Unknown Category" in str(error):
                raise BadInput(self._unseen_category(feeds)) from None
            raise

    def structure(self, row: Feeds | None) -> Structure:
        return read_structure(self._outline, self.inputs, row or {})

    def categories(self, name: str) -> Mapping[int, Sequence[Any]]:
        return {found.column: found.values for found in self._categories if found.input == name}

    def _unseen_category(self, feeds: Feeds) -> str:
        for found in self._categories:
            if found.is_closed and found.input in feeds:
                table = feeds[found.input].reshape(-1, found.width)
                known = set(found.values)
                for value in table[:, found.column].tolist():
                    if value not in known:
                        place = found.input if found.width == 1 else f"{found.input}[{found.column}]"
                        return f"{place} is {show(value)}, a category that the model was not trained on"
        return "the input holds a category that the model was not trained on"


def _port(node: Any, has_rank: bool = False, optional: bool = False) -> Port:
    kind = node.type[len("optional(") : -1] if node.type.startswith("optional(") else node.type
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in node.shape)
    return Port(node.name, _DTYPES.get(kind), shape if shape or has_rank else None, optional)


def _has_rank(kind: Any) -> bool:
    inner = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    return bool(inner.tensor_type.HasField("shape"))


def _open(path: str, providers: Sequence[Any]) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # Idle threads that spin take the cores that the front process needs between batches.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # Failures come back as exceptions; it would print callers' data too.
    available = onnxruntime.get_available_providers()
    chosen = [_provider(entry) for entry in ([providers] if isinstance(providers, str) else providers)]
    if missing := [name for name, _ in chosen if name not in available]:
        raise StartupError(f"ONNX Runtime has no provider {missing[0]!r} here, only {', '.join(available)}")
    chosen = chosen or [(name, {}) for name in _PREFERRED_PROVIDERS if name in available]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=chosen)
    except Exception as error:  # Its errors share no base class.
        raise StartupError(f"ONNX Runtime cannot load {path}: {error}") from None
    session.disable_fallback()  # Or one failed run would move it to the CPU for good, unnoticed.
    running = session.get_providers()
    if lost := [name for name, _ in chosen if name not in running]:
        log.warning("%s: %s did not start, so it runs on %s.", path, ", ".join(lost), ", ".join(running))
    return session


def _provider(entry: Any) -> tuple[str, dict[str, Any]]:
    match entry:
        case str():
            return entry, {}
        case [str() as name, Mapping() as options]:
            return name, dict(options)
    raise StartupError(
        f"{entry!r} is not a provider: give a name, or a name and its options, "
        'as in providers = [["CUDAExecutionProvider", { device_id = 1 }], "CPUExecutionProvider"]'
    )
