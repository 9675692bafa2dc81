"""Batched equals alone, and every quick way equals the general one."""

import csv
import io
import random
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from carpool.handlers.errors import BadInput
from carpool.handlers.tables import csv_reading
from tests.handlers.tables.support import Handler, assert_same

POOLS = {
    "int": [0, -7, 12, 2**53 + 1, -(2**63)],
    "small": [0, 1, 12],
    "huge": [2**64 - 1, 2**70, 3],
    "float": [0.1, 12.0, 1.2e-12, 0.1 + 0.2, -1e308],
    "number": [12, 0.5],
    "text": ["NA", "02134", "2024-01-31", 'a,"b"\nc', "null", "é"],
    "bool": [True, False],
    "time": ["2024-01-31T09:30:00.123456", "1999-12-31T23:00:00+02:00"],
    "day": ["2024-01-31", "1 Feb 2023"],
    "anything": [1, 1.5, "web", True, [1, 2], {"k": 1}],
}
SCHEMAS = [
    (None, list(POOLS)),
    (["b", "a", "c"], list(POOLS)),
    ({"b": float, "a": "float32", "c": "uint8"}, ["small"]),
    ({"b": int | None, "a": Decimal, "c": float}, ["int", "small"]),
    ({"b": str, "a": "category", "c": POOLS["text"]}, ["text"]),
    ({"b": datetime, "a": "datetime64[ns, Europe/Oslo]", "c": str}, ["time"]),
    ({"b": date, "a": None, "c": object}, ["day"]),
    ({"b": bool | None, "a": bool, "c": None}, ["bool"]),
]


def random_request(rng, pools):
    names = rng.choice(["abc", "abc", "cab"])
    count = rng.choice([1, 1, 2, 5])
    columns = {
        name: [None if rng.random() < 0.08 else rng.choice(pools[name]) for _ in range(count)]
        for name in names
    }
    lists = [list(row) for row in zip(*columns.values(), strict=True)]
    rows = [dict(zip(names, row, strict=True)) for row in lists]
    labels = [f"r{number}" for number in range(count)]
    text = io.StringIO()
    csv.writer(text).writerows([names, *lists])
    return rng.choice(
        [
            (rows[0], "application/json", "records"),
            (rows, "application/json", None),
            (columns, "application/json", None),
            ({"columns": list(names), "index": labels, "data": lists}, "application/json", None),
            (dict(zip(labels, rows, strict=True)), "application/json", "index"),
            (
                {n: dict(zip(labels, c, strict=True)) for n, c in columns.items()},
                "application/json",
                "columns",
            ),
            ([[row[name] for name in "bac"] for row in rows], "application/json", "values"),
            (text.getvalue(), "text/csv", None),
        ]
    )


@pytest.mark.parametrize(("columns", "kinds"), SCHEMAS)
def test_batched_equals_alone_and_so_do_pieces(columns, kinds):
    rng, handler, shared = random.Random(0), Handler(columns), 0
    for _ in range(4):
        pools = {name: POOLS[rng.choice(kinds)] for name in "abc"}
        batches = {}
        for _ in range(16):
            try:
                decoded = handler.decode(*random_request(rng, pools))
            except BadInput:
                continue
            batches.setdefault(decoded.key, []).append(decoded)
        for batch in batches.values():
            joined, start = handler.join(*batch), 0
            assert joined.index.equals(pd.RangeIndex(sum(one.rows for one in batch)))
            shared += len(batch) - 1
            for one in batch:
                alone = handler.join(one)
                assert_same(joined[start : start + one.rows].reset_index(drop=True), alone)
                start += one.rows
                piece = handler.joiner.join([handler.decoder.cut(one.data, one.rows - 1, one.rows)])
                assert_same(piece, alone[-1:].reset_index(drop=True))
    assert shared >= 5


@pytest.mark.parametrize(
    "columns",
    [
        None,
        ["b", "a"],
        {"b": float, "a": int},
        {"a": "float32", "b": "uint8"},
        {"a": str, "b": bool},
        {"a": int | None, "b": ["NA", "null"]},
        {"a": bool | None, "b": "float16"},
    ],
)
def test_one_row_is_read_alike_by_the_quick_and_the_general_way(columns):
    def outcome(body):
        try:
            decoded = handler.decode(body)
        except BadInput as error:
            return str(error)
        return decoded.key, decoded.data[1], repr(list(decoded.data[2]))

    handler = Handler(columns)
    values = [None, 0, 1, 300, 2**63, 2**70, 1.5, 12.0, 0.1, 1e308, True, "NA", "7"]
    for a in values:
        for b in values:
            general = outcome({"a": [a], "b": [b]})
            assert outcome({"a": a, "b": b}) == general
            assert outcome([{"a": a, "b": b}]) == general


