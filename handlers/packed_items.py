"""A large request's items, pickled while they wait. The event loop then neither walks nor frees them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

_BLOCK_ITEMS = 64  # Unless there are few items, and each may be huge.
_FEW_ITEMS = 4096
_HUGE_ITEM_BYTES = 16 << 20


class Piece(list[Any]):
    """Items cut from a larger request, which errors must count from that request's start."""

    start = 0


class PackedItems:
    """It arrives in a worker process as a list."""

    def __init__(self, blocks: list[bytes], block_items: int, span: range) -> None:
        self._blocks, self._block_items = blocks, block_items
        self._span = span  # Which of the blocks' items are these.
        self.start = span.start

    @classmethod
    def of(cls, items: Sequence[Any], nbytes: int) -> PackedItems:
        count = len(items)
        size, are_huge = 1 if count <= _FEW_ITEMS else _BLOCK_ITEMS, nbytes > count * _HUGE_ITEM_BYTES
        blocks = [_pickled(items[start : start + size], are_huge) for start in range(0, count, size)]
        return cls(blocks, size, range(count))

    def __len__(self) -> int:
        return len(self._span)

    def __iter__(self) -> Iterator[Any]:
        return iter(_unpack(*self._needed()))

    def __getitem__(self, rows: slice) -> PackedItems:
        return PackedItems(self._blocks, self._block_items, self._span[rows])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        blocks, *place = self._needed()
        return _unpack, (list(map(pickle.PickleBuffer, blocks)) if protocol >= 5 else blocks, *place)

    def _needed(self) -> tuple[list[bytes], int, int, int]:
        first, skipped = divmod(self.start, self._block_items)
        return self._blocks[first : -(-self._span.stop // self._block_items)], skipped, len(self), self.start


def _unpack(blocks: list[bytes], skipped: int, count: int, start: int) -> list[Any]:
    items = [item for block in blocks for item in pickle.loads(block)][skipped : skipped + count]
    if not start:
        return items
    piece = Piece(items)
    piece.start = start
    return piece


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        """In Python, so that the pickler gives up the GIL after each frame."""
        return super().write(data)


def _pickled(items: Sequence[Any], are_huge: bool) -> bytes:
    sink = _Sink()
    pickler = pickle.Pickler(sink, 5)
    pickler.fast = are_huge  # No memo, which would hold the GIL as it grew. Parsed values have no cycles.
    pickler.dump(items)
    return sink.getvalue()
