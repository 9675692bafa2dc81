"""`:classify` and `:regress`: from examples to rows, and from a row's result to classes or a number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.item_types import ItemType

from ...serving.description import ModelDescription

MAX_CONTEXT_VALUES = 1_000_000  # Once the context has been copied into each example.

_SCORE_OUTPUTS = ("scores", "predict_proba", "probabilities", "output_probability")
_NUMBERS = (int, float)


def rows_of_examples(request: Any, model: ModelDescription) -> list[Any]:
    examples = request.get("examples") if isinstance(request, dict) else None
    if not isinstance(examples, list) or not examples:
        raise BadInput('the body must be a JSON object with "examples", a list of at least one')
    context = request.get("context") or {}
    if not isinstance(context, dict):
        raise BadInput('"context" must be an object of features')
    if len(examples) > 1 and _size(context) * len(examples) > MAX_CONTEXT_VALUES:
        raise TooLarge(f"in all the examples together, the context is over {MAX_CONTEXT_VALUES} values")
    for position, example in enumerate(examples):
        if not isinstance(example, dict):
            raise BadInput(f"examples[{position}] must be an object of features")
        if shared := example.keys() & context.keys():
            raise BadInput(
                f"the feature {min(shared)[:80]!r} is in both the context and examples[{position}]"
            )
    rows = [context | example for example in examples]
    if len(rows[0]) == 1 and _takes_bare_values(model) and all(row.keys() == rows[0].keys() for row in rows):
        return [value for row in rows for value in row.values()]
    return rows


def to_classes(result: Any, labels: Sequence[str]) -> list[tuple[str, float]]:
    """Pairs of label and score."""
    if isinstance(result, dict):
        if "label" in result and type(result.get("score")) in _NUMBERS:
            return [(str(result["label"]), result["score"])]
        if name := next((name for name in _SCORE_OUTPUTS if name in result), None):
            own = result.get("classes", result.get("labels"))
            return to_classes(result[name], own if isinstance(own, list) else labels)
        if len(result) == 1:
            return to_classes(next(iter(result.values())), labels)
        if result and all(type(score) in _NUMBERS for score in result.values()):
            return list(result.items())
    elif isinstance(result, list):
        if all(type(score) in _NUMBERS for score in result):
            if labels and len(labels) != len(result):
                raise BadInput(f"the model gives {len(result)} scores for {len(labels)} labels; use :predict")
            return [
                (str(label), score) for label, score in zip(labels or range(len(result)), result, strict=True)
            ]
        pairs: list[Any] = [
            [one.get("label"), one.get("score")] if isinstance(one, dict) else one for one in result
        ]
        if all(map(_is_pair, pairs)):
            return [(str(label), score) for label, score in pairs]
    raise BadInput(":classify needs a score for each class, which this model does not give; use :predict")


def to_number(result: Any) -> float:
    while isinstance(result, list | dict) and len(result) == 1:
        (result,) = result.values() if isinstance(result, dict) else result
    if type(result) not in _NUMBERS:
        raise BadInput(
            ":regress needs one number for each example, which this model does not give; use :predict"
        )
    number: float = result
    return number


def _is_pair(value: Any) -> bool:
    return (
        type(value) is list
        and len(value) == 2
        and type(value[0]) in (str, int)
        and type(value[1]) in _NUMBERS
    )


def _takes_bare_values(model: ModelDescription) -> bool:
    """If so, an example's only feature is the row, whatever its name."""
    first, *others = model.signature.inputs
    if others or first.kind == "frame":
        return False
    return first.kind != "json" or not ItemType(first.schema).allows("object")


def _size(value: Any) -> int:
    """Text counts one for each 64 characters."""
    if isinstance(value, list | dict):
        return sum(1 + _size(item) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) // 64 if isinstance(value, str) else 0
