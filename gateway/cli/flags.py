"""Gives a command one flag for each option, made from the options' own definitions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from msgspec import Meta, Struct

from ..config.options import option_types
from ..config.settings import from_text

Command = Callable[..., None]


def with_options(
    groups: Mapping[str, type[Struct]], without: Iterable[str] = ()
) -> Callable[[Command], Command]:
    """The command's `**options` receives the flags that were given. `groups` is keyed by help panel."""
    skipped = set(without)

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command, eval_str=True).parameters.values()
        own = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        flags = {
            name: _flag(name, annotation, getattr(group(), name), panel)
            for panel, group in groups.items()
            for name, annotation in option_types(group).items()
            if name not in skipped
        }

        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {name: value for name in flags if (value := values.pop(name)) is not None}
            options = {name: from_text(name, v) if isinstance(v, str) else v for name, v in given.items()}
            command(**values, **options)

        signature = inspect.Signature([*own, *flags.values()])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return run

    return decorate


def _flag(name: str, annotation: Any, default: Any, panel: str) -> inspect.Parameter:
    kind, *marks = get_args(annotation)
    meaning = next(mark.description for mark in marks if isinstance(mark, Meta) and mark.description)
    if get_origin(kind) is Literal:
        meaning += f" One of {', '.join(get_args(kind))}."
    shown = False if default in (None, (), {}) or default is False else str(default).lower()
    metavar = None if kind is bool else "MS" if name.endswith("_ms") else "VALUE"
    option = typer.Option(help=meaning, show_default=shown, rich_help_panel=panel, metavar=metavar)
    typed = Annotated[bool | None, option] if kind is bool else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=typed)
