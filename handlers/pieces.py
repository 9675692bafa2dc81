"""The results of a request that was cut into pieces: made fit to leave the worker, and put together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from .errors import BadResult
from .forms import ReplyForm
from .items import concat_list
from .live_values import is_tensor, with_media
from .media_types import JSON, NPY, NPZ
from .replies import ANY_FORMAT, media_as_bytes, render, reply_format
from .results import JSON_SCALARS, Column, Results, as_list
from .to_builtins import has_labels, is_pandas, to_array, to_builtins

_CELL_MODULES = ("datetime", "decimal", "uuid", "pandas")  # Whose values tables write in ways of their own.


class ResultPiece(Struct):
    """Holds no object of the user's classes, and shares no memory with the model."""

    result: Any  # As from `match_rows`, or JSON: the rows' with no brackets around it, or each row's.
    outline: Any  # Equal for pieces that fit together.
    labels: list[Any] | None


def is_json_list(form: ReplyForm) -> bool:
    """Such a reply is its pieces' text, joined: the front process then has next to nothing to do."""
    if form.layout == "native":
        return form.orient == "records" and reply_format(form.accept) in (ANY_FORMAT, JSON)
    return form.layout == "rows"


def make_piece(results: Results, rows: slice, form: ReplyForm, labels: Sequence[Any] | None) -> ResultPiece:
    result: Any
    if is_json_list(form) and form.reordered:
        each = (slice(row, row + 1) for row in range(rows.start, rows.stop))
        result = [render(results, row, False, form, None)[1:-1] for row in each]
    elif is_json_list(form):
        result = render(results, rows, False, form, None)[1:-1]
    elif results.is_table:
        table = results.result
        result = portable_table(table if rows == slice(0, len(table)) else table.iloc[rows])
    else:
        columns = {name: _portable(column[rows], form) for name, column in results.columns.items()}
        result = columns if results.is_named else next(iter(columns.values()))
    return ResultPiece(result, _outline(results), None if labels is None else list(labels))


def _portable(column: Column, form: ReplyForm) -> Column:
    if not isinstance(column, list):
        return column.copy()
    if form.layout == "objects":
        return [_portable_entry(entry) if is_tensor(entry) else with_media(entry) for entry in column]
    if form.layout in ("tensors", "flat") or reply_format(form.accept) in (NPY, NPZ):
        column = list(map(media_as_bytes, column))
    return [entry if type(entry) in JSON_SCALARS else _portable_entry(entry) for entry in column]


def _portable_entry(entry: Any) -> Any:
    if hasattr(entry, "__array__") and not is_pandas(entry, "DataFrame") and not has_labels(entry):
        array = to_array(entry)
        if array.dtype.kind in "biuf":
            return array.copy()  # A tensor reply keeps its dtype.
    return to_builtins(entry)


def _portable_cell(cell: Any) -> Any:
    kind = type(cell)
    if kind in JSON_SCALARS or (
        kind.__module__.partition(".")[0] in _CELL_MODULES and not hasattr(cell, "shape")
    ):
        return cell
    return _portable_entry(cell) if isinstance(cell, np.ndarray) else to_builtins(cell)


def portable_table(table: Any) -> Any:
    import pandas as pd

    def copy(column: Any) -> Any:
        dtype = column.cat.categories.dtype if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype
        if dtype == np.dtype(object):
            return pd.Series([_portable_cell(cell) for cell in column.tolist()], dtype=object)
        return pd.Series(column.array, copy=True)

    def label(name: Any) -> Any:
        return tuple(map(label, name)) if type(name) is tuple else _portable_cell(name)

    names, dtypes = (
        ([table.name], [table.dtype]) if table.ndim == 1 else (table.columns.tolist(), table.dtypes.tolist())
    )
    if (
        type(table) in (pd.DataFrame, pd.Series)
        and not table.attrs
        and all(type(name) in JSON_SCALARS for name in names)
        and all(dtype.kind in "biufM" or isinstance(dtype, pd.StringDtype) for dtype in dtypes)
    ):
        table = table.copy()
        table.index = pd.RangeIndex(len(table))
        return table
    if table.ndim == 1:
        return copy(table).rename(label(table.name))
    columns = {position: copy(column) for position, (_, column) in enumerate(table.items())}
    return pd.DataFrame(columns, index=range(len(table))).set_axis(list(map(label, names)), axis=1)


def merge(pieces: Sequence[ResultPiece], single: bool, form: ReplyForm, order: list[int] | None) -> Any:
    """`order` has each row's place in the request, if they were reordered."""
    back = None if order is None else np.argsort(order).tolist()
    if any(piece.outline != pieces[0].outline for piece in pieces):
        raise BadResult("the model returned different outputs for different pieces of one request")
    if is_json_list(form):
        texts = [piece.result for piece in pieces]
        text = b",".join(texts if back is None else _take(concat_list(texts), back))
        return text if single and form.layout == "native" else b"[%s]" % text
    parts = [Results(piece.result) for piece in pieces]
    labels = None
    if all(piece.labels is not None for piece in pieces):
        labels = concat_list(piece.labels or () for piece in pieces)
        labels = _take(labels, back)
    first = parts[0]
    if first.is_table:
        whole = _merge_tables([part.result for part in parts])
        whole = whole if back is None else whole.iloc[back].reset_index(drop=True)
    else:
        columns = {name: _merge_columns([part.columns[name] for part in parts]) for name in first.columns}
        columns = {name: _take(column, back) for name, column in columns.items()}
        whole = columns if first.is_named else next(iter(columns.values()))
    return render(Results(whole), slice(0, None), single, form, labels)


def _take(column: Any, rows: list[int] | None) -> Any:
    if rows is None:
        return column
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _outline(part: Results) -> tuple[bool, bool, Any]:
    if part.is_table:
        return True, part.is_named, list(map(str, part.result.columns.tolist())) if part.is_named else None
    return False, part.is_named, set(part.columns)


def _merge_columns(columns: list[Column]) -> Column:
    forms = {None if isinstance(column, list) else (column.dtype, column.shape[1:]) for column in columns}
    if len(forms) == 1 and None not in forms:
        return np.concatenate(columns)
    return concat_list(map(as_list, columns))


def _merge_tables(tables: list[Any]) -> Any:
    import pandas as pd

    def merge_series(parts: list[Any]) -> Any:
        if len({str(part.dtype) for part in parts}) > 1:  # pandas would round large integers to floats.
            parts = [part.astype(object) for part in parts]
        return pd.concat(parts, ignore_index=True)

    first = tables[0]
    if first.ndim == 1:
        return merge_series(tables)
    dtypes = first.dtypes.tolist()
    if all(table.dtypes.tolist() == dtypes for table in tables):
        return pd.concat(tables, ignore_index=True)
    columns = [merge_series([table.iloc[:, at] for table in tables]) for at in range(first.shape[1])]
    return pd.concat(columns, axis=1).set_axis(first.columns, axis=1)
