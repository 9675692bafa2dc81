"""The `carpool` command."""

import sys
from typing import Annotated

import typer

from carpool.handlers.errors import MissingExtra

from ..errors import StartupError
from ..version import __version__
from .bench import bench
from .check import check
from .run import run
from .serve import serve
from .sidecar import sidecar

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, sidecar, run, check, bench):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"carpool {__version__}")
        raise typer.Exit


@app.callback()
def carpool(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Carpool: requests that arrive together ride in one model call."""


def main() -> None:
    try:
        app(prog_name="carpool")
    except (StartupError, MissingExtra) as error:
        sys.exit(f"carpool: {error}")
