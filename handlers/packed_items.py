"""A large request's items, pickled while they wait. The event loop then neither walks nor frees them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from . import memory

_BLOCK_ITEMS = 64  # Unless there are few items, and each may be huge.
_FEW_ITEMS = 4096
_HUGE_ITEM_BYTES = 16 << 20


class Piece(list[Any]):
    """Items cut from a larger request, which errors must count from that request's start."""

    start = 0


class PackedItems:
    """Each pass over it makes the items anew, so a worker needs no second copy for the model to change."""

    def __init__(self, blocks: list[bytes], block_items: int, span: range, start: int = 0) -> None:
        self._blocks, self._block_items = blocks, block_items
        self._span = span  # Which of the blocks' items are these.
        self.start = start  # Of these items in their request.

    @classmethod
    def of(cls, items: Sequence[Any], nbytes: int) -> PackedItems:
        count = len(items)
        size, are_huge = 1 if count <= _FEW_ITEMS else _BLOCK_ITEMS, nbytes > count * _HUGE_ITEM_BYTES
        blocks = [_pickled(items[start : start + size], are_huge) for start in range(0, count, size)]
        return cls(blocks, size, range(count))

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[Any]:
        blocks, span = self._needed()
        return islice(chain.from_iterable(map(pickle.loads, blocks)), span.start, span.stop)

    def __getitem__(self, rows: slice) -> PackedItems:
        span = self._span[rows]
        return PackedItems(self._blocks, self._block_items, span, self.start + span.start - self._span.start)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        blocks, span = self._needed()
        sent = list(map(pickle.PickleBuffer, blocks)) if protocol >= 5 else blocks
        return PackedItems, (sent, self._block_items, span, self.start)

    def _needed(self) -> tuple[list[bytes], range]:
        """The blocks that hold these items, and where the items are in those."""
        first, skipped = divmod(self._span.start, self._block_items)
        blocks = self._blocks[first : -(-self._span.stop // self._block_items)]
        return blocks, range(skipped, skipped + len(self))


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        """In Python, so that the pickler gives up the GIL after each frame."""
        memory.give_way()
        return super().write(data)


def _pickled(items: Sequence[Any], are_huge: bool) -> bytes:
    sink = _Sink()
    pickler = pickle.Pickler(sink, 5)
    pickler.fast = are_huge  # No memo, which would hold the GIL as it grew. Parsed values have no cycles.
    pickler.dump(items)
    return sink.getvalue()
