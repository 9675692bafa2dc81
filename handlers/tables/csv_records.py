"""A CSV file as JSON values, read as a model that takes a table would get it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..contract import NO_LIMITS
from ..errors import BadInput
from .csv_reading import read_csv
from .orients import Table
from .values import to_column


def read_records(body: bytes) -> list[dict[str, Any]]:
    """One object a row. The columns of a file with no header are named by their places."""
    try:
        return read_csv(body, {}, None, NO_LIMITS, _records)
    except BadInput:  # Only a matrix of numbers may lack a header.
        return read_csv(body, {}, None, NO_LIMITS, _records, matrix=True)


def _records(table: Table) -> list[dict[str, Any]]:
    names = list(map(str, table.names or range(len(table.columns))))
    columns = [_cells(to_column(source, None).values) for source in table.columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _cells(values: Any) -> list[Any]:
    cells = values.tolist() if isinstance(values, np.ndarray) else values
    return [None if cell != cell else cell for cell in cells]  # NaN is how a column of floats has a gap.
