"""Reads CSV, JSON Lines, Parquet and Arrow files a chunk at a time, so that they need not fit in memory."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from carpool.handlers import media_types
from carpool.handlers.charsets import as_utf8
from carpool.handlers.contract import BodyHints
from carpool.handlers.media_types import of_path
from carpool.handlers.tables.arrow import import_pyarrow
from carpool.handlers.tables.csv_header import find_header
from carpool.handlers.tables.csv_text import NO_SEPARATOR, PADDING, records, refuse_binary
from carpool.handlers.tables.keeping import kept_places
from carpool.handlers.tables.names import places

from ..serving.description import ModelDescription
from .chunks import ArrowChunk, Chunk, CsvChunk, JsonChunk
from .sources import Source

CHUNK_ROWS = 1 << 16
CHUNK_BYTES = 8 << 20

_HEAD_BYTES = 256 << 10
_LONGEST_CELL = 64 << 20  # So that a quote that is never closed does not read a whole file into memory.
_DECIMALS = {".": ";decimal=point", ",": ";decimal=comma"}
_LIST_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")


class RowFile(ABC):
    """Its chunks can be read more than once."""

    types_may_vary = True  # From chunk to chunk, in a column whose type the model leaves open.

    def __init__(self, file: Any, model: ModelDescription) -> None:
        self._file, self._model = file, model
        first, *others = model.signature.inputs
        self._kept = model.options.keep_columns
        self._declared = None if others or first.kind != "frame" else first.columns
        # A DataFrame's decoder can pass over the kept columns, which each chunk gives as they are.
        self.decoder = model.plain_decoder if first.kind == "frame" and not others else model.decoder
        self.rows: int | None = None  # In all, as soon as that is known or can be estimated.

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]: ...

    def _estimate_rows(self, lines: list[Any], size: int | None) -> None:
        if size and lines and self.rows is None:
            self.rows = round(size * len(lines) / sum(map(len, lines)))


class CsvFile(RowFile):
    def __init__(self, file: Any, model: ModelDescription) -> None:
        file, self._size = _in_utf8(file)
        super().__init__(io.TextIOWrapper(file, "utf-8-sig", newline=""), model)
        first = model.signature.inputs[0]
        self._is_matrix = first.kind == "array" and not self._kept
        head = "".join([*(self._file.readline() for _ in range(8)), *self._file.readlines(_HEAD_BYTES)])
        self._header = header = find_header(head, {}, first.columns, self._is_matrix)
        self._names = header.names or [name for name, _ in self._declared or ()]
        kept_places(self._kept, self._names)

    def chunks(self) -> Iterator[Chunk]:
        """Each is told what the file's first lines showed, so that none has to guess again."""
        header, separator = self._header, self._header.separator
        head = "" if separator == NO_SEPARATOR else f"sep={separator}\n"
        if header.names is not None:
            head += separator.join('"' + name.replace('"', '""') + '"' for name in header.names) + "\n"
        stated = f";header={'absent' if header.names is None else 'present'}"
        hints = BodyHints(media_types.CSV + stated + _DECIMALS.get(header.style.mark or "", ""))
        self._file.seek(0)
        self._file.read(header.position)
        self._line = header.line
        self._blank_rows: list[str] = []
        while lines := self._file.readlines(CHUNK_BYTES // 2):
            self._estimate_rows(lines, self._size)
            rows = self._filled(self._records(lines))
            for start in range(0, len(rows), CHUNK_ROWS):
                yield CsvChunk(rows[start : start + CHUNK_ROWS], head, hints, separator, self._names)

    def _records(self, lines: list[str]) -> list[str]:
        """A cell in quotes may span lines, and run on past these."""
        separator, first_line = self._header.separator, self._line
        if not any('"' in line for line in lines):
            self._line += len(lines)
            return lines

        def further_lines() -> Iterator[str]:
            while line := self._file.readline():
                lines.append(line)
                yield line

        csv.field_size_limit(_LONGEST_CELL)
        delimiter = "\x1f" if separator == NO_SEPARATOR else separator
        reader = csv.reader(chain(lines[:], further_lines()), delimiter=delimiter, skipinitialspace=True)
        rows, start = [], 0
        while start < len(lines):
            next(reader)
            text = "".join(lines[start : reader.line_num])
            if reader.line_num == start + 1:
                rows.append(text)
            else:  # The csv module forgives a stray quote, which would swallow rows. This raises.
                ends = [end for _, _, end in records(text, separator, line=first_line + start)]
                rows += [text[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
            start = reader.line_num
        self._line += len(lines)
        return rows

    def _filled(self, rows: list[str]) -> list[str]:
        """As in a request, a line with no values is no row. In a matrix it may be one, so it has to fail."""
        blank = PADDING + "\r\n\x1a" + ("" if self._is_matrix else self._header.separator)
        if self._is_matrix and len(self._header.names or self._header.sample[0]) == 1:
            rows = self._blank_rows + rows  # Only those at the file's end are no rows.
            end = max((at + 1 for at, row in enumerate(rows) if row.strip()), default=0)
            self._blank_rows = rows[end:]
            return rows[:end]
        return [row for row in rows if row.lstrip(blank)]


class JsonLinesFile(RowFile):
    def __init__(self, file: Any, model: ModelDescription) -> None:
        file, self._size = _in_utf8(file)
        super().__init__(file, model)
        self.decoder = model.decoder  # Any row may lack a kept column.

    def chunks(self) -> Iterator[Chunk]:
        self._file.seek(0)
        while lines := self._file.readlines(CHUNK_BYTES // 2):
            self._estimate_rows(lines, self._size)
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            yield from _json_chunks([line for line in lines if line.strip()])


class JsonListFile(RowFile):
    """It is held whole, but its rows can fail alone."""

    def __init__(self, items: list[msgspec.Raw], model: ModelDescription) -> None:
        super().__init__(items, model)
        self.decoder, self.rows = model.decoder, len(items)

    def chunks(self) -> Iterator[Chunk]:
        return _json_chunks(list(map(bytes, self._file)))


class ArrowFile(RowFile):
    """Parquet, an Arrow file or an Arrow stream."""

    def __init__(self, file: Any, model: ModelDescription) -> None:
        super().__init__(file, model)
        self._pa = pa = import_pyarrow()
        self._magic = file.read(6)
        self._parquet = None
        if self._magic.startswith(b"PAR1"):
            self._parquet = pa.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            self.rows = self._parquet.metadata.num_rows
            self.types_may_vary = self._has_gaps()
        schema = self._parquet.schema_arrow if self._parquet else self._open_ipc().schema
        wanted = kept_places(self._kept, schema.names)
        self._columns = None
        if self._declared is not None and len(schema.names) > 1:
            wanted += places([name for name, _ in self._declared], schema.names)
            self._columns = [schema.names[place] for place in sorted(set(wanted))]

    def chunks(self) -> Iterator[Chunk]:
        for batch in self._parquet_batches() if self._parquet else self._ipc_batches():
            step = _rows_in_chunk(len(batch), batch.nbytes)
            for start in range(0, len(batch), step):
                yield ArrowChunk(batch[start : start + step])

    def _parquet_batches(self) -> Any:
        metadata: Any = self._parquet and self._parquet.metadata
        stored = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
        columns = metadata.num_columns if self._columns is None else len(self._columns)
        nbytes = max(stored * columns // metadata.num_columns, 8 * metadata.num_rows * columns)
        step = _rows_in_chunk(metadata.num_rows, nbytes)
        return self._parquet and self._parquet.iter_batches(step, columns=self._columns, use_threads=False)

    def _open_ipc(self) -> Any:
        self._file.seek(0)
        return (self._pa.ipc.open_file if self._magic == b"ARROW1" else self._pa.ipc.open_stream)(self._file)

    def _ipc_batches(self) -> Any:
        reader = self._open_ipc()
        return map(reader.get_batch, range(reader.num_record_batches)) if self._magic == b"ARROW1" else reader

    def _has_gaps(self) -> bool:
        """A missing value changes the type of a column, unless that holds floats."""
        metadata: Any = self._parquet and self._parquet.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        columns = (group.column(at) for group in groups for at in range(group.num_columns))
        return any(
            not (column.is_stats_set and column.statistics.null_count == 0)
            for column in columns
            if column.physical_type not in ("FLOAT", "DOUBLE")
        )


def is_table(source: Source) -> bool:
    return _format(source) in (*media_types.DELIMITED, *media_types.COLUMNAR)


def has_rows(source: Source, model: ModelDescription) -> bool:
    """Whether its name says that `open_rows` may find rows in it that this model can take one by one."""
    first, *others = model.signature.inputs
    if first.kind == "bytes":
        return False
    if is_table(source):
        return bool(model.options.keep_columns) or (not others and first.kind in ("frame", "series", "array"))
    if _format(source) == media_types.JSON:
        return (first.kind != "json" or model.hints.many) and model.hints.orient in (None, "records")
    return _format(source) == media_types.JSON_LINES


def open_rows(file: Any, source: Source, model: ModelDescription) -> RowFile | None:
    """None for JSON that is not a list of rows."""
    if not file.seekable():
        file = io.BytesIO(file.read())
    if source.filename.lower().endswith(".gz"):
        file = gzip.GzipFile(fileobj=file)
    media_type = _format(source)
    if media_type in media_types.DELIMITED:
        return CsvFile(file, model)
    if media_type in media_types.COLUMNAR:
        return ArrowFile(file, model)
    if media_type == media_types.JSON_LINES:
        return JsonLinesFile(file, model)
    body = file.read()
    if not (_LIST_OF_OBJECTS.match(body) or model.signature.inputs[0].kind == "json"):
        return None
    try:
        return JsonListFile(msgspec.json.decode(body, type=list[msgspec.Raw]), model)
    except (msgspec.DecodeError, RecursionError):  # The model's decoder forgives more, or names the cause.
        return None


def _format(source: Source) -> str:
    return of_path(source.filename.lower().removesuffix(".gz"))


def _rows_in_chunk(rows: int, nbytes: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // max(nbytes, 1)))


def _json_chunks(rows: list[bytes]) -> Iterator[Chunk]:
    step = _rows_in_chunk(len(rows), sum(map(len, rows)))
    return (JsonChunk(rows[start : start + step]) for start in range(0, len(rows), step))


def _in_utf8(file: Any) -> tuple[Any, int]:
    """With its size. A file in another encoding is converted in memory."""
    decoder, size = codecs.getincrementaldecoder("utf-8")(), 0
    head = file.read(256)
    refuse_binary(head)
    try:
        for block in chain([head], iter(partial(file.read, 1 << 20), b"")):
            decoder.decode(block)
            size += len(block)
        decoder.decode(b"", final=True)
        is_utf8 = b"\0" not in head
    except UnicodeDecodeError:
        is_utf8 = False
    file.seek(0)
    if is_utf8:
        return file, size
    body = as_utf8(file.read())
    return io.BytesIO(body), len(body)
