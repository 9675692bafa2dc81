"""How far `carpool run` has got, on standard error."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_POLL_SECONDS = 0.1


class State(NamedTuple):
    rows: int
    expected_rows: float | None
    text: str


@contextmanager
def showing(state: Callable[[], State], line_every: float | None = None) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere, such as in a scheduler's log, a line every so many seconds."""
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        redirect_stdout=False,
    )

    async def follow() -> None:
        task, last_line = bar.add_task("", total=None), time.monotonic()
        while True:
            rows, expected, text = state()
            bar.update(task, total=expected, completed=rows, description=text)
            if bar.disable and line_every and time.monotonic() - last_line >= line_every:
                last_line = time.monotonic()
                share = f" ({min(rows / expected, 1):.0%})" if expected else ""
                print(f"carpool: {text}{share}", file=sys.stderr)
            await asyncio.sleep(_POLL_SECONDS)

    with bar:
        following = asyncio.create_task(follow())
        try:
            yield bar
        finally:
            following.cancel()
