"""Tables for a model that takes arrays: a matrix's columns by position, or an input's column by name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from . import media_types
from .contract import BodyHints, InputLimits, InputSpec
from .errors import BadInput, UnsupportedMedia
from .tables import kind
from .tables.csv_header import TRUTHS
from .tables.csv_reading import read_csv
from .tables.layout import BadCell
from .tables.numbers import read_numbers
from .tables.orients import Table
from .tables.values import Text
from .tables.writing import column_values
from .tensors import EXACT_IN_FLOAT


def read_table(body: bytes, hints: BodyHints, spec: InputSpec, limits: InputLimits) -> Any:
    """An array or nested lists, with a row for each of the table's."""
    media_type, parameters = media_types.parse_content_type(hints.content_type)
    if media_type in media_types.COLUMNAR:
        return _read_columnar(body, hints, limits)
    if spec.dtype in ("str", "bytes"):
        raise UnsupportedMedia("a header cannot be told from a row of text; send this model JSON")
    return read_csv(body, parameters, None, limits, partial(_matrix, shape=spec.shape), matrix=True)


def read_columns(
    body: bytes, hints: BodyHints, specs: Sequence[InputSpec], limits: InputLimits
) -> dict[str, Any]:
    """An array for each input, from the table's column of its name."""
    table = InputSpec("table", "frame", columns=tuple((spec.name, spec.dtype) for spec in specs))
    frame = kind.joiner(table, None).join([kind.decoder(table, limits).reader(hints)(body).data])
    # A tensor has no missing text, and an empty cell is what an imputer of text looks for.
    return {
        spec.name: frame[spec.name].fillna("").to_numpy(object)
        if spec.dtype == "str"
        else frame[spec.name].to_numpy()
        for spec in specs
    }


def _read_columnar(body: bytes, hints: BodyHints, limits: InputLimits) -> Any:
    spec = InputSpec("table", "frame")
    frame = kind.joiner(spec, None).join([kind.decoder(spec, limits).reader(hints)(body).data])
    if len(set(frame.dtypes.tolist())) == 1 and (array := frame.to_numpy()).dtype.kind in "biuf":
        return array
    columns = [column_values(column) for _, column in frame.items()]
    if len(columns) == 1:  # Such as a column of vectors.
        return columns[0]
    return list(zip(*columns, strict=True))


def _matrix(table: Table, shape: tuple[int, ...] | None) -> Any:
    columns = table.columns
    if table.names is None and type(columns[-1]) is Text and not any(columns[-1].cells):
        if shape == (len(columns) - 1,):
            columns = columns[:-1]
        elif shape != (len(columns),):
            raise BadInput("every line ends in a separator; remove it, or write nan for a missing value")
    if columns and all(type(column) is np.ndarray for column in columns):
        matrix = np.stack(columns, axis=1)
        if matrix.dtype.kind == "i" or not (np.abs(matrix) >= EXACT_IN_FLOAT).any():
            return matrix
    return list(zip(*(_values(column, place, table) for place, column in enumerate(columns)), strict=True))


def _values(column: Any, place: int, table: Table) -> list[Any]:
    if type(column) is not Text:
        return list(column.tolist())
    if all(cell.lower() in TRUTHS for cell in column.cells):
        return [TRUTHS[cell.lower()] for cell in column.cells]
    try:
        return read_numbers(*column)
    except BadCell as error:
        raise BadInput(f"{table.place(error.row)}, column {place + 1}: {error}") from None