CELLS = [
    ["1", "-20", "0", "300"],
    ["1.5", "0.30000000000000004", "1e-05", "7", "1.05"],
    ["web", "New York", '"a,b;c"', '"say ""hi"" now"', '"two\nlines"', "007", "NA"],
]
ODDITIES = [
    "",
    " ",
    "007",
    "-01",
    "+4912345678",
    "+5",
    "NA",
    "nan",
    "null",
    "inf",
    "1e999",
    "True",
    "12.0",
    "1_0",
]
ODDITIES += [
    "é" * 30,
    '"5"',
    '"05"',
    '" 5"',
    " 5 ",
    "5 ",
    '"1,234"',
    "1.234",
    "9007199254740993",
    "18446744073709551615",
]
ODDITIES += [
    '5" disk',
    '"a"b',
    '" x "',
    " x ",
    '"',
    '""',
    "a\rb",
    "#DIV/0!",
    "1,5",
    ".5",
    "5.",
    "0x10",
    "\0",
    "\n",
]


@pytest.mark.parametrize("seed", range(3))
def test_a_long_csv_is_read_alike_by_pandas_and_cell_by_cell(seed, monkeypatch):
    def outcome(bulk_bytes):
        monkeypatch.setattr(csv_reading, "BULK_BYTES", bulk_bytes)
        try:
            decoded = handler.decode(body, "text/csv")
        except BadInput as error:
            return str(error)
        return decoded.key, repr(handler.join(decoded).to_dict("list"))

    monkeypatch.setattr("carpool.handlers.tables.csv_header.HEAD_RECORDS", 4)
    rng = random.Random(seed)
    for _ in range(70):
        pools = [rng.randrange(3) for _ in range(rng.choice([1, 2, 3, 3]))]
        names, separator = "abc"[: len(pools)], rng.choice(",,;\t")
        rows = [[rng.choice(CELLS[pool]) for pool in pools] for _ in range(7)]
        if separator == ";" and rng.random() < 0.5:
            rows = [[cell.replace(".", ",") for cell in row] for row in rows]
        for _ in range(rng.randrange(3)):
            rng.choice(rows)[rng.randrange(len(pools))] = rng.choice(ODDITIES)
        if rng.random() < 0.2:
            rows.insert(rng.randrange(8), rng.choice([[], [""] * len(pools), ["1"], ["1"] * 4, list(names)]))
        body = rng.choice(["\n", "\r\n"]).join(map(separator.join, [names, *rows])) + rng.choice(["", "\n"])
        types = {name: [int | None, float, str][pool] for name, pool in zip(names, pools, strict=True)}
        handler = Handler(rng.choice([None, None, types, list(names)[-1:]]))
        assert outcome(0) == outcome(1 << 30), body


def test_a_long_clean_csv_is_exact_and_never_read_cell_by_cell(monkeypatch):
    rng = np.random.default_rng(0)
    count = 8000
    frame = pd.DataFrame(
        {
            "id": rng.integers(-(2**63), 2**63 - 1, count),
            "zip": [f"{code:05d}" for code in range(count)],
            "x": rng.normal(size=count) * 10.0 ** rng.integers(-30, 9, count),
            "note": ["a, b", 'say "hi"', "NA", "two\nlines"] * (count // 4),
            "gaps": pd.array([2**60 + 1] * (count - 1) + [None], "Int64"),
        }
    )
    monkeypatch.setattr(csv_reading, "_read_cells", None)
    assert_same(Handler().csv(frame.to_csv(index=False)), frame)


def test_a_neighbour_cannot_change_a_dtype():
    handler = Handler()
    bodies = [{"a": 2**53 + 1}, {"a": None}, {"a": "web"}, {"a": True}]
    assert len({handler.decode(body).key for body in bodies}) == 4
    assert handler.decode([[1.5, 2]]).key != handler.decode([[3.0, "web"]]).key


def test_harmless_differences_share_a_batch():
    handler = Handler({"b": float, "a": float})
    tensors = {"a": np.array([[1]]), "b": np.array([10], "float32")}
    joined = handler.join(
        handler.decode({"a": 1, "b": 10}),
        handler.decode({"b": 10.0, "a": 1.0, "other": "x"}),
        handler.decode("A;B \n1;10", "text/csv"),
        handler.decoder.from_rows([[10, 1]]),
        handler.decoder.from_columns({"a": [[1]], "b": [10]}),
        handler.decoder.from_tensors(tensors),
    )
    assert_same(joined, pd.DataFrame({"b": [10.0] * 6, "a": [1.0] * 6}))


def test_undeclared_columns_keep_the_order_in_which_they_were_sent():
    handler = Handler()
    first, second = handler.decode({"a": 1, "b": 10}), handler.decode({"b": 10, "a": 1})
    assert first.key != second.key
    assert handler.join(second).to_numpy().tolist() == [[10, 1]]


def test_open_categories_are_the_requests_own():
    handler = Handler({"a": "category"})
    assert handler.decode({"a": "x"}).key != handler.decode({"a": "y"}).key
    assert handler.read({"a": ["y", "x", None]})["a"].cat.codes.tolist() == [1, 0, -1]


@pytest.mark.parametrize("row", [{"a": 1.5, "b": 2.5}, {"a": 1.5, "b": "x"}])
def test_a_model_that_changes_its_frame_changes_no_later_one(row):
    handler = Handler()
    data = handler.decode(row).data
    frame = handler.joiner.join([data])
    frame.iloc[0, 0] = 9.0
    frame.columns.name = "changed"
    frame["new"] = 1
    assert_same(handler.joiner.join([data]), pd.DataFrame([row]))
