import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import msgspec
import numpy as np
import pandas as pd
import pytest

from carpool.handlers.contract import BodyHints
from carpool.handlers.errors import BadInput, TooLarge, UnsupportedMedia
from carpool.handlers.tables import kind
from carpool.handlers.tables.schema import Columns
from tests.handlers.tables.support import Handler, assert_same, column

FRAME = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
Colour = Enum("Colour", {"RED": "red", "BLUE": "blue"})


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("orient", ["records", "split", "columns", "index", "values"])
def test_every_orient_that_pandas_writes(orient, given):
    handler = Handler({"a": int, "b": str})
    body = FRAME.set_axis(["p", "q"]).to_json(orient=orient).encode()
    decoded = handler.decode(body, orient=orient if given else None)
    assert_same(handler.join(decoded), FRAME)
    assert not decoded.single
    assert handler.joiner.labels(decoded.data) == (None if orient in ("records", "values") else ["p", "q"])


def test_an_object_of_scalars_is_one_row_whatever_the_orient():
    for orient in (None, "split", "index"):
        assert Handler().decode({"a": 1, "b": None}, orient=orient).single
    assert not Handler().decode([{"a": 1}]).single


def test_columns_are_aligned_by_label_and_labels_are_cut_with_rows():
    handler = Handler()
    decoded = handler.decode({"a": {"p": 1, "q": 2}, "b": {"q": "y", "p": "x"}})
    assert_same(handler.join(decoded), FRAME)
    assert handler.joiner.labels(handler.decoder.cut(decoded.data, 1, 2)) == ["q"]


@pytest.mark.parametrize(
    ("declared", "values", "dtype", "expected"),
    [
        (None, [2**63 - 1, None], "Int64", None),
        (None, [2**64 - 1, 0], "uint64", None),
        (None, [2**64 - 1, None], "UInt64", None),
        (None, [2**70, 1], "object", None),
        (None, [2**53 + 1, 0.5], "object", None),
        (None, [0.1 + 0.2, 5e-324, None], "float64", None),
        (None, [True, None], "boolean", None),
        (None, [1, "1", True], "object", None),
        (float, [1, None, "2.5"], "float64", [1.0, None, 2.5]),
        (int, [12.0, "9007199254740993"], "int64", [12, 2**53 + 1]),
        (int | None, [2**53 + 1, None], "Int64", None),
        (np.int8, [-128], "int8", None),
        (bool, [True, 0, "YES"], "bool", [True, False, True]),
        (Decimal, ["1.10", 3, None], "object", ["1.10", "3", None]),
        (date, ["31/01/2024", "01/02/2024"], "object", ["2024-01-31", "2024-02-01"]),
        (date, ["Jan 31, 2024", "2024-01-31T00:00:00"], "object", ["2024-01-31"] * 2),
        (datetime, ["2024-01-31T09:30+02:00", None], "datetime64[us]", ["2024-01-31T07:30:00", None]),
        (datetime, ["1/31/2024 12:05 AM"], "datetime64[us]", ["2024-01-31T00:05:00"]),
        (datetime, ["2024-01-31 09:30:00"] * 20, "datetime64[us]", ["2024-01-31T09:30:00"] * 20),
        ("datetime64[ns]", ["2024-01-31T09:30:00.123456789"], "datetime64[ns]", None),
        (
            "datetime64[s, Asia/Tokyo]",
            ["2024-01-31"],
            "datetime64[s, Asia/Tokyo]",
            ["2024-01-31T00:00:00+09:00"],
        ),
        (Literal["b", "a"], ["a", None], "category", None),
        (Colour, ["blue"], "category", None),
        ([1, 2], ["2", 1], "category", [2, 1]),
    ],
)
def test_values_are_exact(declared, values, dtype, expected):
    frame = Handler({"a": declared}).read({"a": values})
    assert str(frame["a"].dtype) == dtype
    assert repr(column(frame)) == repr(expected or values)


def test_text_stays_text():
    values = ["02134", "NA", "null", "", " x ", "2024-01-31", None]
    assert column(Handler().read({"a": values})) == values


def test_a_decimal_keeps_the_digits_of_a_json_number():
    handler = Handler({"a": Decimal, "b": float})
    row = b'{"b": 0.1, "a": 12345678901234567890.10}'
    for frame in (handler.read(row), handler.read(row + b"\n", "application/x-ndjson")):
        assert repr(frame.iloc[0].tolist()[0]) == "Decimal('12345678901234567890.10')"
        assert frame["b"].tolist() == [0.1]


