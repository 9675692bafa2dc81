"""Lets a ready-made model that returns whole results stream tokens to the callers who ask for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from carpool.handlers.forms import ReplyForm

from .streaming import Link, Progress


class TokensForm(ReplyForm, frozen=True):
    """For a request of one row, which takes `{"token": ...}` chunks ahead of its result."""


class Ahead:
    def __init__(self, link: Link, listeners: Mapping[int, int], rows: int) -> None:
        """`listeners` gives the payload of each row whose caller takes tokens."""
        self.listeners, self.abandoned = listeners, link.abandoned
        self._link, self._rows = link, rows

    def send(self, tokens: Mapping[int, Any], results: Mapping[int, Any]) -> None:
        """Both are by row, and hold JSON values. A result ends its request."""
        chunks = [(self.listeners[row], [{"token": token}]) for row, token in tokens.items()]
        ended = [(self.listeners[row], [result]) for row, result in results.items()]
        if chunks or ended:
            self._link.report(Progress(chunks, ended, self._rows))


class SendsAhead:
    ahead: Ahead | None = None  # Set for a call that has a listener.
