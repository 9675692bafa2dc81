"""From a body, in any shape that clients have sent, to a task's rows and parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from carpool.handlers import jsonio
from carpool.handlers.charsets import decode_text
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.media.files import from_base64
from carpool.handlers.tensors import show

from ...config.tasks import Task
from ...wire.huggingface import INPUT_KEY, PARAMETERS_KEY
from .validation import mismatch, object_problems, refuse, table_problems

_OBJECT_START = re.compile(rb'(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*["}]')
_JSON_START = re.compile(rb'\s*(?:\[\s*["{\[\d-]|")')
_JSON_NAMES: dict[type, str] = {dict: "object", list: "array"}
_TENSOR_TYPES = {"float16": "<f2", "bfloat16": "<u2", "float32": "<f4", "float64": "<f8"}
_Shape = Annotated[list[Annotated[int, Meta(ge=1)]], Meta(min_length=1, max_length=16)]


class Envelope(Struct, gc=False):
    inputs: Any
    parameters: dict[str, Any]


def open_body(task: Task, body: bytes, claims_json: bool, limits: InputLimits) -> Envelope:
    """The content decides how it is read, since clients label it wrongly or not at all."""
    if task.takes in ("image", "audio", "tensor"):
        is_json = _OBJECT_START.match(body) or (task.takes != "tensor" and _JSON_START.match(body))
        if task.takes == "tensor" and not claims_json and not body.isascii():
            is_json = None  # Any bytes can start a tensor.
        return _unwrap(task, jsonio.loads(body, limits)) if is_json else Envelope(body, {})
    try:
        value = jsonio.loads(body, limits)
    except BadInput:
        if claims_json or _OBJECT_START.match(body) or not body.strip():
            raise
        value = None
    if not claims_json and not isinstance(value, dict | list | str):
        value = decode_text(body)
    return _unwrap(task, value)


def _unwrap(task: Task, value: Any) -> Envelope:
    """Any other key at the top of an object is a parameter too."""
    if type(value) is not dict:
        return Envelope(value, {})
    inputs, given = value.pop(INPUT_KEY, None), value.pop(PARAMETERS_KEY, None)
    value.pop("options", None)  # For the hosted service's own cache and queue.
    if not isinstance(given, dict | None):
        refuse([mismatch("parameters", given, "an object")])
    if task.takes == "object" and (beside := {key: value.pop(key) for key in task.fields if key in value}):
        if inputs is None or type(inputs) is dict:
            inputs = beside | (inputs or {})
        else:
            inputs = {next(iter(task.fields)): inputs} | beside
    elif task.takes in ("image", "audio", "table"):
        other = value.pop(task.takes if task.takes in value or task.takes != "table" else "data", None)
        inputs = other if inputs is None else inputs
    parameters = value | given if given else value
    return Envelope(inputs, {name: one for name, one in parameters.items() if one is not None})


def rows_of(task: Task, inputs: Any) -> tuple[list[Any], bool]:
    """The rows, and whether one came bare."""
    if type(inputs) is not list or not inputs:
        rows, single = [inputs], True
    else:
        is_numbers = task.takes != "text" and not isinstance(inputs[0], str | dict)
        rows, single = ([inputs], True) if is_numbers else (inputs, False)
    if task.gives == "conversation":
        rows = [_with_history({"text": row} if type(row) is str else row) for row in rows]
    return rows, single


def _with_history(row: Any) -> Any:
    if type(row) is not dict:
        return row
    return row | {name: [] for name in ("past_user_inputs", "generated_responses") if row.get(name) is None}


def row_problems(task: Task, rows: list[Any], single: bool, declared: set[str]) -> Iterator[str]:
    """`declared` names the JSON types that the model's annotation asks for, which are let through."""
    for index, row in enumerate(rows):
        place = "inputs" if single else f"inputs[{index}]"
        if task.takes == "object":
            yield from object_problems(task, row, place)
        elif task.takes == "text":
            if type(row) is not str and not (row and _JSON_NAMES.get(type(row)) in declared):
                yield mismatch(place, row, "a string, or a list of strings" if single else "a string")
        elif not row or isinstance(row, int | float):
            yield mismatch(place, row or None, f"the {task.takes}, as the whole body or in base64")


def read_table(inputs: Any) -> dict[str, list[Any]]:
    if type(inputs) is dict and len(inputs) == 1 and type(inner := next(iter(inputs.values()))) is dict:
        inputs = inner if inputs.keys() <= {"data", "table"} else inputs
    refuse(table_problems(inputs, "the table"))
    return dict(inputs)


def read_tensor(inputs: Any, parameters: dict[str, Any], limits: InputLimits) -> NDArray[Any]:
    """Takes `shape` and `dtype` out of the parameters."""
    given, dtype, problems = parameters.pop("shape", None), parameters.pop("dtype", None), []
    shape: list[int] = []
    try:
        shape = msgspec.convert(given, _Shape, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        problems.append(mismatch("parameter 'shape'", given, "a list of 1 to 16 sizes above 0"))
    dtype = dtype.removeprefix("torch.") if type(dtype) is str else dtype
    if type(dtype) is not str or dtype not in _TENSOR_TYPES:
        problems.append(mismatch("parameter 'dtype'", dtype, f"one of {', '.join(_TENSOR_TYPES)}"))
    if not isinstance(inputs, str | bytes):
        problems.append(mismatch("inputs", inputs, "a tensor's bytes in base64"))
    refuse(problems)
    count, element = math.prod(shape), np.dtype(_TENSOR_TYPES[dtype])
    if count > limits.max_tensor_elements:
        raise TooLarge(f"the tensor has over {limits.max_tensor_elements} elements (max_tensor_elements)")
    raw = from_base64(inputs) if type(inputs) is str else inputs
    if len(raw) != count * element.itemsize:
        needed = f"shape {shape} of {show(dtype)} needs {count * element.itemsize}"
        refuse([f"the tensor has {len(raw)} bytes, but {needed}"])
    array = np.frombuffer(raw, element).reshape(shape)
    # NumPy has no bfloat16, which is the top half of a float32.
    return (array.astype("<u4") << 16).view("<f4") if dtype == "bfloat16" else array
