"""The table that a caller gets for a result that came as one value a row."""

from __future__ import annotations

from typing import Any

from .to_builtins import is_pandas


def to_table(result: Any, inputs: Any) -> Any:
    """A DataFrame if each row's result is an object, or else a Series. It has the input's index."""
    import pandas as pd

    rows = result if isinstance(result, list) else [result]
    index = inputs.index if is_pandas(inputs, "DataFrame", "Series") else None

    def column(values: list[Any]) -> Any:
        types = set(map(type, values))
        # Beside a missing value or a float, pandas would round large integers.
        return pd.Series(values, index, dtype=object if int in types and len(types) > 1 else None)

    if not all(isinstance(row, dict) for row in rows):
        return column(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return pd.DataFrame({name: column([row.get(name) for row in rows]).array for name in names}, index)
