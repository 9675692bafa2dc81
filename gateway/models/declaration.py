"""The `@carpool.model` decorator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from ..config.options import ModelOptions, check_options

Model = TypeVar("Model", bound=Callable[..., Any])

_MARK = "__carpool_options__"


@overload
def model(target: Model, /) -> Model: ...
@overload
def model(*, name: str | None = None, **options: Any) -> Callable[[Model], Model]: ...
def model(target: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Mark a function over a batch, or a class whose instances are one, as a model.

    It is returned unchanged, so it can still be called and tested directly.
    """

    def mark(target: Model) -> Model:
        if not callable(target):
            raise TypeError("@carpool.model takes its options by keyword, as in @carpool.model(name='fraud')")
        own_name = name or getattr(target, "__name__", type(target).__name__).lower()
        checked = check_options(options, ModelOptions, f"@carpool.model on {own_name}")
        setattr(target, _MARK, {"name": own_name, **checked})
        return target

    return mark if target is None else mark(target)


def declared_options(candidate: object) -> dict[str, Any] | None:
    """The name and options given to the decorator. A subclass does not inherit them."""
    try:
        found = vars(candidate).get(_MARK)
    except TypeError:
        return None
    return dict(found) if isinstance(found, dict) else None