@pytest.mark.parametrize(
    ("columns", "body", "message"),
    [
        (["b", "a"], {"b": 1}, "column 'a' is missing"),
        (["a"], [{"a": 1}, {"c": 1}], "row 2: column 'a' is missing"),
        (["ab"], {"AB": 1, "Ab": 2}, "appears twice"),
        (["a", "b"], [[1, 2, 3]], "expected 2: 'a', 'b'"),
        ({"a": int}, {"a": [1, 1.5]}, "row 2, column 'a': 1.5 is not a whole number"),
        ({"a": int}, {"a": None}, "missing value is not allowed"),
        ({"a": int}, {"a": 2**63}, "outside the range of int64"),
        ({"a": int}, {"a": 1e17}, "lost digits"),
        ({"a": int}, {"a": True}, "not a number"),
        ({"a": float}, {"a": 10**400}, "too large"),
        ({"a": float}, {"a": "1,234"}, "ambiguous"),
        ({"a": "float32"}, {"a": 1e39}, "too large for float32"),
        ({"a": str}, {"a": 2134}, "put it in quotes"),
        ({"a": bool}, {"a": 2}, "not true or false"),
        ({"a": ["x", "y"]}, {"a": "z"}, "not one of 'x', 'y'"),
        ({"a": date}, {"a": "01/02/2024"}, "ambiguous"),
        ({"a": date}, {"a": ["13/02/2024", "02/13/2024"]}, "both day-first and month-first"),
        ({"a": date}, {"a": "2023-02-29"}, "not a real date"),
        ({"a": date}, {"a": "2023-02-01 10:00"}, "time of day"),
        ({"a": datetime}, {"a": 1706693400}, "days, seconds or milliseconds"),
        ({"a": "datetime64[us, Europe/Oslo]"}, {"a": "2024-10-27 02:30"}, "clocks change"),
        (None, [], "no rows"),
        (None, {"a": []}, "no rows"),
        (None, {}, "no columns"),
        (None, 5, "expected a table"),
        (None, [[1, 2], [3]], "row 2 has 1 values"),
        (None, [{"a": 1}, [1]], "row 2 is a list"),
        (None, {"a": [1, 2], "b": [1]}, "column 'b' has 1 values"),
        (None, {"columns": ["a", "a"], "data": [[1, 2]]}, "appears twice"),
        (None, {"columns": ["a"], "index": [1, 2], "data": [[1]]}, "a label for each"),
    ],
)
def test_bad_input_names_its_cause(columns, body, message):
    with pytest.raises(BadInput, match=message):
        Handler(columns).decode(body)


def test_a_body_must_have_the_orient_that_was_named():
    with pytest.raises(BadInput, match="orient is 'split'"):
        Handler().decode([{"a": 1}], orient="split")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b'\xef\xbb\xbf{"a": [1, 2], "b": ["x", "y"]}', "application/json"),
        ('{"a": [1, 2], "b": ["x", "y"]}'.encode("utf-16"), "text/plain"),
        (b' {"a": [1, 2], "b": ["x", "y"]}', "application/x-www-form-urlencoded"),
        (b'{"a": 1, "b": "x"}\r\n\r\n{"a": 2, "b": "y"}', "application/jsonl"),
        (msgspec.msgpack.encode({"a": [1, 2], "b": ["x", "y"]}), "application/msgpack"),
    ],
)
def test_other_spellings_of_json(body, content_type):
    assert_same(Handler().read(body, content_type), FRAME)


def test_a_body_of_no_known_type_is_refused():
    with pytest.raises(UnsupportedMedia, match="text/csv"):
        Handler().decode(b"", "image/png")
    with pytest.raises(BadInput, match=r"invalid JSON.*--data-binary"):
        Handler().decode(b"a,b1,2", "application/x-www-form-urlencoded")


def test_limits():
    for body in ({"a": 1, "b": 2, "c": 3, "d": 4}, [{"a": 1, "b": 2}] * 2, [[1, 2]] * 2):
        with pytest.raises(TooLarge, match="max_tensor_elements"):
            Handler(max_tensor_elements=3).decode(body)
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        Handler().decode([{str(number): 1} for number in range(9000)])


def test_pandas_objects_are_taken_as_they_are():
    frame = FRAME.assign(
        c=pd.array([2**60 + 1, None], "Int64"),
        d=pd.to_datetime(["2024-01-31 09:30", None]).tz_localize("Europe/Oslo"),
        e=np.float32([0.1, 2]),
    )
    handler = Handler()
    assert_same(handler.join(handler.decoder.from_value(frame, BodyHints())), frame)


def test_series():
    handler = Handler(base=pd.Series)
    labelled = handler.decode({"p": 1, "q": 2})
    split = handler.decode({"name": None, "index": [7], "data": [3]})
    joined = handler.join(labelled, split, handler.decode([4]), handler.decode("n\n5", "text/csv"))
    pd.testing.assert_series_equal(joined, pd.Series([1, 2, 3, 4, 5]))
    assert [handler.joiner.labels(one.data) for one in (labelled, split)] == [["p", "q"], [7]]
    assert handler.decode(["ab", "abcd"]).length == 4
    assert handler.decode(b"5", "").single
    with pytest.raises(BadInput, match="one column"):
        handler.decode("a,b\n1,2", "text/csv")
    typed = Handler({"price": float}, pd.Series).read([1, None])
    pd.testing.assert_series_equal(typed, pd.Series([1.0, np.nan], name="price"))


def test_the_sample_is_accepted():
    types = [str, int, float, bool, date, datetime, Decimal, bytes, "category", ["x"], "UInt8", None]
    handler = Handler({f"c{place}": declared for place, declared in enumerate(types)})
    assert handler.read(handler.decoder.sample()[1]).shape == (1, len(types))


def test_annotations():
    assert kind.describe("x", list[str]) is None
    for names in (["a", "b"], ["b", "a"]):  # Annotated caches by equality.
        spec = kind.describe("x", Annotated[pd.DataFrame, Columns(names)])
        assert [name for name, _ in spec.columns] == names
    with pytest.raises(TypeError, match="Columns goes on"):
        kind.describe("x", Annotated[list, Columns(["a"])])
    for declared in (complex, "flaot", "datetime64[us, Mars/Olympus]"):
        with pytest.raises(TypeError, match="column 'a'"):
            Columns({"a": declared})


def test_the_front_reads_json_and_short_csv_without_pandas():
    code = """
import sys
from carpool.handlers.contract import *
from carpool.handlers.tables import kind, writing
decoder = kind.decoder(InputSpec("rows", "frame"), InputLimits())
for body in (b'{"a": 1.5}', b'{"a": [1, null]}', b"a,b\\n1,x"):
    decoder.reader(BodyHints())(body)
assert "pandas" not in sys.modules and "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
