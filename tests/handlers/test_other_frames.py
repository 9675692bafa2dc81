"""Polars and Arrow frames, and results whose names or rows could be misread."""

import json
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from carpool import Columns
from carpool.handlers.errors import BadInput, BadResult
from carpool.handlers.forms import ReplyForm
from tests.handlers.harness import Served

BIG = 2**60 + 1
ROWS = [{"id": BIG, "tag": "a", "box": {"n": BIG}}, {"id": None, "tag": None, "box": {"n": None}}]


def answer(model, rows=2):
    served = Served(model, items=list)
    return json.loads(served.run(served.read(list(range(rows)), many=True))[0])


@pytest.mark.parametrize(
    "result",
    [
        (["a", "b"], np.array([0.1, 0.2])),
        (("a", "b"), (0.1, 0.2)),
        (pd.Series(["a", "b"]), pl.Series([0.1, 0.2])),
        (np.ones((2, 5)), None),
        (np.ones((1, 5)),),
        ([1, 2, 3],) * 3,
    ],
)
def test_a_tuple_of_outputs_is_never_taken_for_rows(result):
    with pytest.raises(BadResult, match="may be rows or outputs"):
        answer(lambda _: result, len(result))


def test_a_tuple_that_can_only_be_rows_is_taken():
    assert answer(lambda _: ("a", "b")) == ["a", "b"]
    assert answer(lambda _: ([1, 2], [3])) == [[1, 2], [3]]
    assert answer(lambda _: {"box": ((1, 2), (3, 4))}) == [{"box": [1, 2]}, {"box": [3, 4]}]


@pytest.mark.parametrize(
    "build",
    [
        pl.DataFrame,
        pl.LazyFrame,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pl.Series,
        pa.array,
        lambda rows: pl.DataFrame(rows).to_dict(),
        lambda rows: pl.DataFrame(rows).cast({"tag": pl.Categorical}),
    ],
)
def test_a_result_keeps_its_names_and_digits(build):
    assert answer(lambda _: build(ROWS)) == ROWS


def test_one_rows_result_keeps_its_labels_in_every_form():
    served = Served(lambda items: [pd.Series({"cat": 0.25, "dog": 0.75}) for _ in items], items=list)
    request = served.read([1, 2], many=True)
    for accept, expected in (("", b'[{"cat":0.25,"dog":0.75},'), ("text/csv", b"cat,dog\r\n0.25,0.75")):
        form = ReplyForm(accept=accept)
        for reply in (served.run(request, forms=[form])[0], served.run_in_pieces(request, 1, form)):
            assert getattr(reply, "body", reply).startswith(expected)
    others = [pd.Series([1, 2]), pd.Series([1, 2], [3, 7]), pl.DataFrame({"a": [1]})]
    assert answer(lambda _: others, 3) == [[1, 2], {"3": 1, "7": 2}, [{"a": 1}]]


@pytest.mark.parametrize("kind", [pl.DataFrame, pl.LazyFrame, pa.Table, pa.RecordBatch])
def test_a_model_takes_the_frame_that_it_names(kind):
    served = Served(rows=kind)
    requests = [served.read(ROWS), served.read(ROWS[::-1])]
    assert type(served.seen(requests[0])) is kind
    assert [json.loads(reply) for reply in served.run(*requests)] == [ROWS, ROWS[::-1]]


def test_polars_types_come_from_the_declaration_whatever_the_values():
    declared = {"s": pl.String, "f": pl.Float32, "d": date, "t": datetime, "c": ["lo", "hi"], "k": [1, 2]}
    served = Served(rows=Annotated[pl.DataFrame, Columns(declared)])
    full = served.read(b"s,f,d,t,c,k\n02134,1,2024-01-31,2024-01-31 09:30,hi,2\n", "text/csv")
    for request in (full, served.read(dict.fromkeys(declared))):
        dtypes = [pl.String, pl.Float32, pl.Date, pl.Datetime("us"), pl.Enum(["lo", "hi"]), pl.Int64]
        assert served.seen(request).dtypes == dtypes
    assert served.seen(full).row(0) == ("02134", 1, date(2024, 1, 31), datetime(2024, 1, 31, 9, 30), "hi", 2)


def test_a_neighbour_cannot_change_a_structs_fields_or_a_decimals_scale():
    served = Served(rows=Annotated[pl.DataFrame, Columns({"a": object, "b": Decimal})])
    rows = [{"a": {"x": 1}, "b": "1.5"}, {"a": {"y": 1}, "b": "1.5"}, {"a": {"x": 1}, "b": "1.25"}]
    assert len({served.read(row).key for row in rows}) == 3
    assert served.seen(served.read(rows[2])).row(0) == ({"x": 1}, Decimal("1.25"))
    with pytest.raises(BadInput, match="column 'a' needs values of one type"):
        served.read([{"a": 1, "b": 1}, {"a": "x", "b": 1}])


def test_a_polars_series_goes_in_and_out():
    served = Served(lambda values: values * 2, values=pl.Series)
    assert served.run(served.read([1, 2]), served.read([3])) == [b"[2,4]", b"[6]"]


def test_sorted_polars_rows_go_to_no_other_caller():
    served = Served(lambda rows: rows.sort("a"), rows=pl.DataFrame)
    with pytest.raises(BadResult, match="another order"):
        served.run(served.read({"a": 2}), served.read({"a": 1}))
