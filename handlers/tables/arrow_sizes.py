"""How large an Arrow or Parquet body will be once inflated, from the headers that its reader obeys.

pyarrow has no limit of its own and does not show these headers. A damaged one raises ValueError,
LookupError or struct.error.
"""

from __future__ import annotations

import struct
from typing import Any

_DICTIONARY_PAGE = 2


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


def parquet_chunk_size(body: bytes, chunk: Any) -> tuple[int, int]:
    """The bytes and values of one column chunk, by its page headers (parquet.thrift): the footer may lie."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    reader = _Thrift(body, start)
    nbytes = values = 0
    while values < chunk.num_values:
        page = reader.struct()
        kind, inflated, stored = page[1], page[2], page[3]
        details = page.get(5) or page.get(8) or {1: 0}
        if not isinstance(details, dict) or not all(
            type(n) is int and n >= 0 for n in (inflated, stored, details[1])
        ):
            raise ValueError("a page header is damaged")
        nbytes += inflated
        values += 0 if kind == _DICTIONARY_PAGE else details[1]
        reader.position += stored
    return nbytes, values


class _Thrift:
    """Reads structs in Thrift's compact protocol, as far as page headers use it."""

    def __init__(self, body: bytes, position: int) -> None:
        if position < 0:
            raise ValueError("an offset is negative")
        self._body, self.position = body, position

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while mark := self._byte():
            number = number + (mark >> 4) if mark >> 4 else self._signed()
            kind = mark & 15
            if kind in (4, 5, 6):
                fields[number] = self._signed()
            elif kind == 8:
                length = self._unsigned()
                self.position += length
            elif kind == 12 and depth < 4:
                fields[number] = self.struct(depth + 1)
            elif kind not in (1, 2):  # Booleans are held in the mark.
                raise ValueError("a page header is damaged")
        return fields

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
