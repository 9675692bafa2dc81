"""Writes blocks of rows in one format. A column is a list, or an array of NumPy's, pandas' or Arrow's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from carpool.handlers import jsonio, media_types
from carpool.handlers.results import zip_rows
from carpool.handlers.tables.arrow import import_pyarrow
from carpool.handlers.tables.writing import column_values, encode_table

Key = tuple[int, str]
Columns = dict[Key, Any]
Blocks = Iterable[tuple[int, Columns]]  # Each with its number of rows. One may lack any column.

_ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 64 << 20


class Writer(ABC):
    is_flat = True

    def prepare(self, columns: Columns) -> Columns:
        """Sees every block before `write` does, and returns it fit to be pickled."""
        return {key: _values(column) for key, column in columns.items()}

    @abstractmethod
    def write(self, file: BinaryIO, names: dict[Key, str], blocks: Blocks) -> None: ...


class JsonLinesWriter(Writer):
    is_flat = False

    def write(self, file: BinaryIO, names: dict[Key, str], blocks: Blocks) -> None:
        for rows, columns in blocks:
            named = {name: columns.get(key, [None] * rows) for key, name in names.items()}
            file.writelines(jsonio.dumps(row) + b"\n" for row in zip_rows(named))


class CsvWriter(Writer):
    def write(self, file: BinaryIO, names: dict[Key, str], blocks: Blocks) -> None:
        import pandas as pd

        header = encode_table(pd.DataFrame(columns=list(names.values())), media_types.CSV)
        file.write(header)
        for rows, columns in blocks:
            table = {}
            for key, name in names.items():
                column = columns.get(key, [None] * rows)
                is_flat = isinstance(column, np.ndarray) and column.ndim == 1
                table[name] = column if is_flat else pd.Series(list(column), dtype=object)
            file.write(encode_table(pd.DataFrame(table), media_types.CSV)[len(header) :])


class ParquetWriter(Writer):
    def __init__(self) -> None:
        self._pa = import_pyarrow()
        self._types: dict[Key, set[Any]] = defaultdict(set)

    def prepare(self, columns: Columns) -> Columns:
        arrays = {key: self._array(column) for key, column in columns.items()}
        for key, array in arrays.items():
            self._types[key].add(array.type)
        return arrays

    def write(self, file: BinaryIO, names: dict[Key, str], blocks: Blocks) -> None:
        pa = self._pa
        types = {key: self._common_type(self._types[key]) for key in names}
        schema = pa.schema([(name, types[key]) for key, name in names.items()])
        group: list[Any] = []
        group_rows = group_bytes = 0
        # Scores seldom repeat, and trying a dictionary for them takes longer than writing them.
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        with pa.parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
            for rows, columns in blocks:
                arrays = [self._as_type(columns.get(key), rows, types[key]) for key in names]
                group.append(pa.record_batch(arrays, schema=schema))
                group_rows, group_bytes = group_rows + rows, group_bytes + group[-1].nbytes
                if group_rows >= _ROW_GROUP_ROWS or group_bytes >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, group_rows, group_bytes = [], 0, 0
            writer.write_table(pa.Table.from_batches(group, schema))

    def _array(self, column: Any) -> Any:
        pa = self._pa
        if isinstance(column, pa.Array):
            return pa.concat_arrays([column])  # A slice would be pickled with all that it was cut from.
        if isinstance(column, np.ndarray) and column.ndim > 1:
            column = column.tolist()
        for as_type in (None, pa.uint64()):
            try:
                array = pa.array(column, as_type)
            except OverflowError:
                continue
            except pa.ArrowException:
                break
            if "struct<>" not in str(array.type):  # Parquet has no such type.
                return array
        return pa.array(map(_text, column), pa.string())

    def _common_type(self, types: set[Any]) -> Any:
        """Text, where values differ in kind or there are none."""
        pa = self._pa
        if types - {pa.null()} == {pa.int64(), pa.uint64()}:
            return pa.decimal128(20)
        schemas = [pa.schema([("column", one)]) for one in sorted(types | {pa.null()}, key=str)]
        try:
            common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            return pa.string()
        return pa.string() if common == pa.null() else common

    def _as_type(self, array: Any, rows: int, wanted: Any) -> Any:
        pa = self._pa
        if array is None or array.type == pa.null():
            return pa.nulls(rows, wanted)
        if array.type == wanted:
            return array
        if wanted == pa.string():
            return pa.array(map(_text, _values(array)), wanted)
        return pa.array(array.to_pylist(), wanted) if wanted.num_fields else array.cast(wanted, safe=False)


def _values(column: Any) -> Any:
    """A list of JSON's values, or an array of numbers."""
    if isinstance(column, np.ndarray):
        return column
    import pandas as pd

    if hasattr(column, "to_pylist"):
        column = column.to_pylist()
    return column_values(pd.Series(column, dtype=object))


def _text(value: Any) -> str | None:
    return value if value is None or type(value) is str else jsonio.dumps(value).decode()
