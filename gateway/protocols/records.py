"""A table that came as JSON, for a model that may take something else."""

from __future__ import annotations

from typing import Any

from carpool.handlers.contract import Decoded
from carpool.handlers.errors import BadInput
from carpool.handlers.item_types import ItemType

from ..serving.description import ModelDescription


def from_table(model: ModelDescription, names: list[Any] | None, rows: list[list[Any]]) -> Decoded:
    """An array takes the columns in order, and a model of plain values takes the only one."""
    if not rows:
        raise BadInput("the table has no rows")
    width = len(rows[0] if names is None else names)
    for number, row in enumerate(rows, 1):
        if len(row) != width:
            raise BadInput(f"row {number} has {len(row)} values, but the table has {width} columns")
    first, *others = model.signature.inputs
    if model.options.keep_columns:  # Its decoder finds them by name, whatever the model takes.
        return _from_records(model, names, rows)
    others = [spec for spec in others if not spec.optional or spec.name in (names or ())]
    if others:
        names = names or [spec.name for spec in (first, *others)]
        if len(names) != width:
            raise BadInput(f"the table has {width} columns, but the model has {len(names)} inputs")
    elif first.kind == "array":
        holds_row = first.shape == () or (first.shape is not None and rows[0] and type(rows[0][0]) is list)
        return model.decoder.from_rows([row[0] for row in rows] if width == 1 and holds_row else rows)
    elif first.kind == "json":
        item = ItemType(first.schema)
        if names is None or not item.allows("object") or (width == 1 and "string" in item.names):
            is_bare = width == 1 and (item.names != {"array"} or type(rows[0][0]) is list)
            return model.decoder.from_rows([row[0] for row in rows] if is_bare else rows)
    elif first.kind != "frame":
        if width != 1:
            raise BadInput(f"the table has {width} columns, but the model takes one value for each row")
        return model.decoder.from_rows([row[0] for row in rows])
    return _from_records(model, names, rows)


def _from_records(model: ModelDescription, names: list[Any] | None, rows: list[list[Any]]) -> Decoded:
    if names is None:
        return model.decoder.from_rows(rows)
    keys = list(map(str, names))
    if len(set(keys)) != len(keys):
        raise BadInput("two of the table's columns have the same name")
    return model.decoder.from_rows([dict(zip(keys, row, strict=True)) for row in rows])
