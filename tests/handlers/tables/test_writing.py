import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from carpool.handlers.errors import BadResult, NotAcceptable
from carpool.handlers.tables.writing import encode_table, frame_to_json_value, records


@pytest.mark.parametrize("orient", ["records", "split", "columns", "index", "values"])
def test_orients_are_those_of_pandas_with_the_callers_index(orient):
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]})
    expected = json.loads(frame.set_axis([7, "q"]).to_json(orient=orient))
    assert frame_to_json_value(frame, orient, [7, "q"]) == expected


def test_a_series():
    series = pd.Series([1.5, None], index=[8, 9], name="p")
    assert frame_to_json_value(series, "records", None) == [1.5, None]
    assert frame_to_json_value(series, "index", ["a", "b"]) == {"a": 1.5, "b": None}
    assert frame_to_json_value(series, "split", None) == {"name": "p", "index": [0, 1], "data": [1.5, None]}


def test_records_are_exact_and_plain():
    frame = pd.DataFrame(
        {
            "id": [2**63 - 1, 1],
            "x": [0.1 + 0.2, np.nan],
            "gap": pd.array([2**53 + 1, None], "Int64"),
            "when": pd.to_datetime(["2024-01-31 09:30:00.123456789", None]),
            "price": [Decimal("1.10"), None],
            "label": pd.Categorical([2**53 + 1, None]),
            7: [np.array([1, 2]), np.int8(3)],
        }
    )
    first = [2**63 - 1, 0.1 + 0.2, 2**53 + 1, "2024-01-31T09:30:00.123456789", "1.10", 2**53 + 1, [1, 2]]
    rows = [first, [1, None, None, None, None, None, 3]]
    assert repr(records(frame)) == repr([dict(zip(map(str, frame), row, strict=True)) for row in rows])


def test_a_repeated_key_never_hides_values():
    with pytest.raises(NotAcceptable, match="appears twice"):
        frame_to_json_value(pd.DataFrame({"a": [1, 2]}), "index", [1, "1"])
    with pytest.raises(BadResult, match="appears twice"):
        records(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    frame = pd.DataFrame(
        {"=h": ["=1+1", " @x", "-5", 'a,"b"', None], "n": [-1.5, 1e-12, 0.1 + 0.2, 2, np.nan]}
    )
    lines = ["'=h,n", "'=1+1,-1.5", "' @x,1e-12", "-5,0.30000000000000004", '"a,""b""",2.0', ",", ""]
    assert encode_table(frame, "text/csv").decode().split("\r\n") == lines
    assert encode_table(pd.Series([None, "x"]), "text/tab-separated-values") == b'output\r\n""\r\nx\r\n'
