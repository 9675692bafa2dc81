"""`carpool run`: each input's result, in order, while later inputs are read and batched."""

from __future__ import annotations

import asyncio
import json
import sys
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from carpool.handlers import media_types
from carpool.handlers.forms import ReplyForm

from ..serving.awaiting import Answer
from .session import Problem, Session, one_line, outcome
from .sources import Source

_READERS = 8
_READ_AHEAD_BYTES = 256 << 20
_POLL_SECONDS = 0.05


class OfflineRun:
    def __init__(self, session: Session, sources: Sequence[Source], as_json: bool, out: TextIO) -> None:
        self._session, self._sources, self._as_json, self._out = session, sources, as_json, out
        self._form = ReplyForm("native", media_types.JSON, session.model.options.output_orient)
        self._readers = asyncio.Semaphore(_READERS)
        self._decoded = self._rows = self._done = 0
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            redirect_stdout=False,
        )

    async def to_end(self) -> int:
        """Returns how many inputs failed."""
        failures = 0
        with self._bar:
            showing = asyncio.create_task(self._show_progress())
            async with aclosing(self._outcomes()) as outcomes:
                async for source, result in outcomes:
                    self._done += 1
                    failures += isinstance(result, Problem)
                    self._report(source, result)
            showing.cancel()
        if failures and len(self._sources) > 1:
            print(f"carpool: {failures} of {len(self._sources)} inputs failed", file=sys.stderr)
        return failures

    async def _outcomes(self) -> AsyncGenerator[tuple[Source, Answer | Problem], None]:
        options = self._session.model.options
        window = max(2 * options.max_batch_size * options.workers, _READERS)
        pending: deque[tuple[Source, asyncio.Task[Answer | Problem]]] = deque()
        try:
            for source in self._sources:
                pending.append((source, asyncio.create_task(self._process(source))))
                if len(pending) >= window:
                    oldest, task = pending.popleft()
                    yield oldest, await task
            while pending:
                oldest, task = pending.popleft()
                yield oldest, await task
        finally:
            for _, task in pending:
                task.cancel()

    async def _process(self, source: Source) -> Answer | Problem:
        async with self._readers:
            while self._session.served.batcher.queued_bytes > _READ_AHEAD_BYTES:
                await asyncio.sleep(_POLL_SECONDS)
            decoded = await self._session.decode(source)
        self._decoded += 1
        if isinstance(decoded, Problem):
            return decoded
        self._rows += decoded.rows
        return await outcome(self._session.submit(decoded, self._form))

    def _report(self, source: Source, result: Answer | Problem) -> None:
        name = json.dumps(source.name)
        if isinstance(result, Problem):
            print(one_line(f"carpool: {source.name}: {result.message}"), file=sys.stderr)
            if self._as_json:
                self._write(f'{{"input":{name},"error":{json.dumps(result.message)}}}')
            return
        text = (result.result if type(result.result) is bytes else result.result.body).decode()
        if self._as_json:
            self._write(f'{{"input":{name},"result":{text}}}')
            return
        text = json.loads(text) if text.startswith('"') else text
        if len(self._sources) == 1:
            self._write(
                "\n".join(map(one_line, text.expandtabs().split("\n"))) if self._out.isatty() else text
            )
        else:
            self._write(one_line(f"{source.name}: {text}"))

    def _write(self, line: str) -> None:
        if self._out.isatty() and not self._bar.disable:  # The bar has to move out of the way.
            self._bar.console.out(line, highlight=False)
        else:
            print(line, file=self._out)

    async def _show_progress(self) -> None:
        """In rows, so that the bar moves within one large file too."""
        task, total = self._bar.add_task("", total=None), len(self._sources)
        while True:
            rows = int(self._session.served.meter.batch_size.fold().sum)
            expected = self._rows * total / self._decoded if self._rows else None
            description = f"{self._done}/{total} inputs, {min(rows, self._rows):,} rows"
            self._bar.update(task, total=expected, completed=rows, description=description)
            await asyncio.sleep(_POLL_SECONDS)
