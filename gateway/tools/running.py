"""`carpool run`: each input's result, in order, while later inputs are read and batched."""

from __future__ import annotations

import asyncio
import json
import sys
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TextIO

from carpool.handlers import media_types
from carpool.handlers.forms import ReplyForm

from ..serving.awaiting import Answer
from .progress import State, showing
from .session import READERS, Problem, Session, one_line, outcome
from .sources import Source


class OfflineRun:
    def __init__(self, session: Session, sources: Sequence[Source], as_json: bool, out: TextIO) -> None:
        self._session, self._sources, self._as_json, self._out = session, sources, as_json, out
        self._form = ReplyForm("native", media_types.JSON, session.model.options.output_orient)
        self._decoded = self._rows = self._done = 0

    async def to_end(self) -> int:
        """Returns how many inputs failed."""
        failures = 0
        with showing(self._state) as self._bar:
            async with aclosing(self._outcomes()) as outcomes:
                async for source, result in outcomes:
                    self._done += 1
                    failures += isinstance(result, Problem)
                    self._report(source, result)
        if failures and len(self._sources) > 1:
            print(f"carpool: {failures} of {len(self._sources)} inputs failed", file=sys.stderr)
        return failures

    async def _outcomes(self) -> AsyncGenerator[tuple[Source, Answer | Problem], None]:
        options = self._session.model.options
        window = max(2 * options.max_batch_size * options.workers, READERS)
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

    def _state(self) -> State:
        """In rows, so that the bar moves within one large file too."""
        total = len(self._sources)
        rows = min(int(self._session.served.meter.batch_size.fold().sum), self._rows)
        expected = self._rows * total / self._decoded if self._rows else None
        return State(rows, expected, f"{self._done}/{total} inputs, {rows:,} rows")
