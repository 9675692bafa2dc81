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

_OFF = "no_"


def with_options(
    groups: Mapping[str, type[Struct]], without: Iterable[str] = ()
) -> Callable[[Command], Command]:
    """The command's `**options` receives the flags that were given. `groups` is keyed by help panel."""
    skipped = set(without)

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command, eval_str=True).parameters.values()
        own = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        flags = {
            flag.name: flag
            for panel, group in groups.items()
            for name, annotation in option_types(group).items()
            if name not in skipped
            for flag in _flags(name, annotation, getattr(group(), name), panel)
        }

        @functools.wraps(command)
        def run(**values: Any) -> None:
            options = {}
            for name in flags:
                value = values.pop(name)
                if isinstance(value, str):
                    options[name] = from_text(name, value)
                elif value:
                    options[name.removeprefix(_OFF)] = not name.startswith(_OFF)
            command(**values, **options)

        signature = inspect.Signature([*own, *flags.values()])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return run

    return decorate


def _flags(name: str, annotation: Any, default: Any, panel: str) -> list[inspect.Parameter]:
    kind, *marks = get_args(annotation)
    meaning = next(mark.description for mark in marks if isinstance(mark, Meta) and mark.description)
    if kind is bool:
        # A switch beside its opposite would not fit in 80 columns, so only the useful one shows.
        return [
            _flag(name, bool, panel, help=meaning, hidden=default),
            _flag(_OFF + name, bool, panel, help=f"Turn off: {meaning}", hidden=not default),
        ]
    for option in (kind, *get_args(kind)):
        if get_origin(option) is Literal:
            meaning += f" One of {', '.join(get_args(option))}."
    if default not in (None, (), {}):
        meaning += f" Default: {default}."
    return [_flag(name, str | None, panel, help=meaning, metavar="MS" if name.endswith("_ms") else "VALUE")]


def _flag(name: str, kind: Any, panel: str, **looks: Any) -> inspect.Parameter:
    option = typer.Option("--" + name.replace("_", "-"), show_default=False, rich_help_panel=panel, **looks)
    default = False if kind is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
