"""Signatures that are known only once a file has been read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict


def signature(inputs: Iterable[tuple[str, Any]], outputs: Mapping[str, Any]) -> inspect.Signature:
    """Of a model with these annotated inputs that returns a dict of these annotated outputs."""
    kind = inspect.Parameter.POSITIONAL_ONLY
    typed_dict: Any = TypedDict
    return inspect.Signature(
        [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in inputs],
        return_annotation=typed_dict("Outputs", dict(outputs)),
    )


def with_input(call: Callable[..., Any], annotation: Any) -> inspect.Signature:
    """The signature of `call`, with another annotation on its first parameter."""
    declared = inspect.signature(call, eval_str=True)
    first, *others = declared.parameters.values()
    return declared.replace(parameters=[first.replace(annotation=annotation), *others])


def with_keywords(call: Callable[..., Any], annotations: Mapping[str, Any]) -> inspect.Signature:
    """The signature of `call`, with these optional parameters in place of its `**keywords`."""
    declared = inspect.signature(call, eval_str=True)
    kept = [
        parameter for parameter in declared.parameters.values() if parameter.kind != parameter.VAR_KEYWORD
    ]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    return declared.replace(parameters=kept + added)
