"""Puts the rows of a returned DataFrame or Series in the order of the table that the model was given.

That table is indexed 0, 1, 2 and so on. A result may carry this index on, in any order, or have one
of its own, such as the values of an id column.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .arrow_frames import column_to_list, is_arrow_column, is_arrow_frame, to_pandas
from .errors import BadResult

_ADVICE = "keep the index of the input, or return its rows in the order given"


def check_order_kept(source: Any) -> None:
    """For a result with no index, which cannot say whether it was made before or after a sort."""
    if not isinstance(source, pd.DataFrame | pd.Series):
        return
    index = source.index
    if index.name is None and index.dtype.kind == "i" and not index.is_monotonic_increasing:
        raise BadResult(f"the model reordered its input in place and returned rows with no index; {_ADVICE}")


def align(table: Any, source: Any, shared: bool) -> Any:
    """`shared` says that the rows are from several requests.

    Mere suspicion then fails the call too, which costs only a run in smaller batches.
    """
    if is_arrow_frame(source):
        source = to_pandas(source)
    elif is_arrow_column(source):
        source = pd.Series(column_to_list(source), name=getattr(source, "name", None))
    index = table.index
    counts_up = isinstance(index, pd.RangeIndex) and (index.start, index.step, index.name) == (0, 1, None)
    if len(table) == 1 or (counts_up and index.is_(source.index)):
        return table
    given = _as_frame(source)
    if counts_up and isinstance(given.index, pd.RangeIndex) and given.index.step == 1:
        return _unless_shuffled(table, given, shared)
    if _is_permutation(given.index):
        given = given.sort_index()  # The model may have sorted it in place.
    if all(name is not None and name in given.columns for name in index.names) and given.columns.is_unique:
        return _by_key_columns(table, given, shared)
    last_level = index.get_level_values(-1)  # `groupby.apply` puts its keys before the old index.
    if not _is_permutation(last_level):
        looks_filtered = last_level.dtype.kind in "iu" and last_level.isin(range(len(table))).all()
        if shared and looks_filtered and not _repeats_a_column(last_level, given):
            raise BadResult(f"the result's index repeats some input rows and lacks others; {_ADVICE}")
        return table
    if last_level.is_monotonic_increasing:
        return _unless_shuffled(table, given, shared)
    realigned = table.iloc[np.argsort(last_level.to_numpy())]
    if not _repeats_a_column(last_level, given):
        return realigned
    if last_level.name is not None:
        return table
    # The index may be the input's, sorted, or the ids that the model looked up. Other columns may tell.
    agreeing = [candidate for candidate in (table, realigned) if _agrees(candidate, given)]
    if len(agreeing) != 1:
        raise BadResult(
            "cannot tell whether the result's index is the input's, sorted, or one of its columns; "
            "call sort_index() on the result in the first case, and reset_index(drop=True) in the second"
        )
    return agreeing[0]


def _as_frame(table: Any) -> Any:
    return table.to_frame() if isinstance(table, pd.Series) else table


def _is_permutation(index: Any) -> bool:
    return (
        index.dtype.kind in "iu"
        and index.is_unique
        and not index.hasnans
        and (index.min(), index.max()) == (0, len(index) - 1)
    )


def _by_key_columns(table: Any, given: Any, shared: bool) -> Any:
    """For a result indexed by columns of the input, as `set_index` and `groupby` leave it."""
    names = list(table.index.names)
    keys = pd.MultiIndex.from_frame(given[names]) if len(names) > 1 else pd.Index(given[names[0]])
    if table.index.equals(keys):
        return table
    if keys.is_unique and table.index.is_unique and len(keys) == len(table):
        positions = table.index.get_indexer(keys)
        if positions.min() >= 0:
            return table.iloc[positions]
    if not shared and not table.index.isin(keys).all():  # The model rewrote the keys, which tell nothing.
        return table
    raise BadResult(f"the result's index cannot be matched to the input's column {names[0]!r}; {_ADVICE}")


def _repeats_a_column(index: Any, given: Any) -> bool:
    labels = index.tolist()
    return any(
        column.dtype.kind in "iufO" and not column.hasnans and _texts(column.tolist()) == _texts(labels)
        for _, column in given.items()
    )


def _texts(values: list[Any]) -> list[str]:
    """Values in a form that can be compared and sorted, whatever they are."""
    return [repr(int(value) if type(value) is float and value.is_integer() else value) for value in values]


def _common_rows(table: Any, given: Any) -> tuple[list[Any], list[Any]]:
    """Each side's rows, in the columns that both have."""
    if isinstance(table, pd.Series) and table.name is None:
        return [], []
    frame = _as_frame(table)
    names = [name for name in frame.columns.tolist() if isinstance(name, str) and name in given.columns]
    if not names or not (frame.columns.is_unique and given.columns.is_unique):
        return [], []
    returned, sent = (
        list(zip(*(_texts(side[name].tolist()) for name in names), strict=True)) for side in (frame, given)
    )
    return returned, sent


def _agrees(table: Any, given: Any) -> bool:
    returned, sent = _common_rows(table, given)
    return returned == sent


def _unless_shuffled(table: Any, given: Any, shared: bool) -> Any:
    returned, sent = _common_rows(table, given) if shared else ([], [])
    if returned != sent and sorted(returned) == sorted(sent):
        raise BadResult(f"the result has the input's rows in another order, under a new index; {_ADVICE}")
    return table
