"""Finds the columns in pandas' JSON layouts, in tensors, and in DataFrames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..contract import InputLimits, Orient
from ..errors import BadInput
from .layout import check_growth, check_size, listed, shown, steps
from .names import loose, places
from .times import Instants
from .zones import known_zone

_SPLIT_KEYS = frozenset({"columns", "index", "data", "index_names", "column_names"})  # With pandas' "tight".
_ENVELOPES = frozenset({"instances", "inputs", "data", "dataframe_records", "dataframe_split"})
_SHAPES = {
    "records": "a list of objects",
    "values": "a list of lists",
    "split": 'an object with "columns" and "data"',
    "columns": "an object with a list or an object for each column",
    "index": "an object with an object for each row",
}


class Table(NamedTuple):
    """Columns whose types are not yet settled."""

    names: Sequence[Any] | None  # None if they came by position.
    columns: list[Any]  # Each is a source for `to_column`.
    rows: int
    labels: Sequence[Any] | None = None  # The caller's index.
    single: bool = False
    lines: Sequence[int] | None = None  # Where each row starts in a text file.

    def place(self, row: int) -> str:
        return f"row {row + 1} (line {self.lines[row]})" if self.lines else f"row {row + 1}"


class Shaper:
    def __init__(self, name: str, declared: Sequence[str] | None, limits: InputLimits) -> None:
        # Keys under which clients of other servers put a whole table.
        self._envelopes = {key for key in (name, *_ENVELOPES) if loose(key) not in map(loose, declared or ())}
        self._declared = declared
        self._limits = limits

    def from_value(self, value: Any, orient: Orient | None) -> Table:
        if isinstance(value, list):
            return self._from_list(value, orient)
        if isinstance(value, str) and value.startswith(("{", "[")):
            raise BadInput(
                "the body is JSON inside a JSON string; send to_json()'s text as it is, as the body"
            )
        if not isinstance(value, dict):
            raise BadInput(f"expected a table, as an object or a list of objects, not {shown(value)}")
        if orient is None and has_table_schema(value):
            return self._from_table_schema(value)
        if orient != "columns" and self._is_envelope(value):
            return self.from_value(next(iter(value.values())), orient)
        nested = [isinstance(cell, list | dict | np.ndarray) for cell in value.values()]
        if not any(nested) or orient == "records" or (orient is None and not all(nested)):
            if orient is None and self._is_split(value):
                return self._from_split(value)
            return Table(list(value), [[cell] for cell in value.values()], 1, single=True)
        orient = orient or self._detect(value)
        if orient == "split" and "data" in value:
            return self._from_split(value)
        if orient == "index" and all(isinstance(row, dict) for row in value.values()):
            return self._from_records(list(value.values()))._replace(labels=list(value))
        if orient == "columns" and all(nested):
            return self.from_columns(value)
        raise _not_oriented(orient)

    def _is_envelope(self, value: dict[Any, Any]) -> bool:
        if len(value) != 1 or not value.keys() <= self._envelopes:
            return False
        (inner,) = value.values()
        if self._declared is not None:
            return isinstance(inner, list | dict)
        if isinstance(inner, dict):  # A column by that name would hold values, or have row numbers.
            return any(isinstance(part, list | dict) for part in inner.values()) and not _numbered(inner)
        return isinstance(inner, list) and bool(inner) and isinstance(inner[0], dict)

    def _from_table_schema(self, value: dict[Any, Any]) -> Table:
        """As pandas' "table" orient has it: records, among whose fields the schema names the index."""
        rows, keys = value["data"], value["schema"].get("primaryKey")
        table = self.from_rows(rows)
        if keys != ["index"] or table.names is None:  # A named index is a column, as in a CSV file.
            return table
        table = table._replace(labels=[row.get("index") for row in rows])
        if self._declared is not None:
            return table
        columns = dict(zip(table.names or (), table.columns, strict=True))
        columns.pop("index", None)
        return table._replace(names=list(columns), columns=list(columns.values()))

    def _from_list(self, value: list[Any], orient: Orient | None) -> Table:
        if value and not isinstance(value[0], list | dict) and len(value) == len(self._declared or ()) > 1:
            return self.from_rows([value])._replace(single=True)
        if value and orient not in (None, "records" if isinstance(value[0], dict) else "values"):
            raise _not_oriented(orient or "")
        return self.from_rows(value)

    def _is_split(self, value: dict[Any, Any]) -> bool:
        data = value.get("data")
        if not (isinstance(data, list) and value.keys() <= _SPLIT_KEYS):
            return False
        if self._declared is not None:
            return not set(self._declared) <= value.keys()
        return "columns" in value and (not data or isinstance(data[0], list))

    def _detect(self, value: dict[Any, Any]) -> Orient:
        if self._is_split(value):
            return "split"
        first = next(iter(value.values()))
        if self._declared is not None and isinstance(first, dict):
            wanted = set(map(loose, self._declared))
            if len(wanted.intersection(map(loose, first))) > len(wanted.intersection(map(loose, value))):
                return "index"
        if self._declared is None and isinstance(first, dict) and _numbered(value) and not _numbered(first):
            raise BadInput(
                "the outer keys are numbers, so they may be rows or columns; "
                "send the header x-orient: index or x-orient: columns"
            )
        return "columns"

    def from_rows(self, rows: list[Any]) -> Table:
        if not rows:
            raise BadInput("the table has no rows")
        kind = _kind(rows[0])
        if len({type(row) for row in rows}) > 1:
            for number, row in enumerate(rows, 1):
                if _kind(row) != kind:
                    raise BadInput(f"row {number} is {_kind(row)}, but row 1 is {kind}")
        if isinstance(rows[0], dict):
            return self._from_records(rows)
        if kind == "a single value":
            return Table(None, [rows], len(rows))
        return self._from_lists(rows, None)

    def _from_lists(self, rows: list[Any], names: list[Any] | None) -> Table:
        width = len(rows[0]) if names is None else len(names)
        check_size(len(rows), width, self._limits)
        for number, row in enumerate(rows, 1):
            if len(row) != width:
                other = "row 1" if names is None else '"columns"'
                raise BadInput(f"row {number} has {len(row)} values, but {other} has {width}")
        return Table(names, [_pick(rows, place) for place in range(width)], len(rows))

    def _from_records(self, rows: list[dict[Any, Any]]) -> Table:
        if self._declared is None:
            names = list({name: None for piece in steps(rows) for name in dict.fromkeys(chain(*piece))})
            self._check_filling(len(rows), len(names), sum(map(len, rows)))
            return Table(names, [[row.get(name) for row in rows] for name in names], len(rows))
        check_size(len(rows), len(self._declared), self._limits)
        try:
            return Table(self._declared, [_pick(rows, name) for name in self._declared], len(rows))
        except KeyError:
            pass
        lists = []
        keys: list[Any] | None = None
        for number, row in enumerate(rows, 1):
            if keys != (keys := list(row)):
                try:
                    chosen = [keys[place] for place in places(self._declared, keys)]
                except BadInput as error:
                    raise BadInput(f"row {number}: {error}") from None
            lists.append([row[key] for key in chosen])
        return self._from_lists(lists, list(self._declared))

    def _check_filling(self, rows: int, columns: int, given: int) -> None:
        check_size(rows, columns, self._limits)
        check_growth(8 * (rows * columns - given), self._limits)

    def _from_split(self, value: dict[Any, Any]) -> Table:
        data, names, index = value["data"], value.get("columns"), value.get("index")
        if not isinstance(data, list) or not all(isinstance(row, list) for row in data):
            raise BadInput('"data" must be a list with a list for each row')
        if not data:
            raise BadInput("the table has no rows")
        if names is not None and not (
            isinstance(names, list) and all(type(name) in (str, int) for name in names)
        ):
            raise BadInput('"columns" must be a list of names')
        return self._from_lists(data, names)._replace(labels=checked_index(index, len(data)))

    def from_columns(self, value: dict[Any, Any]) -> Table:
        names, columns = list(value), list(value.values())
        if self._declared is not None:
            names, columns = list(self._declared), [columns[place] for place in places(self._declared, names)]
        if columns and all(isinstance(column, dict) for column in columns):
            index = list({label: None for column in columns for label in column})
            self._check_filling(len(index), len(names), sum(map(len, columns)))
            return Table(
                names, [[column.get(label) for label in index] for column in columns], len(index), index
            )
        for name, column in zip(names, columns, strict=True):
            if not isinstance(column, list) and not (isinstance(column, np.ndarray) and column.ndim):
                raise BadInput(f"column {shown(name)} is {_kind(column)}; give every column as a list")
            if len(column) != len(columns[0]):
                first = f"column {shown(names[0])} has {len(columns[0])}"
                raise BadInput(f"column {shown(name)} has {len(column)} values, but {first}")
        columns = [self._flat(column) if isinstance(column, np.ndarray) else column for column in columns]
        return Table(names, columns, len(columns[0]) if columns else 0)

    def _flat(self, tensor: Any) -> Any:
        check_size(tensor.size, 1, self._limits)
        return tensor.reshape(-1) if tensor.size == len(tensor) else tensor.tolist()

    def from_tensors(self, tensors: Mapping[str, Any]) -> Table:
        if len(tensors) == 1:
            ((name, tensor),) = tensors.items()
            wide = tensor.ndim == 2 and tensor.shape[1] > 1
            if self._declared is None:
                by_position = wide
            else:
                by_position = (wide and len(self._declared) > 1) or loose(name) not in map(
                    loose, self._declared
                )
            if by_position:
                return self.from_array(tensor[:, None] if tensor.ndim == 1 else tensor)
        return self.from_columns({name: np.atleast_1d(tensor) for name, tensor in tensors.items()})

    def from_array(self, array: Any) -> Table:
        if array.dtype.names and array.ndim == 1:
            return self.from_columns({name: array[name] for name in array.dtype.names})
        if array.ndim == 1 and len(array) == len(self._declared or ()) > 1:
            return self.from_array(array[None])._replace(single=True)
        if array.ndim not in (1, 2):
            raise BadInput(f"a table needs a tensor of shape [rows, columns], not {list(array.shape)}")
        matrix = array[:, None] if array.ndim == 1 else array
        check_size(len(matrix), matrix.shape[1], self._limits)
        return Table(None, list(matrix.T), len(matrix))


