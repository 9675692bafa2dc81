"""Tables as pandas, NumPy and the clients of other servers write them."""

import gzip
import io
import pickle

import numpy as np
import pandas as pd
import pytest

from carpool.handlers.errors import BadInput
from tests.handlers.tables.support import Handler, assert_same, column

FRAME = pd.DataFrame({"a": [1.5, 2.5], "b": [3, 4]})
HANDLERS = pytest.mark.parametrize("handler", [Handler(), Handler({"a": float, "b": int})])


@HANDLERS
def test_the_table_orient_carries_the_index(handler):
    decoded = handler.decode(FRAME.set_axis([7, 9]).to_json(orient="table").encode())
    assert_same(handler.join(decoded), FRAME)
    assert handler.joiner.labels(decoded.data) == [7, 9]


@HANDLERS
@pytest.mark.parametrize(
    "body",
    [
        FRAME.to_dict("tight"),
        {"rows": FRAME.to_dict("records")},
        {"data": FRAME.to_dict("records")},
        {"instances": FRAME.to_dict("records")},
        {"inputs": FRAME.to_dict("list")},
        {"dataframe_split": FRAME.to_dict("split")},
    ],
)
def test_a_table_in_an_envelope(handler, body):
    assert_same(handler.read(body), FRAME)


def test_a_column_may_have_an_envelopes_name():
    assert column(Handler().read({"inputs": ["x", "y"]}), "inputs") == ["x", "y"]
    assert column(Handler().read({"data": {"0": [1, 2]}}), "data") == [[1, 2]]
    assert column(Handler().read({"data": [{"a": 1}]}, orient="columns"), "data") == [{"a": 1}]
    assert column(Handler({"data": object}).read({"data": [{"a": 1}]}), "data") == [{"a": 1}]


def test_the_index_orient_is_never_silently_transposed():
    body = FRAME.to_json(orient="index").encode()
    with pytest.raises(BadInput, match="x-orient: index"):
        Handler().read(body)
    assert_same(Handler().read(body, orient="index"), FRAME)


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table"])
@pytest.mark.parametrize("sent", [FRAME[["a"]], FRAME["a"]], ids=["frame", "series"])
def test_a_series_takes_one_column_in_any_orient(sent, orient):
    assert Handler(base=pd.Series).read(sent.to_json(orient=orient).encode()).tolist() == [1.5, 2.5]


def test_milliseconds_are_read_where_no_other_unit_is_likely():
    handler = Handler({"a": pd.Timestamp})
    times = ["2024-01-31T09:30:00.250000", "1975-06-01T00:00:00", "1950-01-01T08:00:00"]
    counts = np.array(times, "datetime64[ms]").astype(np.int64).tolist()
    assert column(handler.read({"a": counts})) == times
    for count in (1706659200, 1728000000, 20240131, 202401310930, 20240131093000, 1706659200000000):
        with pytest.raises(BadInput, match="is a number"):
            handler.read({"a": count})


def test_a_first_row_of_words_and_counts_is_no_header():
    with pytest.raises(BadInput, match="add a header"):
        Handler().csv("alice,30\nbob,40\n")
    assert Handler().csv("land,2010,2020\nPeru,1,2\n").columns.tolist() == ["land", "2010", "2020"]


def test_an_unlabelled_archive_has_an_array_for_each_column():
    archive = io.BytesIO()
    np.savez(archive, **FRAME.to_dict("list"))
    assert_same(Handler().read(archive.getvalue(), ""), FRAME)


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (FRAME.to_json(), "application/json", "inside a JSON string"),
        (gzip.compress(b"a\n1\n", mtime=0), "text/csv", "Content-Encoding: gzip"),
        (pickle.dumps(FRAME), "text/csv", "pickle"),
    ],
    ids=["twice encoded", "gzip", "pickle"],
)
def test_common_slips_are_named(body, content_type, message):
    with pytest.raises(BadInput, match=message):
        Handler().read(body, content_type)
