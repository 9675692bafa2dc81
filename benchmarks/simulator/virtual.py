"""An event loop in virtual time, for driving the real batcher without waiting."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Event:
    __slots__ = ("args", "callback")

    def __init__(self, callback: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.callback: Callable[..., Any] | None = callback
        self.args = args

    def cancel(self) -> None:
        self.callback = None


class VirtualLoop:
    """A callback that takes time adds it to `now`; events that fall due meanwhile run late, in order."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Event]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def call_at(self, when: float, callback: Callable[..., Any], *args: Any) -> Event:
        event = Event(callback, args)
        heappush(self._events, (when, next(self._order), event))
        return event

    def call_soon(self, callback: Callable[..., Any], *args: Any) -> Event:
        return self.call_at(self.now, callback, *args)

    def call_later(self, delay: float, callback: Callable[..., Any], *args: Any) -> Event:
        return self.call_at(self.now + delay, callback, *args)

    def pending(self) -> int:
        return sum(event.callback is not None for _, _, event in self._events)

    def run(self, seconds: float = 0.0) -> None:
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            when, _, event = heappop(events)
            if event.callback is not None:
                if when > self.now:
                    self.now = when
                event.callback(*event.args)
        self.now = max(self.now, end)
