"""The `@carpool.model` and `@carpool.pipeline` decorators."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from ..config.declared import declare, declared_options
from ..config.options import ModelOptions, check_options

Model = TypeVar("Model", bound=Callable[..., Any])


@overload
def model(target: Model, /) -> Model: ...
@overload
def model(*, name: str | None = None, **options: Any) -> Callable[[Model], Model]: ...
def model(target: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Mark a function over a batch, or a class whose instances are one, as a model.

    It is returned unchanged, so it can still be called and tested directly.
    """
    return _decorate("model", target, name, options)


@overload
def pipeline(target: Model, /) -> Model: ...
@overload
def pipeline(*, name: str | None = None, **options: Any) -> Callable[[Model], Model]: ...
def pipeline(target: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Mark an async function over one request, or a class whose instances are one, as a pipeline.

    It reaches the server's models with `carpool.call`. It is returned unchanged, as a model is.
    """
    return _decorate("pipeline", target, name, options)


def _decorate(kind: str, target: Any, name: str | None, options: dict[str, Any]) -> Any:
    home = sys._getframe(2).f_globals.get("__name__")

    def mark(target: Model) -> Model:
        if not callable(target):
            raise TypeError(
                f"@carpool.{kind} takes its options by keyword, as in @carpool.{kind}(name='fraud')"
            )
        own_name = name or getattr(target, "__name__", type(target).__name__).lower()
        checked = check_options(options, ModelOptions, f"@carpool.{kind} on {own_name}")
        # A bound method takes no attributes, and a second mark would replace the first.
        if inspect.ismethod(target) or not hasattr(target, "__dict__") or declared_options(target):
            target = _stand_in(target)
        declare(target, {"name": own_name, **checked}, home, pipeline=kind == "pipeline")
        return target

    return mark if target is None else mark(target)


def _stand_in(target: Any) -> Any:
    if inspect.isclass(target):
        return type(target.__name__, (target,), {"__doc__": target.__doc__, "__module__": target.__module__})
    return functools.update_wrapper(functools.partial(target), target, updated=())
