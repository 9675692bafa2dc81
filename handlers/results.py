"""A model's result, checked to have one entry a row, and the views of it that replies are made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .arrow_frames import column_to_list, is_arrow_column, is_arrow_frame, to_pandas
from .errors import BadInput, BadResult
from .to_builtins import array_to_list, is_media, is_pandas, to_array

SOLE_OUTPUT = "output"

Column = list[Any] | NDArray[Any]  # An array here holds numbers or booleans.

JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_ORDINARY = JSON_SCALARS | {list, dict, tuple}


def match_rows(result: Any, rows: int, source: Any = None, shared: bool = False) -> Any:
    """The result as a `Column`, a Series, a DataFrame or a dict of `Column`s, each with `rows` entries.

    `source` is the table that the model was given, if any; `shared` is as for `alignment.align`.
    """
    if type(result) is not list and type(result) is not np.ndarray:
        if isinstance(result, tuple) and _field_names(result):
            result = dict(zip(_field_names(result), result, strict=True))
        if isinstance(result, Mapping):
            return _named_columns(result, rows, source, shared)
        if isinstance(result, tuple) and _may_be_outputs(result, rows):
            raise BadResult(
                f"the model returned a tuple of {len(result)} sequences for {rows} rows, which may be rows "
                "or outputs; return a list of rows, or a dict of named outputs"
            )
    elif type(result) is np.ndarray and result.dtype.names:
        return _named_columns({name: result[name] for name in result.dtype.names}, rows, source, shared)
    return _column(result, "the model returned", rows, source, shared)


def _field_names(result: tuple[Any, ...]) -> Sequence[str]:
    return getattr(result, "_fields", None) or getattr(result, "__match_args__", ())


def _named_columns(result: Mapping[Any, Any], rows: int, source: Any, shared: bool) -> dict[str, Column]:
    if not result or not all(isinstance(name, str) for name in result):
        raise BadResult(f"the model returned a dict for {rows} rows, but its keys are not output names")
    columns = {}
    for name, value in result.items():
        column = _column(value, f"output {name!r} is", rows, source, shared)
        if is_pandas(column, "Series"):
            column = _series_column(column)
        elif is_pandas(column, "DataFrame"):
            column = Results(column).values
        columns[str.__str__(name)] = column
    return columns


def _column(value: Any, subject: str, rows: int, source: Any, shared: bool) -> Any:
    kind = type(value)
    is_table = False
    if kind is not list and kind is not np.ndarray:
        value = to_pandas(value) if is_arrow_frame(value) else value
        is_table = is_pandas(value, "DataFrame", "Series")
        value = value if is_table else _sequence(value, subject, rows)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        raise BadResult(f"{subject} 1 scalar for {rows} rows; expected one entry a row")
    if len(value) != rows:
        shape = f" (shape {list(value.shape)})" if isinstance(value, np.ndarray) else ""
        raise BadResult(f"{subject} {len(value)} entries{shape} for {rows} rows; expected one entry a row")
    if source is not None and (is_table or shared):
        from . import alignment

        if is_table:
            return alignment.align(value, source, shared)
        alignment.check_order_kept(source)
    if isinstance(value, np.ndarray) and (value.dtype.kind not in "biuf" or value.itemsize > 8):
        value = to_array(value)
        return value if value.dtype.kind == "f" else array_to_list(value)
    return value


def _sequence(value: Any, subject: str, rows: int) -> Column:
    if not isinstance(value, str | bytes | bytearray) and not is_media(value):
        if is_pandas(value, "Index") or type(value).__module__.startswith("pandas."):
            return list(value)
        if is_arrow_column(value):
            return _arrow_column(value)
        if hasattr(value, "__array__") or hasattr(value, "toarray"):
            return to_array(value)
        if isinstance(value, Sequence | Iterator):
            return list(value)
    found = "None" if value is None else f"a {type(value).__name__}"
    size = f" of length {len(value)}" if isinstance(value, str | bytes | set | dict) else ""
    raise BadResult(f"{subject} {found}{size} for {rows} rows; expected a list or array with one entry a row")


def _arrow_column(column: Any) -> Column:
    """NumPy keeps the type of numbers, but would lose a struct's names, and round integers beside a null."""
    values = column_to_list(column)
    types = set(map(type, values))
    if types <= {int, float, bool}:
        return to_array(column)
    if types == {list} and (array := to_array(column)).dtype.kind in "biuf" and array.tolist() == values:
        return array
    return values


