"""What a model that streams gives back while its call runs."""

from __future__ import annotations

from enum import Enum
from typing import Any, Protocol

from msgspec import Struct


class _Done(Enum):
    DONE = "DONE"

    def __repr__(self) -> str:
        return "carpool.DONE"


DONE = _Done.DONE
"""Yield this in a row's place to end that row's stream."""


class Progress(Struct):
    """What one yield brought, by payload."""

    chunks: list[tuple[int, Any]]
    ended: list[tuple[int, Any]]  # With a failure, a gathered result, or None at a stream's end.
    rows: int


class Link(Protocol):
    """The way back to the front while a call runs."""

    def report(self, progress: Progress) -> None: ...

    def abandoned(self) -> bool:
        """Whether every caller has left."""
