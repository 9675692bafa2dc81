"""What a model that streams gives back while its call runs."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any, Protocol


class _Done(Enum):
    DONE = "DONE"

    def __repr__(self) -> str:
        return "carpool.DONE"


DONE = _Done.DONE
"""Yield this in a row's place to end that row's stream."""


class Stream(Protocol):
    """A running call's way back to its callers."""

    listeners: Mapping[int, int]  # For each row whose caller takes tokens, its request's id.

    def send(self, chunks: list[tuple[int, Any]], ended: list[tuple[int, Any]]) -> None:
        """Both pair a request's id with a value in that request's form. One in `ended` is its last."""

    def abandoned(self) -> bool:
        """Whether every caller has left."""
