"""Runs a generator model's batch, and ends each request as soon as its own rows have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from carpool.batching.ticket import Failure
from carpool.handlers.errors import BadResult
from carpool.handlers.results import as_list, match_rows

from ..model.streaming import DONE, Stream

MAX_GATHERED_CHUNKS = 1_000_000


class Member(Struct):
    """A request in the batch."""

    index: int
    rows: range
    streams: bool  # Otherwise its chunks are gathered into one result.


class Generation:
    def __init__(self, members: list[Member], rows: int, split: Callable[[Any], list[Any]]) -> None:
        """`split` turns a result for the whole batch into one for each request."""
        self._open = members
        self._rows = rows
        self._split = split
        self._done = [False] * rows
        self._gathered: dict[str | None, list[list[Any]]] = {}  # By output; None for a sole one.
        self._gathered_count = 0

    def run(self, steps: Iterator[Any], stream: Stream) -> dict[int, Any]:
        """Report each yield. Returns the endings of the requests that lasted as long as the generator."""
        for step in steps:
            if not self.report(step, stream):
                return {}
        return self.endings()

    def report(self, step: Any, stream: Stream) -> bool:
        """False once nobody waits for another step."""
        self._advance(_columns(step, self._rows), stream)
        return bool(self._open) and not stream.abandoned()

    def endings(self) -> dict[int, Any]:
        return dict(self._endings(self._open))

    def _advance(self, step: dict[str | None, list[Any]], stream: Stream) -> None:
        shown: dict[str | None, list[Any]] = {name: [None] * self._rows for name in step}
        speaking = []
        for member in self._open:
            entries = [
                (name, row, step[name][row]) for row in member.rows if not self._done[row] for name in step
            ]
            news = [
                (name, row, entry) for name, row, entry in entries if entry is not None and entry is not DONE
            ]
            for _, row, entry in entries:
                self._done[row] |= entry is DONE
            if news and (member.streams or any(isinstance(entry, BaseException) for _, _, entry in news)):
                speaking.append(member)
                for name, row, entry in news:
                    shown[name][row] = entry
            else:
                self._gather(news)
        results = self._split(_as_result(shown)) if speaking else []
        chunks, failed = [], {}
        for member in speaking:
            if isinstance(results[member.index], Failure):
                failed[member.index] = results[member.index]
            else:
                chunks.append((member.index, results[member.index]))
        going = [member for member in self._open if member.index not in failed]
        self._open = [member for member in going if not all(self._done[row] for row in member.rows)]
        finished = [member for member in going if all(self._done[row] for row in member.rows)]
        stream.send(chunks, [*failed.items(), *self._endings(finished)])

    def _gather(self, news: list[tuple[str | None, int, Any]]) -> None:
        self._gathered_count += len(news)
        if self._gathered_count > MAX_GATHERED_CHUNKS:
            raise too_many_chunks()
        for name, row, entry in news:
            if name not in self._gathered:
                self._gathered[name] = [[] for _ in range(self._rows)]
            self._gathered[name][row].append(entry)

    def _endings(self, members: list[Member]) -> list[tuple[int, Any]]:
        rows = {row for member in members if not member.streams for row in member.rows}
        if not rows:
            return [(member.index, None) for member in members]
        gathered = self._gathered or {None: [[] for _ in range(self._rows)]}
        whole = {
            name: [joined_chunks(chunks) if row in rows else None for row, chunks in enumerate(column)]
            for name, column in gathered.items()
        }
        results = self._split(_as_result(whole))
        return [(member.index, None if member.streams else results[member.index]) for member in members]


def _columns(step: Any, rows: int) -> dict[str | None, list[Any]]:
    matched = match_rows(step, rows)
    if isinstance(matched, Mapping) or hasattr(matched, "columns"):
        return {name: list(as_list(column)) for name, column in matched.items()}
    return {None: as_list(matched)}


def _as_result(columns: dict[str | None, list[Any]]) -> Any:
    return columns.get(None, columns)


def too_many_chunks() -> BadResult:
    return BadResult(f"over {MAX_GATHERED_CHUNKS} chunks were yielded for callers that do not stream")


def joined_chunks(chunks: list[Any]) -> Any:
    """Pieces of text make one text; anything else stays a list of chunks."""
    return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else chunks
