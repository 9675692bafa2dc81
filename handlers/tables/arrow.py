"""Arrow IPC and Parquet, through the optional pyarrow."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import memory
from ..contract import InputLimits
from ..errors import BadInput, MissingExtra, NotAcceptable
from ..media_types import ARROW_FILE, ARROW_STREAM
from .arrow_sizes import ipc_inflated_bytes, parquet_pages
from .layout import STEP, check_growth, check_size, shown
from .names import places
from .orients import Table
from .times import Instants
from .zones import known_zone

if TYPE_CHECKING:
    import pandas as pd

_PARQUET_MAGIC, _FILE_MAGIC, _STREAM_MAGIC = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError as error:
        raise MissingExtra("Arrow or Parquet", "arrow") from error
    return pyarrow


def is_arrow(body: bytes) -> bool:
    return body.startswith((_FILE_MAGIC, _STREAM_MAGIC)) or body[:4] == body[-4:] == _PARQUET_MAGIC


def read_table(body: bytes, declared: Sequence[str] | None, limits: InputLimits) -> Table:
    """An Arrow stream, an Arrow file or a Parquet file, told apart by content."""
    pa = import_pyarrow()
    try:
        table = (_read_parquet if body.startswith(_PARQUET_MAGIC) else _read_ipc)(pa, body, limits)
        table.validate(full=True)
        check_size(table.num_rows, table.num_columns, limits)
        check_growth(sum(_size(pa, chunk) for column in table.columns for chunk in column.chunks), limits)
        names = table.column_names
        labelled = [name for name in _index_columns(table) if name in names and name not in (declared or ())]
        if declared is None or len(names) == 1:
            kept = [place for place, name in enumerate(names) if name not in labelled]
        else:
            kept = places(declared, names)
        columns = [_source(pa, table.column(place), names[place]) for place in kept]
        index = _values(table.column(labelled[0])) if len(labelled) == 1 else None
    except BadInput:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, LookupError, struct.error) as error:
        raise BadInput(f"the body is not a valid Arrow or Parquet table: {str(error)[:200]}") from None
    return Table([names[place] for place in kept], columns, table.num_rows, index)


def _read_ipc(pa: Any, body: bytes, limits: InputLimits) -> Any:
    # A file holds a whole stream. Reading that, and not the footer, reads only what was measured.
    stream = pa.py_buffer(body).slice(len(_FILE_MAGIC) if body.startswith(_FILE_MAGIC) else 0)
    messages = pa.ipc.MessageReader.open_stream(stream)
    check_growth(sum(ipc_inflated_bytes(message) for message in messages), limits)
    return pa.ipc.open_stream(stream).read_all()


def _read_parquet(pa: Any, body: bytes, limits: InputLimits) -> Any:
    metadata = pa.parquet.read_metadata(pa.BufferReader(body))
    check_size(metadata.num_rows, metadata.num_columns, limits)
    leaves = [metadata.schema.column(place) for place in range(metadata.num_columns)]
    nbytes = cells = largest = 0
    delta_columns = set()
    for page in parquet_pages(body):
        nbytes += max(page.nbytes, page.values * max(leaves[page.column].length, 8))
        cells, largest = cells + page.values, max(largest, page.nbytes)
        check_size(cells, 1, limits)
        check_growth(nbytes, limits)
        if page.is_delta:
            delta_columns.add(page.column)
    # As a dictionary, a long text that a million rows repeat is held once.
    texts = [
        leaf.path
        for place, leaf in enumerate(leaves)
        if leaf.physical_type == "BYTE_ARRAY" and place not in delta_columns
    ]
    file = pa.parquet.ParquetFile(pa.BufferReader(body), metadata=metadata, read_dictionary=texts)
    if not delta_columns:
        return file.read(use_threads=False)
    # Each such text can repeat the one before it, and be as long as its page: so read a few at a time.
    batches, nbytes = [], 0
    rows = min(STEP, 1 + limits.max_inflated_bytes // (1 + largest * len(delta_columns)))
    for batch in file.iter_batches(rows, use_threads=False):
        batches.append(batch)
        nbytes += sum(_size(pa, array) for array in batch.columns)
        check_growth(nbytes, limits)
    return pa.Table.from_batches(batches, file.schema_arrow)


def _size(pa: Any, array: Any) -> int:
    """Bytes once every row holds its own values."""
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        try:
            lengths = pa.compute.binary_length(array.dictionary).take(array.indices)
        except pa.ArrowNotImplementedError:
            return len(array) * (8 if types.is_primitive(kind.value_type) else _size(pa, array.dictionary))
        return 8 * len(array) + int(pa.compute.sum(lengths).as_py() or 0)
    if types.is_struct(kind):
        return 8 * len(array) + sum(_size(pa, field) for field in array.flatten())
    if (
        types.is_list(kind)
        or types.is_large_list(kind)
        or types.is_fixed_size_list(kind)
        or types.is_map(kind)
    ):
        return 8 * len(array) + _size(pa, array.values)
    if types.is_string_view(kind) or types.is_binary_view(kind):  # Each view starts with its length.
        views = np.frombuffer(array.buffers()[1] or b"", np.uint32, 4 * (array.offset + len(array)))
        return 8 * len(array) + int(views[::4].sum(dtype=np.int64))
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
        raise BadInput(f"the Arrow type {shown(str(kind))} is not supported; cast it to a plain type")
    return max(int(array.nbytes), 8 * len(array))


def _index_columns(table: Any) -> list[Any]:
    """The columns in which pandas saved its index."""
    saved = json.loads((table.schema.metadata or {}).get(b"pandas", b"{}"))
    found = saved.get("index_columns") if isinstance(saved, dict) else None
    return found if isinstance(found, list) else []


def _source(pa: Any, column: Any, name: str) -> Any:
    kind, types = column.type, pa.types
    if types.is_timestamp(kind):
        times = column.cast(pa.timestamp(kind.unit)).to_numpy()
        return Instants(times, kind.tz if known_zone(kind.tz) else "UTC") if kind.tz else times
    if types.is_floating(kind) or (
        not column.null_count and (types.is_integer(kind) or types.is_boolean(kind))
    ):
        return column.to_numpy()
    return _values(column)


def _values(column: Any) -> list[Any]:
    memory.reserve(len(column) * memory.TEXT_BYTES)
    values: list[Any] = []
    for chunk in column.chunks:
        for start in range(0, len(chunk), STEP // 4):
            piece = chunk.slice(start, STEP // 4)
            values += (piece.dictionary_decode() if hasattr(piece, "dictionary") else piece).to_pylist()
    return values


def write_arrow(frame: pd.DataFrame, media_type: str) -> bytes:
    pa = import_pyarrow()
    sink = pa.BufferOutputStream()
    try:
        # One chunk, so that the bytes are the same however many pieces the rows came in.
        table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1).combine_chunks()
        if media_type in (ARROW_STREAM, ARROW_FILE):
            new_writer = pa.ipc.new_stream if media_type == ARROW_STREAM else pa.ipc.new_file
            with new_writer(sink, table.schema) as writer:
                writer.write_table(table)
        else:
            pa.parquet.write_table(table, sink)
    except (pa.ArrowException, OverflowError) as error:
        raise NotAcceptable(f"the result cannot be written as {media_type}: {error}") from error
    return bytes(sink.getvalue())
