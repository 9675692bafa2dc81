"""How large an Arrow or Parquet body will be once inflated, from the headers that its reader obeys.

pyarrow has no limit of its own and does not show these headers. A damaged one raises ValueError,
LookupError or struct.error.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_DELTA_TEXT = (6, 7)


def ipc_inflated_bytes(message: Any) -> int:
    """For one IPC message, whose metadata is a flatbuffer (Message.fbs in the Arrow format)."""
    if message.type not in ("record batch", "dictionary"):
        return 0
    metadata, body = memoryview(message.metadata), memoryview(message.body or b"")
    batch = _follow(metadata, _number(metadata, "<I", 0), 2)
    if message.type == "dictionary":
        batch = _follow(metadata, batch, 1)
    buffers, compression = _follow(metadata, batch, 2), _follow(metadata, batch, 3)
    if not compression or not buffers:
        return len(body)
    total = 0
    for place in range(_number(metadata, "<I", buffers)):
        offset, length = struct.unpack_from("<qq", metadata, buffers + 4 + 16 * place)
        if length:  # A compressed buffer starts with its inflated length.
            total += max(_number(body, "<q", offset), length)
    return total


def _number(buffer: memoryview, code: str, position: int) -> int:
    if position < 0:
        raise ValueError("an offset is negative")
    return int(struct.unpack_from(code, buffer, position)[0])


def _follow(buffer: memoryview, table: int, field: int) -> int:
    """The position of what a flatbuffer table's field points to, or 0 if it is absent."""
    layout = table - _number(buffer, "<i", table)
    slot = 4 + 2 * field
    offset = _number(buffer, "<H", layout + slot) if slot < _number(buffer, "<H", layout) else 0
    return offset and table + offset + _number(buffer, "<I", table + offset)


class Page(NamedTuple):
    column: int
    nbytes: int  # Once inflated.
    values: int
    is_delta: bool  # Text in an encoding that pyarrow cannot read as a dictionary.


def parquet_pages(body: bytes) -> Iterator[Page]:
    """Every data and dictionary page, by its own header (parquet.thrift): the footer's sizes may be false.

    The footer is read here too, because pyarrow's `RowGroupMetaData.column` aborts the whole process
    on some damaged ones.
    """
    footer = _Thrift(body, len(body) - 8 - int.from_bytes(body[-8:-4], "little")).struct()
    read = 0
    try:
        for group in footer[4]:
            for column, chunk in enumerate(group[1]):
                remaining, start, dictionary = chunk[3][5], chunk[3][9], chunk[3].get(11, 0)
                reader = _Thrift(body, dictionary if 0 < dictionary < start else start)
                while remaining > 0:
                    before = reader.position
                    page = reader.struct()
                    kind, inflated, stored = page[1], page[2], page[3]
                    details, encoding = (
                        (page[5], 2) if kind == 0 else (page[8], 4) if kind == 3 else ({1: 0}, 2)
                    )
                    reader.position += stored
                    read += reader.position - before
                    if min(inflated, stored, details[1]) < 0 or read > len(body):
                        raise ValueError("a page header is damaged")
                    remaining -= details[1]
                    yield Page(column, inflated, details[1], details.get(encoding) in _DELTA_TEXT)
    except (TypeError, AttributeError):
        raise ValueError("the footer or a page header is damaged") from None


class _Thrift:
    """Reads structs in Thrift's compact protocol, as far as Parquet uses it. Only integers are kept."""

    def __init__(self, body: bytes, position: int) -> None:
        if position < 0:
            raise ValueError("an offset is negative")
        self._body, self.position = body, position

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while mark := self._byte():
            number = number + (mark >> 4) if mark >> 4 else self._signed()
            if mark & 15 > 2:  # A boolean field is held in its mark.
                fields[number] = self._value(mark & 15, depth + 1)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (4, 5, 6):
            return self._signed()
        if kind in (1, 2, 3, 7, 8):  # A boolean in a list, a byte, a double, a string.
            length = self._unsigned() if kind == 8 else 8 if kind == 7 else 1
            self.position += length
            return None
        if kind == 9 and depth < 16:
            mark = self._byte()
            count = mark >> 4 if mark >> 4 < 15 else self._unsigned()
            if count <= len(self._body) - self.position:
                return [self._value(mark & 15, depth + 1) for _ in range(count)]
        if kind == 12 and depth < 16:
            return self.struct(depth)
        raise ValueError("the footer or a page header is damaged")

    def _byte(self) -> int:
        self.position += 1
        return self._body[self.position - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a page header is damaged")

    def _signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)