def has_table_schema(value: dict[Any, Any]) -> bool:
    return (
        value.keys() == {"schema", "data"}
        and isinstance(value["data"], list)
        and isinstance(value["schema"], dict)
        and "fields" in value["schema"]
    )


def _numbered(value: dict[Any, Any]) -> bool:
    return all(str(key).isdigit() for key in value)


def from_pandas(table: Any) -> Table:
    frame = table.to_frame() if table.ndim == 1 else table
    columns = [_from_series(column) for _, column in frame.items()]
    return Table(
        None if table.ndim == 1 else frame.columns.tolist(), columns, len(frame), frame.index.tolist()
    )


def _from_series(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    if zone := getattr(column.dtype, "tz", None):
        return Instants(column.dt.tz_convert(None).to_numpy(), str(zone) if known_zone(str(zone)) else "UTC")
    values = zip(column.astype(object).tolist(), column.isna().tolist(), strict=True)
    return [None if missing else value for value, missing in values]


def checked_index(index: Any, rows: int) -> list[Any] | None:
    if index is not None and not (isinstance(index, list) and len(index) == rows):
        raise BadInput(f'"index" must be a list with a label for each of the {rows} rows')
    return index


def by_position(table: Table, declared: Sequence[str] | None) -> Sequence[Any]:
    """Names for columns that came without any."""
    if declared is None:
        return list(range(len(table.columns)))
    if len(table.columns) != len(declared):
        expected = f"expected {len(declared)}: {listed(declared)}"
        raise BadInput(f"each row has {len(table.columns)} unnamed value(s); {expected}")
    return declared


def _pick(rows: list[Any], key: Any) -> list[Any]:
    picked: list[Any] = []
    for piece in steps(rows):
        picked += map(itemgetter(key), piece)
    return picked


def _kind(value: Any) -> str:
    if isinstance(value, dict):
        return "an object"
    return "a list" if isinstance(value, list | tuple) else "a single value"


def _not_oriented(orient: str) -> BadInput:
    return BadInput(f"the orient is {orient!r}, so the body must be {_SHAPES[orient]}")