def _may_be_outputs(result: tuple[Any, ...], rows: int) -> bool:
    """Whether a tuple can be read as `labels, scores`: each sequence in it has an entry for each row."""
    if any(isinstance(entry, BaseException) for entry in result):
        return False
    return {_length(entry) for entry in result} - {None} == {rows}


def _length(entry: Any) -> int | None:
    if isinstance(entry, list | tuple) or is_arrow_column(entry):
        return len(entry)
    return next(iter(getattr(entry, "shape", ())), None)


def _series_column(series: Any) -> Column:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return to_array(series.to_numpy())
    from .tables.writing import column_values

    return column_values(series)


def as_list(column: Column) -> list[Any]:
    values: list[Any] = column if isinstance(column, list) else column.tolist()
    return values


T = TypeVar("T")


class _lazy(Generic[T]):
    """`cached_property` without the lock that, before Python 3.12, every instance shares."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Results:
    """What `match_rows` gave. Each view is made once for a whole batch, and only if a request needs it."""

    def __init__(self, result: Any) -> None:
        self.result = result
        self.is_table = not isinstance(result, list | np.ndarray | dict)
        self.is_named = isinstance(result, dict) or (self.is_table and result.ndim == 2)
        self._selections: dict[tuple[str, ...], Results] = {}

    @_lazy
    def columns(self) -> dict[str, Column]:
        result = self.result
        if not self.is_table:
            return result if self.is_named else {SOLE_OUTPUT: result}
        if not self.is_named:
            return {SOLE_OUTPUT: _series_column(result)}
        return {
            name: _series_column(column)
            for name, (_, column) in zip(self._names, result.items(), strict=True)
        }

    @_lazy
    def _names(self) -> list[str]:
        if not self.is_table or not self.is_named:
            return list(self.columns)
        from .tables.writing import records

        return list(records(self.result.iloc[:1])[0])  # Spelt as in every other form of the table.

    @_lazy
    def values(self) -> list[Any]:
        """One value a row, an object if the outputs are named. It may hold the model's own objects."""
        if not self.is_named:
            return as_list(self.columns[SOLE_OUTPUT] if self.is_table else self.result)
        if self.is_table:
            from .tables.writing import records

            return records(self.result)
        return zip_rows(self.result)

    @_lazy
    def entry_types(self) -> set[type]:
        """The types directly in the result's lists."""
        if type(self.result) is list:
            return set(map(type, self.result))
        if self.is_table and self.is_named:
            dtypes = enumerate(self.result.dtypes.tolist())
            loose = [at for at, dtype in dtypes if isinstance(dtype, np.dtype) and dtype.hasobject]
            return {type(cell) for at in loose for cell in self.result.iloc[:, at].tolist()}
        lists = [column for column in self.columns.values() if isinstance(column, list)]
        return {kind for column in lists for kind in set(map(type, column))}

    @_lazy
    def failures(self) -> dict[int, BaseException]:
        """The exceptions that the model put in the place of rows."""
        if not any(issubclass(kind, BaseException) for kind in self.entry_types - _ORDINARY):
            return {}
        lists = [column for column in self.columns.values() if isinstance(column, list)]
        return {
            row: entry
            for column in reversed(lists)
            for row, entry in enumerate(column)
            if isinstance(entry, BaseException)
        }

    def select(self, names: tuple[str, ...]) -> Results:
        if names not in self._selections:
            for name in names:
                if name not in self._names:
                    known = ", ".join(map(repr, self._names))
                    raise BadInput(f"there is no output {name!r:.80}; this model has {known}")
            chosen = self.result
            if self.is_named and self.is_table:
                chosen = chosen.iloc[:, [self._names.index(name) for name in dict.fromkeys(names)]]
            elif self.is_named:
                chosen = {name: chosen[name] for name in names}
            self._selections[names] = Results(chosen)
        return self._selections[names]


def zip_rows(columns: Mapping[str, Column]) -> list[dict[str, Any]]:
    rows = zip(*map(as_list, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
