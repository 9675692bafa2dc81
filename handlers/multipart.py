"""Splits a multipart/form-data body into its parts."""

from __future__ import annotations

import io
import logging

from msgspec import Struct

from . import memory
from .errors import BadInput, TooLarge
from .media_types import parse_content_type

MAX_PARTS = 10_000

_STEP_BYTES = 1 << 20

# The parser logs each fault that it raises, which would let any caller fill the log.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class FormPart(Struct, gc=False):
    name: str
    filename: str | None  # None for a plain field.
    content_type: str  # The whole header; empty if the part has none.
    data: bytes


class _Collector:
    def __init__(self) -> None:
        self.parts: list[FormPart] = []
        self.finished = False
        self._headers: dict[bytes, str] = {}
        self._field, self._value = bytearray(), bytearray()
        self._data = io.BytesIO()

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        self._headers[bytes(self._field).lower()] = self._value.decode(errors="replace")
        self._field, self._value = bytearray(), bytearray()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._data.write(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise TooLarge(f"a multipart body may have at most {MAX_PARTS} parts")
        _, disposition = parse_content_type(self._headers.get(b"content-disposition", ""))
        name, filename = disposition.get("name", ""), disposition.get("filename")
        self.parts.append(
            FormPart(name, filename, self._headers.get(b"content-type", ""), self._data.getvalue())
        )
        self._headers, self._data = {}, io.BytesIO()

    def on_end(self) -> None:
        self.finished = True


def parts(body: bytes, content_type: str) -> list[FormPart]:
    """The parts in the order sent. `content_type` is the whole header, with its boundary."""
    from python_multipart import MultipartParser

    boundary = parse_content_type(content_type)[1].get("boundary")
    if not boundary:
        raise BadInput("the multipart Content-Type has no boundary; let your HTTP client set that header")
    memory.reserve(len(body))
    collector = _Collector()
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": collector.on_header_field,
                "on_header_value": collector.on_header_value,
                "on_header_end": collector.on_header_end,
                "on_part_data": collector.on_part_data,
                "on_part_end": collector.on_part_end,
                "on_end": collector.on_end,
            },
        )
        for start in range(0, len(body), _STEP_BYTES):
            parser.write(body[start : start + _STEP_BYTES])
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"invalid multipart body: {error}") from None
    if not collector.finished:
        raise BadInput("the multipart body ends before its closing boundary")
    return collector.parts
