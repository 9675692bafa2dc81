"""Tensors, .npy, Arrow and Parquet."""

import io
import random
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.media_types import ARROW_FILE, ARROW_STREAM, NPY, PARQUET
from carpool.handlers.tables.writing import encode_table
from tests.handlers.tables.support import Handler, assert_same, column

FRAME = pd.DataFrame(
    {
        "id": pd.array([2**63 - 1, None], "Int64"),
        "x": np.float32([0.1, np.nan]),
        "text": ["02134", None],
        "when": np.array(["2024-01-31T09:30:00.123456789", "NaT"], "datetime64[ns]"),
        "day": [date(2024, 1, 31), None],
        "price": [Decimal("1.10"), None],
        "ok": [True, False],
    }
).assign(zoned=lambda frame: frame["when"].dt.tz_localize("Europe/Oslo"))


@pytest.fixture
def pa():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


def test_a_tensor_for_each_column():
    handler = Handler()
    tensors = {"n": np.int32([[1], [2]]), "text": np.array([b"x", "é".encode()], object)}
    expected = pd.DataFrame({"n": np.int32([1, 2]), "text": ["x", "é"]})
    assert_same(handler.join(handler.decoder.from_tensors(tensors)), expected)
    with pytest.raises(BadInput, match="column 'b' has 1 values"):
        handler.decoder.from_tensors({"a": np.zeros(2), "b": np.zeros(1)})


def test_one_tensor_against_declared_columns():
    handler = Handler({"a": float, "b": int})
    decoded = handler.decoder.from_tensors({"input": np.float32([[1.5, 2]])})
    assert_same(handler.join(decoded), pd.DataFrame({"a": [1.5], "b": [2]}))
    for tensors, message in [
        ({"input": np.zeros((1, 3))}, "expected 2"),
        ({"input": np.zeros(2)}, "expected 2"),
        ({"input": np.array([[1, 2.5]])}, "whole number"),
        ({"a": np.zeros(2)}, "'b' is missing"),
    ]:
        with pytest.raises(BadInput, match=message):
            handler.decoder.from_tensors(tensors)


def test_npy():
    def saved(array):
        stream = io.BytesIO()
        np.save(stream, array)
        return stream.getvalue()

    expected = pd.DataFrame({"a": [1.0], "b": [2.0]})
    assert_same(Handler(["a", "b"]).read(saved(np.array([[1, 2]], ">f8")), NPY), expected)
    assert_same(Handler().read(saved(expected.to_records(index=False)), ""), expected)
    with pytest.raises(BadInput, match="cannot carry"):
        Handler().read(saved(np.zeros((1, 2), complex)), NPY)


@pytest.mark.parametrize("media_type", [ARROW_STREAM, ARROW_FILE, PARQUET])
def test_round_trip(pa, media_type):
    body = encode_table(FRAME, media_type)
    assert_same(Handler().read(body, media_type), FRAME)
    assert_same(Handler(["text", "id"]).read(body, "application/octet-stream"), FRAME[["text", "id"]])


def test_a_saved_index_becomes_the_labels(pa):
    handler = Handler()
    decoded = handler.decode(pd.DataFrame({"a": [[1], [2, 3]]}, index=["p", "q"]).to_parquet(), PARQUET)
    assert handler.joiner.labels(decoded.data) == ["p", "q"]
    assert column(handler.join(decoded)) == [[1], [2, 3]]


def test_bodies_are_measured_before_they_are_inflated(pa, monkeypatch):
    table = pa.table({"a": ["x" * (2 << 20)]})
    stream, parquet = pa.BufferOutputStream(), pa.BufferOutputStream()
    with pa.ipc.new_stream(
        stream, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write_table(table)
    pa.parquet.write_table(table, parquet, compression="zstd")
    bodies = [bytes(stream.getvalue()), bytes(parquet.getvalue())]
    assert [len(column(Handler().read(body, PARQUET))[0]) for body in bodies] == [2 << 20] * 2
    monkeypatch.setattr(pa.ipc, "open_stream", None)
    monkeypatch.setattr(pa.parquet.ParquetFile, "read", None)
    for body in bodies:
        with pytest.raises(TooLarge, match="max_inflated_bytes"):
            Handler(max_inflated_bytes=1 << 20).decode(body, PARQUET)


def test_a_repeated_text_counts_each_time(pa):
    body = pd.DataFrame({"a": pd.Categorical(["x" * 10_000] * 1000)}).to_parquet()
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        Handler(max_inflated_bytes=1 << 20).decode(body, PARQUET)


@pytest.mark.parametrize("media_type", [ARROW_STREAM, PARQUET])
def test_a_damaged_body_is_read_or_refused(pa, media_type):
    rng, handler, whole, refused = random.Random(0), Handler(), encode_table(FRAME, media_type), 0
    for _ in range(150):
        body = bytearray(whole if rng.random() < 0.8 else whole[: rng.randrange(1, len(whole))])
        body[rng.randrange(len(body))] = rng.randrange(256)
        try:
            handler.read(bytes(body), media_type)
        except BadInput:
            refused += 1
    assert refused > 20


def test_delta_encoded_text_is_read_and_bounded(pa):
    table, sink = pa.table({"a": ["x" * 10_000] * 1000}), pa.BufferOutputStream()
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "data_page_version": "2.0"}
    pa.parquet.write_table(table, sink, **options)
    assert Handler().decode(bytes(sink.getvalue()), PARQUET).rows == 1000
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        Handler(max_inflated_bytes=1 << 20).decode(bytes(sink.getvalue()), PARQUET)
