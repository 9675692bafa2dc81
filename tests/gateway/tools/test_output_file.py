import asyncio
import gzip
import json
import signal
import subprocess
from typing import Annotated

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import carpool
from carpool.config.settings import load_settings
from carpool.errors import StartupError
from carpool.serving.registry import Registry
from carpool.tools import row_files
from carpool.tools.output_file import Block, OutputFile
from carpool.tools.scoring import Scoring
from carpool.tools.session import Session
from carpool.tools.sources import find_sources
from tests.serving import CARPOOL, wait_until, write

IDS = [f"{number:05}" for number in range(11)]
TABLE = pd.DataFrame({"id": IDS, "x": [1, 2, -3, 4, 5, 6, 7, 8, 9, -10, 11]})


def double(rows: Annotated[pd.DataFrame, carpool.Columns({"x": int})]):
    if (rows.x < 0).any():
        raise ValueError("negative")
    return pd.DataFrame({"double": rows.x * 2})


def types(rows: pd.DataFrame):
    return [{f"{name}_type": str(dtype) for name, dtype in rows.dtypes.items()}] * len(rows)


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a model on files with these contents, in chunks of three rows."""
    monkeypatch.setattr(row_files, "CHUNK_ROWS", 3)
    monkeypatch.chdir(tmp_path)

    def job(model, files, output="out.parquet", **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)

        async def score():
            registry = Registry(load_settings([model], options), in_process=True)
            await registry.start()
            try:
                await Scoring(Session(registry, registry.sole(), ()), find_sources(files), file).to_end()
            finally:
                await registry.stop()

        with OutputFile(tmp_path / output, len(files) > 1) as file:
            asyncio.run(score())
            file.finish()
        return read(tmp_path / output)

    return job


def feather(table):
    table.to_feather(sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FILES = {
    "in.parquet": TABLE.to_parquet(row_group_size=4),
    "in.feather": feather(TABLE),
    "in.csv": TABLE.to_csv(index=False),
    "in.tsv": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "in.csv.gz": gzip.compress(("Sales\r\n\r\n" + TABLE.to_csv(sep=";", quoting=1)).encode("utf-8-sig")),
    "in.jsonl": TABLE.to_json(orient="records", lines=True),
    "in.json": TABLE.to_json(orient="records"),
    "columns.json": TABLE.to_json(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_row_for_each_row_in_order(job, name):
    rows = job(double, {name: FILES[name]}, keep_columns=["id"], max_batch_size=2, workers=2)
    assert rows == [
        {"id": one, "double": 2 * x if x > 0 else None, "error": None if x > 0 else "negative"}
        for one, x in zip(IDS, TABLE.x, strict=True)
    ]


@pytest.mark.parametrize(("output", "none", "two"), [("o.csv", "", "2"), ("o.jsonl", None, 2)])
def test_text_formats(job, output, none, two):
    assert job(double, {"in.csv": "id,x\n007,-1\n9223372036854775809,1\n"}, output, keep_columns=["id"]) == [
        {"id": "007", "double": none, "error": "negative"},
        {"id": "9223372036854775809", "double": two, "error": none},
    ]


def test_a_row_that_cannot_be_read_fails_alone_and_keeps_its_id(job):
    text = 'id,x,note\na,1,"two\nlines"\nb,many,5" disk\n\nc,3,,9\n"d,",4,\n'
    rows = job(double, {"in.csv": text}, keep_columns=["id"])
    assert [(row["id"], row["double"]) for row in rows] == [("a", 2), ("b", None), ("c", None), ("d,", 8)]
    assert rows[1]["error"].startswith("column 'x': 'many'")
    assert rows[2]["error"].startswith("the row has 4 cells")
    rows = job(double, {"in.jsonl": '{"id":1,"x":1}\n{"id":\n{"x":2}\n{"id":4,"x":4}'}, keep_columns=["id"])
    assert [(row["id"], row["double"]) for row in rows] == [(1, 2), (None, None), (None, None), (4, 8)]


def test_a_cell_of_several_lines_may_cross_a_read(job, monkeypatch):
    monkeypatch.setattr(row_files, "CHUNK_BYTES", 2)
    rows = job(double, {"in.csv": 'id,x\n"a\nb\nc",1\nd,2\n'}, keep_columns=["id"])
    assert [(row["id"], row["double"]) for row in rows] == [("a\nb\nc", 2), ("d", 4)]


VARYING = pd.DataFrame(
    {
        "zip": ["94110"] * 6 + ["02134"],
        "price": pd.Series([1] * 6 + [1.5], dtype=object),
        "count": pd.array([1] * 3 + [None] * 4, "Int64"),
        "note": [None] * 6 + ["a"],
    }
)


@pytest.mark.parametrize(
    "file",
    [
        {"in.csv": VARYING.to_csv(index=False)},
        {"in.parquet": VARYING.to_parquet()},
        {"in.jsonl": "\n".join(row.dropna().to_json() for _, row in VARYING.iterrows())},
    ],
)
def test_the_model_sees_the_types_of_the_whole_file(job, monkeypatch, file):
    in_chunks = job(types, file)
    monkeypatch.setattr(row_files, "CHUNK_ROWS", 100)
    assert in_chunks == job(types, file)
    assert in_chunks[0]["count_type"] == "Int64"


def test_categories_are_those_of_the_whole_file(job):
    def codes(rows: Annotated[pd.DataFrame, carpool.Columns({"c": "category"})]):
        return rows.c.cat.codes

    assert [row["output"] for row in job(codes, {"in.csv": "c\nb\nb\nc\na\n"})] == [1, 1, 2, 0]


def test_output_types_are_settled_by_all_rows(job, tmp_path):
    def same(items: list):
        return items

    items = [{"n": 1, "late": None, "mixed": 1}] * 3 + [{"n": 0.5, "late": [1], "mixed": "a", "error": 0.1}]
    rows = job(same, {"in.jsonl": "\n".join(map(json.dumps, items))})
    assert rows[0] == {"n": 1.0, "late": None, "mixed": "1", "error": None, "_error": None}
    assert rows[3] == {"n": 0.5, "late": [1], "mixed": "a", "error": 0.1, "_error": None}


def test_parquet_keeps_the_types_of_kept_columns_and_times(job, tmp_path):
    def later(rows: pd.DataFrame):
        return pd.DataFrame({"later": rows.at_ + pd.Timedelta(days=1)})

    at = pd.Timestamp("2024-01-31 09:30", tz="Europe/Paris")
    table = pd.DataFrame({"id": pd.array([2**64 - 1, None], "UInt64"), "at_": [at, at]})
    rows = job(later, {"in.parquet": table.to_parquet()}, keep_columns=["id", "at_"])
    assert rows[0] == {"id": 2**64 - 1, "at_": at, "later": at + pd.Timedelta(days=1), "error": None}


def test_an_array_model_and_several_inputs(job):
    def twice(x: np.ndarray):
        return x * 2

    rows = job(twice, {"a.csv": "id,p,q\n01,1,2\n", "b.csv": "id,p,q\n02,3,4\n"}, keep_columns=["id"])
    assert rows[1] == {"input": "b.csv", "id": "02", "output_0": 6, "output_1": 8, "error": None}
    rows = job(twice, {"a.csv": "1,2\n,\n3,4\n"}, "out.jsonl")
    assert [row["output"] for row in rows] == [[2, 4], None, [6, 8]]


def test_an_item_that_cannot_be_read_is_a_row(job):
    def length(texts: list[str]):
        return list(map(len, texts))

    assert [row["output"] for row in job(length, {"a.json": "{", "b.txt": "abc"})] == [None, 3]


def test_a_table_with_no_rows(job):
    assert job(double, {"in.parquet": TABLE[:0].to_parquet()}, keep_columns=["id"]) == []


def test_many_failures_cost_no_good_row_its_result(job, monkeypatch):
    def fussy(rows: pd.DataFrame):
        return [{0: 0}[x % 50] for x in rows.x]

    monkeypatch.setattr(row_files, "CHUNK_ROWS", 40)
    rows = job(fussy, {"in.csv": "x\n" + "\n".join(map(str, range(200)))})
    assert [at for at, row in enumerate(rows) if row["error"] is None] == [0, 50, 100, 150]
    assert all("KeyError" in row["error"] for row in rows if row["error"])


@pytest.mark.parametrize(
    ("file", "kept", "text"),
    [
        ({"in.csv": "x\n1\n"}, "id", "keep_columns: column 'id' is missing"),
        ({"in.parquet": TABLE[["id"]].assign(y=1).to_parquet()}, "id", "column 'x' is missing"),
        ({"in.csv": "double,x\n1,1\n"}, "double", "a column 'double' of its own"),
        ({"in.parquet": FILES["in.parquet"][:-9]}, "id", "in.parquet: .*Parquet"),
        ({"in.csv": 'id,x\na,1\n"b,2\nc,3\n'}, "id", "line 3.*never closed"),
        ({"in.csv": "id,x\na,1\nb,2\nTotal,3\n"}, "id", "totals"),
    ],
)
def test_a_fault_of_a_whole_table_writes_nothing(job, tmp_path, file, kept, text):
    with pytest.raises(StartupError, match=text):
        job(double, file, keep_columns=[kept])
    assert [path.name for path in tmp_path.iterdir()] == list(file)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (path := tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr("os.fsync", interrupt)
    with OutputFile(path, False) as file, pytest.raises(KeyboardInterrupt):
        file.add("in", [Block(1, {"output": [1]})])
        file.finish()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


MODELS = """
    import os, pathlib, time
    import carpool, pandas as pd

    @carpool.model
    def sized(rows: pd.DataFrame):
        return [len(rows)] * len(rows)

    @carpool.model(max_batch_size=100)
    def limited(rows: pd.DataFrame):
        return [len(rows)] * len(rows)

    @carpool.model
    def stuck(rows: pd.DataFrame):
        pathlib.Path("started").touch()
        time.sleep(20)
"""


def command(folder, name, rows=1):
    write(folder, "model.py", MODELS)
    (folder / "in.csv").write_text("x\n" + "1\n" * rows)
    return [*CARPOOL, "run", f"model.py:{name}", "-i", "in.csv", "--output-file", "out.csv"]


@pytest.mark.parametrize("name", ["sized", "limited"])
def test_only_a_limit_that_somebody_set_holds_a_job_back(tmp_path, name):
    ended = subprocess.run(command(tmp_path, name, 20_000), cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "")
    assert "20,000 rows, of which 0 failed" in ended.stderr
    largest = pd.read_csv(tmp_path / "out.csv").output.max()
    assert largest > 256 if name == "sized" else largest <= 100


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file(tmp_path, number):
    with subprocess.Popen(command(tmp_path, "stuck"), cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        wait_until((tmp_path / "started").exists)
        job.send_signal(number)
        assert job.stderr.read() == "carpool: interrupted; no file was written\n"
    assert job.returncode == 130
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"model.py", "in.csv", "started"}
