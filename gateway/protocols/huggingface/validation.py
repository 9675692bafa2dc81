"""The API's own checks of inputs and parameters. A request is told of all its faults at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from carpool.batching.ticket import Cause, Failure
from carpool.handlers.tensors import show

from ...config.tasks import Task
from ...errors import Failed

MAX_PROBLEMS = 20

# Each one's type, least value and greatest value.
_GENERATION_LIMITS: dict[str, tuple[type, float, float]] = {
    "min_length": (int, 1, 500),
    "max_length": (int, 1, 500),
    "top_k": (int, 1, math.inf),
    "top_p": (float, 0, 1),
    "max_time": (float, 0, 120),
    "temperature": (float, 0, 100),
    "repetition_penalty": (float, 0, 100),
    "num_return_sequences": (int, 1, 10),
}
_MAY_BE_EMPTY = ("past_user_inputs", "generated_responses")


class Problems(list[str]):
    """A failure's detail, which makes its `error` a list."""


def refuse(problems: Iterable[str]) -> None:
    """Raises if there are any."""
    if found := Problems(problem for problem, _ in zip(problems, range(MAX_PROBLEMS), strict=False)):
        raise Failed(Failure(Cause.BAD_INPUT, "; ".join(found), found))


def mismatch(place: str, value: Any, expected: str) -> str:
    found = "missing" if value is None else "empty" if value in ([], {}) else show(value)
    return f"{place} is {found}; expected {expected}"


def object_problems(task: Task, row: Any, place: str) -> Iterator[str]:
    if type(row) is not dict:
        yield mismatch(place, row, f"an object with {', '.join(task.fields)}")
        return
    for name, holds in task.fields.items():
        value, where = row.get(name), f"{place}.{name}"
        if holds == "table":
            yield from table_problems(value, where)
        elif holds == "texts":
            if not _are_texts(value) or not (value or name in _MAY_BE_EMPTY):
                yield mismatch(where, value, "a list of strings")
        elif type(value) is not str:
            yield mismatch(where, value, "a string" if holds == "text" else "an image in base64")
    if task.gives == "conversation":
        asked, answered = (row.get(name) for name in _MAY_BE_EMPTY)
        if type(asked) is list and type(answered) is list and len(asked) != len(answered):
            yield f"{place} needs as many generated_responses as past_user_inputs"


def table_problems(table: Any, place: str) -> Iterator[str]:
    if type(table) is not dict or not table:
        yield mismatch(place, table, "an object with a list for each column")
        return
    first_name, first = next(iter(table.items()))
    for name, column in table.items():
        if type(column) is not list or not column:
            yield mismatch(f"column {show(name)} of {place}", column, "a list of values")
        elif type(first) is list and first and len(column) != len(first):
            lengths = f"{show(first_name)} has {len(first)} and {show(name)} has {len(column)}"
            yield f"the columns of {place} need equal numbers of values, but {lengths}"


def parameter_problems(task: Task, parameters: dict[str, Any]) -> Iterator[str]:
    """Also puts the parameters that it checks in their one form."""
    if task.needs_labels:
        labels = parameters.get("candidate_labels")
        if type(labels) is str:
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        if labels and _are_texts(labels):
            parameters["candidate_labels"] = labels
        else:
            yield mismatch("parameter 'candidate_labels'", labels, "a list of strings, or one with commas")
    if not parameters:
        return
    writes = task.gives in ("texts", "conversation")
    checked = _GENERATION_LIMITS if writes else ("top_k",) if task.gives == "classes" else ()
    valid = set()
    for name in checked:
        if name in parameters:
            kind, least, most = _GENERATION_LIMITS[name]
            number = _number(parameters[name], kind)
            if number is not None and least <= number <= most:
                parameters[name] = number
                valid.add(name)
            else:
                span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
                noun = "a whole number" if kind is int else "a number"
                yield mismatch(f"parameter {name!r}", parameters[name], f"{noun} {span}")
    if {"min_length", "max_length"} <= valid and parameters["min_length"] > parameters["max_length"]:
        yield "parameter 'min_length' is greater than 'max_length'"


def _number(value: Any, kind: type) -> float | None:
    if type(value) is str:
        with suppress(ValueError):
            value = kind(value)
    if type(value) is float and kind is int:
        return int(value) if value.is_integer() else None
    return value if type(value) in (int, float) else None


def _are_texts(value: Any) -> bool:
    return type(value) is list and all(type(entry) is str for entry in value)
