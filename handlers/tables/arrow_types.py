"""The Arrow type of each column, for a model that takes a Polars or Arrow frame.

A column of Python objects has no one Arrow type. Its type is settled with its request, in the layout,
so that neighbours in a batch cannot add a field to a struct, or a digit to a decimal.
"""

from __future__ import annotations

import base64
from typing import Any

from ..arrow_frames import require_pyarrow
from ..errors import BadInput
from .layout import Column, shown

_PREFIX = "arrow:"
_DECIMAL_DIGITS = 38


def settled(column: Column, name: Any) -> Column:
    if column.type not in ("object", "decimal"):
        return column
    pa = require_pyarrow()
    try:
        kind = pa.array(column.values).type
        if column.type == "decimal":
            kind = pa.decimal128(_DECIMAL_DIGITS, getattr(kind, "scale", 0))
            pa.array(column.values, kind)
    except (pa.ArrowException, OverflowError, ValueError, TypeError) as error:
        raise BadInput(f"column {shown(name)} needs values of one type: {str(error)[:200]}") from None
    schema = pa.schema([("", kind)]).serialize()
    return Column(_PREFIX + base64.b64encode(schema).decode(), column.values)


def arrow_type(type_name: str) -> Any | None:
    """None where the pandas dtype says it all."""
    pa = require_pyarrow()
    if type_name.startswith(_PREFIX):
        schema = base64.b64decode(type_name.removeprefix(_PREFIX))
        return pa.ipc.read_schema(pa.py_buffer(schema)).types[0]
    return {"str": pa.large_string(), "bytes": pa.large_binary(), "date": pa.date32()}.get(type_name)
