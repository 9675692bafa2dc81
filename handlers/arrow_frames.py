"""Frames of Polars, pyarrow and any other library with the Arrow interface, as a model's input or result."""

from __future__ import annotations

from typing import Any

from .errors import MissingExtra


def is_arrow_frame(value: Any) -> bool:
    """For a frame or its class. A column has the Arrow interface too, but no columns of its own."""
    kind = value if isinstance(value, type) else type(value)
    if any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__):
        return False
    if _is_lazy(kind):
        return True
    return hasattr(kind, "__arrow_c_stream__") and (hasattr(kind, "columns") or hasattr(kind, "schema"))


def is_arrow_column(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    has_interface = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    is_listable = hasattr(kind, "to_list") or hasattr(kind, "to_pylist")
    return has_interface and is_listable and not hasattr(kind, "iloc") and not is_arrow_frame(kind)


def takes_arrow(bare: Any) -> bool:
    """Whether a parameter of this class can be built from an Arrow table."""
    if not isinstance(bare, type):
        return False
    return is_arrow_frame(bare) or (bare.__module__.startswith("polars.") and is_arrow_column(bare))


def _is_lazy(kind: type) -> bool:
    return hasattr(kind, "collect") and hasattr(kind, "collect_schema")


def require_pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise MissingExtra("A Polars or Arrow frame", "arrow") from error
    return pyarrow


def column_to_list(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    return values


def to_pandas(frame: Any) -> Any:
    import pandas as pd

    pa = require_pyarrow()
    table = pa.table(frame.collect() if _is_lazy(type(frame)) else frame)
    columns = {place: _series(pa, pd, column) for place, column in enumerate(table.columns)}
    return pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows)).set_axis(table.column_names, axis=1)


def _series(pa: Any, pd: Any, column: Any) -> Any:
    """pyarrow's own conversion passes whole numbers through floats if one is missing, at any depth."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind) or types.is_nested(kind):
        return pd.Series(column.to_pylist(), dtype=object)
    if column.null_count and types.is_integer(kind):
        nullable = pd.api.types.pandas_dtype(str(kind).capitalize().replace("Uint", "UInt"))
        return column.to_pandas(types_mapper={kind: nullable}.get)
    return column.to_pandas()
