"""How a decoder says what memory it is about to take, and shares the GIL while it fills it.

The server opens an account for the request that a thread is decoding. Without one, nothing is counted.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Protocol, TypeVar

from .errors import TooLarge

T = TypeVar("T")

STEP = 1 << 15  # Values in one call into C. The event loop can take the GIL between such calls.
VALUE_BYTES = 48  # A Python number, and the pointers to it.
TEXT_BYTES = 72  # A Python string, without its characters.
LIST_BYTES = 80
DICT_BYTES = 184


class NoRoom(TooLarge):
    """The request would fit, but for what others hold now."""


class Account(Protocol):
    marks: dict[str, int]  # The most that has been asked for, by purpose.

    def grow(self, nbytes: int) -> None:
        """Raises `TooLarge` or `NoRoom`. A negative number gives memory back."""

    def give_way(self) -> None:
        """Waits while the event loop is behind. `grow` does so too."""

    def keep(self, piece: Any) -> None:
        """Until the decoding is over."""


class _Current(threading.local):
    account: Account | None = None


current = _Current()


def reserve(nbytes: int) -> None:
    """Call before taking the memory."""
    if (account := current.account) is not None:
        account.grow(nbytes)


def reserve_up_to(nbytes: int, purpose: str) -> None:
    """For a size that is learned bit by bit, or more than once: only its growth is counted."""
    if (account := current.account) is not None and nbytes > (before := account.marks.get(purpose, 0)):
        account.grow(nbytes - before)
        account.marks[purpose] = nbytes


@contextmanager
def borrowed(nbytes: int) -> Iterator[None]:
    """For working memory that is free again when the block ends."""
    reserve(nbytes)
    yield
    reserve(-nbytes)


def free_in_steps(piece: Any) -> None:
    """Freeing millions of objects at once holds the GIL, so they outlive their whole, a piece at a time."""
    if (account := current.account) is not None:
        account.keep(piece)


def give_way() -> None:
    """Call between steps that reserve nothing."""
    if (account := current.account) is not None:
        account.give_way()


def steps(count: int, step: int = STEP) -> Iterator[slice]:
    """Cuts long work into pieces, and lets the event loop catch up between them."""
    for start in range(0, count, step):
        give_way()
        yield slice(start, start + step)


def paced(values: Sequence[T], step: int = STEP) -> Iterable[T]:
    """The same values, for a loop in C. It passes through Python now and then, which gives up the GIL."""
    if len(values) <= step:
        return values
    return chain.from_iterable(values[piece] for piece in steps(len(values), step))
