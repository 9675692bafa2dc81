"""A model's interface in plain values. The worker reads it, so that the front need not import the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_args, get_origin

from msgspec import Struct

from carpool.handlers.batch import OutputSpec, describe_outputs
from carpool.handlers.contract import InputSpec
from carpool.handlers.inputs import describe_inputs

from ..errors import StartupError
from .context import Context
from .parameters import ParameterSpec, describe_parameter, parameter_type


class Signature(Struct, frozen=True, kw_only=True):
    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...] = ()
    parameters: tuple[ParameterSpec, ...] = ()
    any_parameter: bool = False  # It takes **kwargs.
    context: str | None = None  # The parameter that takes `list[Context]`.
    streams: bool = False
    summary: str = ""


class Annotations(Struct):
    """The user's own types, which stay in the worker."""

    inputs: dict[str, Any]
    parameters: dict[str, Any]


def read_signature(model: Callable[..., Any]) -> tuple[Signature, Annotations]:
    try:
        declared = inspect.signature(model, eval_str=True)
    except NameError as error:
        raise StartupError(f"cannot read the model's annotations: {error}; import that at the top") from None
    annotations = Annotations({}, {})
    parameters, context, any_parameter = [], None, False
    for name, parameter in declared.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            any_parameter = True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            raise StartupError(f"a model cannot take *{name}: give each input a parameter of its own")
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            missing = parameter.annotation is parameter.empty
            if parameter.default is not parameter.empty and annotations.inputs:
                raise StartupError(f"{name} has a default, so it is a request parameter: put '*,' before it")
            annotations.inputs[name] = list if missing else parameter.annotation
        elif _is_context(parameter.annotation):
            context = name
        else:
            annotations.parameters[name] = parameter_type(parameter)
            parameters.append(describe_parameter(parameter))
    if not annotations.inputs:
        raise StartupError("a model needs a positional parameter for its batch, such as texts: list[str]")
    if names := getattr(model, "input_names", None):
        annotations.inputs = dict(zip(names, annotations.inputs.values(), strict=True))
    try:
        inputs = describe_inputs(annotations.inputs)
    except TypeError as error:
        raise StartupError(str(error)) from None
    returns = declared.return_annotation
    body = model if inspect.isroutine(model) else type(model).__call__
    signature = Signature(
        inputs=inputs,
        outputs=describe_outputs(Any if returns is declared.empty else returns),
        parameters=tuple(parameters),
        any_parameter=any_parameter,
        context=context,
        streams=inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body),
        summary=inspect.cleandoc(model.__doc__ or ""),
    )
    return signature, annotations


def _is_context(annotation: Any) -> bool:
    if get_origin(annotation) in (list, Sequence):
        return get_args(annotation) == (Context,)
    return get_origin(annotation) is not None and any(map(_is_context, get_args(annotation)))
