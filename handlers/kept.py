"""`keep_columns`: values that travel beside a request's data, and come back beside each row's result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from . import media_types
from .contract import Decoded
from .errors import BadInput
from .forms import ReplyForm
from .replies import ANY_FORMAT, reply_format
from .results import JSON_SCALARS, SOLE_OUTPUT, Column, Results, as_list, zip_rows
from .to_builtins import to_builtins

_OBJECT_FORMATS = (ANY_FORMAT, media_types.JSON, media_types.JSON_LINES, media_types.MSGPACK)


class WithKept(Struct, gc=False):
    """A request's data. The model's joiner sees only `data`."""

    data: Any
    columns: dict[str, Column]


def with_kept(decoded: Decoded, columns: dict[str, Column]) -> Decoded:
    """It has a key of its own, so that a batch's requests all have kept columns, or none has."""
    held = decoded.nbytes and decoded.nbytes + 64 * decoded.rows * len(columns)
    data = WithKept(decoded.data, columns)
    return structs.replace(decoded, data=data, key=("kept", decoded.key), nbytes=held)


def without_kept(data: Any) -> Any:
    return data.data if type(data) is WithKept else data


def attach(kept: Mapping[str, Column], results: Results, rows: slice, form: ReplyForm) -> Results:
    """These rows alone, with the kept columns first. A result with no names is called `output`."""
    if results.is_table and results.is_named:
        return Results(_table_with(kept, results.result.iloc[rows]))
    own = {name: column[rows] for name, column in results.columns.items()}
    if not results.is_named and isinstance(entries := own[SOLE_OUTPUT], list):
        objects = _as_objects(entries, form)
        if objects is not None:
            return Results([_joined(*pair) for pair in zip(zip_rows(kept), objects, strict=True)])
    if results.is_table and form.orient != "records":
        import pandas as pd

        return Results(_table_with(kept, pd.DataFrame({SOLE_OUTPUT: results.result.array[rows]})))
    return Results(_joined(kept, own))


def _as_objects(entries: list[Any], form: ReplyForm) -> list[dict[str, Any]] | None:
    """For a reply in which the kept values join a row's own fields; None for one that has columns."""
    if form.layout not in ("native", "rows", "values", "objects"):
        return None
    values = [entry if type(entry) in JSON_SCALARS else to_builtins(entry) for entry in entries]
    if reply_format(form.accept) not in _OBJECT_FORMATS and dict not in set(map(type, values)):
        return None
    return [value if type(value) is dict else {SOLE_OUTPUT: value} for value in values]


def check_no_clash(kept: Sequence[str] | Mapping[str, Any], own: Any) -> None:
    for name in kept:
        if name in own:
            raise BadInput(
                f"the model's result has a column {name!r} of its own; "
                "take it out of the result, or out of keep_columns"
            )


def _joined(kept: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    check_no_clash(kept, own)
    return {**kept, **own}


def _table_with(kept: Mapping[str, Column], table: Any) -> Any:
    import pandas as pd

    check_no_clash(kept, table.columns)
    # As objects, or pandas would pass whole numbers through floats on their way past a None.
    columns = {
        name: pd.Series(column)
        if isinstance(column, np.ndarray)
        else pd.Series(as_list(column), dtype=object)
        for name, column in kept.items()
    }
    return pd.concat([pd.DataFrame(columns), table.reset_index(drop=True)], axis=1)
