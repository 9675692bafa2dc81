"""Decodes a file's chunks: a bad row fails alone, and a column has the type that it has in the whole file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import structs

from carpool.handlers.contract import Decoded, Decoder
from carpool.handlers.errors import BadInput, TooLarge, UnsupportedMedia
from carpool.handlers.inputs import decoder_for
from carpool.handlers.kept import without_kept
from carpool.handlers.tables.layout import layout_from
from carpool.handlers.tables.schema import CATEGORY, NULLABLE, categories_of, category_name

from ..serving.description import ModelDescription
from .chunks import Chunk
from .row_files import RowFile, has_rows, open_rows
from .session import Problem
from .sources import Source

_PARTS = 4
_EMPTY = "empty"  # The type of a column that has no value in some chunk.
_PLAIN = {nullable: name for name, nullable in NULLABLE.items()}
_PLACE_IN_CHUNK = re.compile(r"^(row \d+ \(line \d+\)|row \d+|line \d+)([,:] )?")


class ChunkDecoder:
    """Making one reads the whole file, if the model leaves a column's type to its values."""

    def __init__(self, file: RowFile, model: ModelDescription) -> None:
        self._decoder = file.decoder
        self._types: dict[Any, str] = {}
        self._typed: Decoder | None = None
        spec, *others = model.signature.inputs
        if others or spec.kind not in ("frame", "series"):
            return
        declared = dict(spec.columns or ())
        is_open = not declared or None in declared.values()
        if (is_open and file.types_may_vary) or CATEGORY in declared.values():
            self._types = self._whole_types(file)
        if self._types:
            columns = tuple(self._types.items())
            self._typed = decoder_for([structs.replace(spec, columns=columns)], model.limits)

    def decode(self, chunk: Chunk) -> list[Decoded | Problem]:
        """In order. A `Problem` stands for one row. Raises `BadInput` for a fault that is no one row's."""
        return [self._retyped(part, one) for part, one in _parts(chunk, self._decoder)]

    def _retyped(self, part: Chunk, decoded: Decoded | Problem) -> Decoded | Problem:
        if self._typed is None or isinstance(decoded, Problem):
            return decoded
        layout = layout_from(decoded.data[0])
        if list(zip(layout.names, layout.types, strict=True)) == list(self._types.items()):
            return decoded
        return part.decode_as(self._typed, list(self._types))

    def _whole_types(self, file: RowFile) -> dict[Any, str]:
        """Empty if all chunks agree."""
        found: dict[Any, set[str]] = defaultdict(set)
        seen: dict[Any, int] = defaultdict(int)
        keys, parts, mixed = set(), 0, ""
        for chunk in file.chunks():
            mixed = chunk.mixed_type
            for _, decoded in _parts(chunk, self._decoder):
                if isinstance(decoded, Decoded):
                    keys.add(decoded.data[0])
                    parts += 1
                    for name, type_name in _types_in(decoded):
                        found[name].add(type_name)
                        seen[name] += 1
        if len(keys) < 2:
            return {}
        return {
            name: _common_type(types if seen[name] == parts else types | {_EMPTY}, mixed)
            for name, types in found.items()
        }


def _parts(chunk: Chunk, decoder: Decoder) -> list[tuple[Chunk, Decoded | Problem]]:
    try:
        decoded = chunk.decode(decoder)
        if decoded.rows != len(chunk):
            raise BadInput(f"it holds {decoded.rows} rows, where {len(chunk)} were expected")
    except UnsupportedMedia:
        raise
    except BadInput as error:
        if len(chunk) == 1:
            return [
                (chunk, Problem(_PLACE_IN_CHUNK.sub(lambda found: "" if found[2] else "the row", str(error))))
            ]
        parts = [one for span in spans(len(chunk)) for one in _parts(chunk.part(*span), decoder)]
        if not isinstance(error, TooLarge) and not any(isinstance(one, Problem) for _, one in parts):
            raise  # Such as a last row of totals, which only the rows above it can show.
        return parts
    decoded.data = without_kept(decoded.data)
    return [(chunk, decoded)]


def rows_as_files(
    source: Source, model: ModelDescription, chosen: Sequence[int], rows: int
) -> dict[int, Decoded | Problem]:
    """Some of an input's rows, each read as if it were the only one. Empty if its format has no such rows."""
    found: dict[int, Decoded | Problem] = {}
    if rows == 1 or not has_rows(source, model):
        return found
    start = 0
    with source.open() as opened, suppress(BadInput):
        file = open_rows(opened, source, model)
        for chunk in () if file is None else file.chunks():
            for at in chosen:
                if start <= at < start + len(chunk):
                    ((_, found[at]),) = _parts(chunk.part(at - start, at - start + 1), model.decoder)
            start += len(chunk)
    return found if start == rows else {}


def spans(rows: int) -> list[tuple[int, int]]:
    """The parts in which rows that failed together are tried again."""
    step = -(-rows // _PARTS)
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def _types_in(decoded: Decoded) -> Iterator[tuple[Any, str]]:
    key, packed, *_ = decoded.data
    layout = layout_from(key)
    for place, (name, type_name) in enumerate(zip(layout.names, layout.types, strict=True)):
        is_empty = type_name == "float64" and np.isnan(np.frombuffer(packed, layout.record)[str(place)]).all()
        yield name, _EMPTY if is_empty else type_name


def _common_type(types: set[str], mixed: str) -> str:
    has_gaps = _EMPTY in types or not types.isdisjoint(_PLAIN)
    plain = {_PLAIN.get(name, name) for name in types - {_EMPTY}} or {"float64"}
    if plain == {"int64", "uint64"}:
        plain = {"uint64"}
    if len(plain) == 1:
        (name,) = plain
        return NULLABLE.get(name, name) if has_gaps else name
    if all(name.startswith(CATEGORY) for name in plain):
        values = {value for name in plain for value in categories_of(name)[0]}
        return category_name(sorted(values, key=lambda value: (type(value) is str, value)))
    return "float64" if plain == {"int64", "float64"} else mixed
