"""What the load generator needs from a way of sending requests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol


class Flight:
    """One request, from its scheduled start to its reply. Status 0 means no reply, and `body` says why."""

    __slots__ = ("batch_size", "body", "due", "hang_up", "index", "json_size", "on_done", "status", "timing")

    def __init__(self, index: int, due: float, on_done: Callable[[Flight], None]) -> None:
        self.index = index
        self.due = due
        self.on_done = on_done
        self.hang_up: Callable[[], object] | None = None
        self.status = 0
        self.body = b""
        # Header values, left as bytes: they are parsed in bulk, away from the timed path.
        self.batch_size: bytes | None = None
        self.timing: bytes | None = None
        self.json_size: bytes | None = None

    def fail(self, reason: str) -> None:
        self.status, self.body = 0, reason.encode()
        self.on_done(self)

    def describe(self) -> str:
        text = " ".join(self.body[:300].decode(errors="replace").split())
        text = "".join(letter if letter.isprintable() else "?" for letter in text)
        return f"status {self.status}: {text}" if self.status else text


class Channel(Protocol):
    """Sends request number `flight.index`, and later calls `flight.on_done`, unless it was hung up."""

    @property
    def size(self) -> int:
        """How many different requests there are."""

    async def open(self, connections: int) -> None:
        """Connect ahead of the clock, as far as the server allows."""

    def send(self, flight: Flight) -> None: ...

    async def close(self) -> None: ...
