"""The file that `carpool run` writes: Parquet, CSV or JSON Lines.

Only the last row can settle which columns there are, and of what types. So rows wait in a nameless file,
and the output is written from that, under another name until it is whole.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from carpool.handlers import media_types

from ..errors import StartupError
from .writers import Columns, CsvWriter, JsonLinesWriter, ParquetWriter, Writer

_WRITERS: dict[str, type[Writer]] = {
    media_types.PARQUET: ParquetWriter,
    media_types.CSV: CsvWriter,
    media_types.JSON_LINES: JsonLinesWriter,
}
# Columns are known by their group too until the end, since a model may call an output "error".
_INPUT, _KEPT, _RESULT, _ERROR = range(4)


class Block(Struct):
    """Neighbouring rows that all have results, or all have one error."""

    rows: int
    results: dict[str, Any] = {}
    error: str | None = None
    kept: dict[str, Any] = {}


class OutputFile:
    def __init__(self, path: Path, names_inputs: bool) -> None:
        writer = _WRITERS.get(media_types.of_file(path.name))
        if writer is None or path.is_dir():
            raise StartupError(f"--output-file {path} must be a file that ends in .parquet, .csv or .jsonl")
        self._path, self._writer, self._names_inputs = path.resolve(), writer(), names_inputs
        self._keys: dict[tuple[int, str], None] = {}
        try:
            self._waiting = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from None

    def __enter__(self) -> OutputFile:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.close()

    def add(self, source: str, blocks: list[Block]) -> None:
        for block in blocks:
            columns: Columns = {(_KEPT, name): column for name, column in block.kept.items()}
            for name, column in block.results.items():
                columns |= self._result_columns(name, column)
            if self._names_inputs:
                columns[_INPUT, "input"] = [source] * block.rows
            if block.error is not None:
                columns[_ERROR, "error"] = [block.error] * block.rows
            self._keys |= dict.fromkeys(columns)
            pickle.dump((block.rows, self._writer.prepare(columns)), self._waiting, pickle.HIGHEST_PROTOCOL)

    def finish(self, kept: Sequence[str] = ()) -> None:
        """The `kept` columns are there even if no row is."""
        unfinished = self._path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with unfinished.open("xb") as file:
                self._writer.write(file, self._names(kept), self._blocks())
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _result_columns(self, name: str, column: Any) -> Columns:
        """As in a server's reply, a vector has a column for each value, except in JSON."""
        if self._writer.is_flat and isinstance(column, np.ndarray) and column.ndim == 2 and column.size:
            return {(_RESULT, f"{name}_{at}"): values for at, values in enumerate(column.T)}
        return {(_RESULT, name): column}

    def _names(self, kept: Sequence[str]) -> dict[tuple[int, str], str]:
        keys = dict.fromkeys((_KEPT, name) for name in kept) | self._keys | {(_ERROR, "error"): None}
        taken = {name for group, name in keys if group in (_KEPT, _RESULT)}
        names = {}
        for group, name in sorted(keys, key=lambda key: key[0]):
            free = name
            while group in (_INPUT, _ERROR) and free in taken:
                free = f"_{free}"
            names[group, name] = free
        return names

    def _blocks(self) -> Iterator[tuple[int, Columns]]:
        end = self._waiting.tell()
        self._waiting.seek(0)
        while self._waiting.tell() < end:
            yield pickle.load(self._waiting)
