"""The options that `@carpool.model` leaves on a function or class."""

from __future__ import annotations

from typing import Any

_MARK = "__carpool_options__"
_HOME = "__carpool_module__"
_PIPELINE = "__carpool_pipeline__"

declared_by_name: dict[str, dict[str, Any]] = {}  # And by version. For `carpool.call` with no server.


def is_pipeline(model: object) -> bool:
    return getattr(model, _PIPELINE, False) is True


def declare(model: object, options: dict[str, Any], module: str | None, pipeline: bool = False) -> None:
    declared_by_name.setdefault(options["name"], {})[str(options.get("version", 1))] = model
    setattr(model, _PIPELINE, pipeline)
    setattr(model, _MARK, options)
    setattr(model, _HOME, module)


def declared_options(candidate: object) -> dict[str, Any] | None:
    """The name and options given to the decorator. A subclass does not inherit them."""
    try:
        found = vars(candidate).get(_MARK)
    except TypeError:
        return None
    return dict(found) if isinstance(found, dict) else None


def declared_in(model: object) -> str | None:
    """The name of the module that applied the decorator, which need not be the one that wrote the code."""
    return getattr(model, _HOME, None) if declared_options(model) else None
