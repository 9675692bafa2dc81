"""Runs of a file's rows, each of which a model's decoder can read as if it were a file of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from carpool.handlers import jsonio, media_types
from carpool.handlers.contract import NO_LIMITS, BodyHints, Decoded, Decoder
from carpool.handlers.errors import BadInput
from carpool.handlers.tables.csv_text import NO_SEPARATOR, PADDING, first_records
from carpool.handlers.tables.keeping import kept_places


class Chunk(ABC):
    """`rows` is a list of texts, or an Arrow record batch."""

    mixed_type = "object"  # Of a column that holds both numbers and text.

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, start: int, stop: int) -> Chunk:
        part = object.__new__(type(self))
        vars(part).update(vars(self), rows=self.rows[start:stop])
        return part

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.rows))

    @abstractmethod
    def decode(self, decoder: Decoder) -> Decoded: ...

    def decode_as(self, decoder: Decoder, names: Sequence[Any]) -> Decoded:
        """By a decoder that has all the file's columns declared."""
        return self.decode(decoder)

    @abstractmethod
    def kept(self, names: Sequence[str]) -> dict[str, Any]:
        """These columns as they were written, even of rows that cannot be decoded."""


class CsvChunk(Chunk):
    mixed_type = "str"

    def __init__(
        self, rows: list[str], head: str, hints: BodyHints, separator: str, names: list[str]
    ) -> None:
        super().__init__(rows)
        self._head, self._hints, self._separator, self._names = head, hints, separator, names

    def decode(self, decoder: Decoder) -> Decoded:
        return decoder.reader(self._hints)("".join([self._head, *self.rows]).encode())

    def kept(self, names: Sequence[str]) -> dict[str, Any]:
        places = dict(zip(names, kept_places(names, self._names), strict=True))
        return {name: [self._cell(row, place) for row in self.rows] for name, place in places.items()}

    def _cell(self, row: str, place: int) -> str | None:
        if '"' in row or self._separator == NO_SEPARATOR:
            cells = [cell for _, found, _ in first_records(row, self._separator, 0, 1, 1) for cell in found]
            return cells[place] or None if place < len(cells) else None
        cells = row.split(self._separator, place + 1)
        return cells[place].strip(PADDING + "\r\n") or None if place < len(cells) else None


class JsonChunk(Chunk):
    def decode(self, decoder: Decoder) -> Decoded:
        return decoder.reader(BodyHints(media_types.JSON, many=True))(b"[%b]" % b",".join(self.rows))

    def decode_as(self, decoder: Decoder, names: Sequence[Any]) -> Decoded:
        rows = jsonio.loads(b"[%b]" % b",".join(self.rows), NO_LIMITS)
        if type(rows[0]) is dict:
            absent = dict.fromkeys(names)
            rows = [absent | row for row in rows]
        return decoder.from_value(rows, BodyHints())

    def kept(self, names: Sequence[str]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {name: [None] * len(self) for name in names}
        for at, text in enumerate(self.rows):
            with suppress(BadInput):
                if type(row := jsonio.loads(text, NO_LIMITS)) is dict:
                    values = list(row.values())
                    for name, place in zip(names, kept_places(names, list(row)), strict=True):
                        columns[name][at] = values[place]
        return columns


class ArrowChunk(Chunk):
    @property
    def nbytes(self) -> int:
        return int(self.rows.nbytes)

    def decode(self, decoder: Decoder) -> Decoded:
        import pyarrow as pa

        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_batch(self.rows)
        return decoder.reader(BodyHints(media_types.ARROW_STREAM))(sink.getvalue().to_pybytes())

    def kept(self, names: Sequence[str]) -> dict[str, Any]:
        columns = map(self.rows.column, kept_places(names, self.rows.schema.names))
        return {
            name: column.dictionary_decode() if hasattr(column, "dictionary") else column
            for name, column in zip(names, columns, strict=True)
        }
