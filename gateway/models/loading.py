"""Imports a target and finds the models in it. This runs the user's code, so it runs in the worker."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config.targets import Target
from ..errors import StartupError
from .declaration import declared_options


class ImportFinished(BaseException):
    """Raised by `carpool.serve` inside a script that a worker imports: its models are defined by then."""


importing = False


def find_models(target: Target, code: bytes | None, init: Mapping[str, Any]) -> dict[str, Any]:
    """Functions and classes by attribute. `code` is the text of a file target."""
    if target.kind == "object":
        return {"model": target.model}
    if target.kind == "ready":
        from ..ready.loading import model_class

        return {"model": model_class(target.source, init)}
    module = _import(target, code)
    marked = {name: value for name, value in vars(module).items() if declared_options(value)}
    if target.attribute is not None:
        return {target.attribute: _pick(module, marked, target)}
    own = {name: value for name, value in marked.items() if value.__module__ == module.__name__}
    unique = {id(value): (name, value) for name, value in (own or marked).items()}
    if not unique:
        raise StartupError(f"{target} has no model: put @carpool.model on one, or name it as {target}:NAME")
    return dict(unique.values())


def options_of(model: Any) -> dict[str, Any]:
    default = {"name": getattr(model, "__name__", type(model).__name__).lower()}
    return declared_options(model) or declared_options(type(model)) or default


def _pick(module: ModuleType, marked: Mapping[str, Any], target: Target) -> Any:
    by_name = {options_of(value)["name"]: value for value in marked.values()}
    wanted = target.attribute or ""
    found = marked.get(wanted) or by_name.get(wanted) or getattr(module, wanted, None)
    if not callable(found):
        known = ", ".join(marked) or "none"
        raise StartupError(f"{target.source} has no model {wanted!r}; its models are: {known}")
    return found


def _import(target: Target, code: bytes | None) -> ModuleType:
    global importing
    if target.kind == "module":
        if target.source in sys.modules:
            return sys.modules[target.source]
        sys.path.insert(0, target.workdir or str(Path.cwd()))
        name, spec = target.source, importlib.util.find_spec(target.source)
    else:
        path = Path(target.source)
        sys.path.insert(0, str(path.parent))
        name = _module_name(path)
        spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise StartupError(f"no module named {name!r}")
    if name in sys.modules and target.kind == "module":  # Its package has just imported it.
        return sys.modules[name]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    importing = True
    try:
        if code is None:
            spec.loader.exec_module(module)
        else:
            exec(compile(code, target.source, "exec", dont_inherit=True), vars(module))
    except ImportFinished:
        pass
    finally:
        importing = False
    return module


def _module_name(path: Path) -> str:
    """The file's own name, so that its classes can be pickled, unless another module has it."""
    name = path.stem if path.stem.isidentifier() else "model"
    while name in sys.modules:
        name += "_"
    return name
