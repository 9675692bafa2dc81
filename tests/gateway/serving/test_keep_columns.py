import io
import json

import pandas as pd
import pytest

from carpool.config.options import ModelOptions
from carpool.errors import StartupError
from carpool.handlers.contract import InputLimits
from carpool.model.signature import read_signature
from carpool.serving.description import describe_model
from tests.gateway.on_threads import on_threads
from tests.serving import PYTHON, Server, write

MODELS = """
    from typing import Annotated
    import carpool, numpy as np, pandas as pd

    @carpool.model(example={"x": 1})
    def declared(rows: Annotated[pd.DataFrame, carpool.Columns({"x": float})]):
        assert list(rows) == ["x"]
        return pd.DataFrame({"output": rows.x * 2})

    @carpool.model
    def undeclared(rows: pd.DataFrame):
        return rows.x * 2.0

    @carpool.model
    def array(x: np.ndarray):
        return x.reshape(len(x), -1).sum(axis=1) * 2.0

    @carpool.model(batch_input=True)
    def objects(rows: list[dict]):
        return [row["x"] * 2.0 for row in rows]

    @carpool.model
    def fields(x: list[str]):
        return [ValueError("no text") if not text else {"length": len(text)} for text in x]

    @carpool.model
    def echo(rows: pd.DataFrame):
        return rows

    @carpool.model(task="tabular-regression")
    def task(x: np.ndarray):
        return x.sum(axis=1) * 2.0
"""
IDS = ["00123", 9223372036854775807, None, "1.50", 7]
ROWS = [{"id": one, "x": x} for x, one in enumerate(IDS)]
ANSWERS = [{"id": one, "output": 2.0 * x} for x, one in enumerate(IDS)]
KINDS = ["declared", "undeclared", "array", "objects"]
PARQUET = "application/vnd.apache.parquet"


@pytest.fixture(scope="module", params=[2, 50_000], ids=["split", "whole"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    write(folder, "models.py", MODELS)
    command = on_threads(PYTHON, "models.py", keep_columns=["id"], max_batch_size=request.param)
    with Server(command, folder) as server:
        server.splits = request.param == 2
        yield server.wait_ready()


@pytest.mark.parametrize("name", KINDS)
def test_json_routes_give_back_what_was_sent(server, name):
    assert server.post(f"/{name}", json=ROWS).json() == ANSWERS
    split = {"columns": ["id", "x"], "data": [list(row.values()) for row in ROWS]}
    for body in ({"dataframe_records": ROWS}, {"dataframe_split": split}):
        assert server.post(f"/models/{name}/invocations", json=body).json() == {"predictions": ANSWERS}
    predict = f"/v1/models/{name}:predict"
    assert server.post(predict, json={"instances": ROWS}).json() == {"predictions": ANSWERS}
    outputs = server.post(predict, json={"inputs": {"id": IDS, "x": [0, 1, 2, 3, 4]}}).json()["outputs"]
    assert outputs == {"id": IDS, "output": [0, 2, 4, 6, 8]}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("datatype", "ids"), [("BYTES", ["007", "", "é"]), ("INT64", [2**63 - 1, 0, 5])])
def test_on_v2_a_kept_column_is_a_tensor(server, name, datatype, ids):
    inputs = [
        {"name": "id", "datatype": datatype, "shape": [3], "data": ids},
        {"name": "x", "datatype": "FP64", "shape": [3], "data": [1, 2, 3]},
    ]
    for _ in range(3):  # A shape that has been seen before may take a faster path.
        outputs = server.post(f"/v2/models/{name}/infer", json={"inputs": inputs}).json()["outputs"]
        found = [(one["name"], one["datatype"], one["data"]) for one in outputs]
        assert found == [("id", datatype, ids), ("output", "FP64", [2, 4, 6])]


@pytest.mark.parametrize("name", KINDS[:3])
def test_files_keep_their_cells(server, name):
    ids = ["00123", "12345678901234567890", "1.50"] if server.splits else [f"{n}.50" for n in range(30_000)]
    body = "ID,x\n" + "".join(f"{one},1\n" for one in ids)
    reply = server.post(f"/{name}", content=body, headers={"content-type": "text/csv", "accept": "text/csv"})
    assert reply.text.split() == ["id,output", *(f"{one},2.0" for one in ids)]
    sent = pd.DataFrame({"id": pd.array([2**63 - 1, None, 3], "Int64"), "x": [1, 1, 1]})
    reply = server.post(
        f"/{name}", content=sent.to_parquet(), headers={"content-type": PARQUET, "accept": PARQUET}
    )
    got = pd.read_parquet(io.BytesIO(reply.content), dtype_backend="numpy_nullable")
    assert got.id.tolist() == sent.id.tolist()


def test_one_row_and_other_orients(server):
    assert server.post("/declared", json=ROWS[0]).json() == ANSWERS[0]
    split = {"columns": ["id", "x"], "index": [7, 8, 9], "data": [[2**62 + 1, 1], [None, 2], [1, 3]]}
    for name in ("declared", "undeclared"):
        reply = server.post(f"/{name}", json=split, headers={"x-output-orient": "split"})
        assert reply.json() == {
            "columns": ["id", "output"],
            "index": [7, 8, 9],
            "data": [[2**62 + 1, 2], [None, 4], [1, 6]],
        }


def test_an_object_gains_the_kept_fields_and_a_failure_stays_one(server):
    assert server.post("/fields", json=[{"id": "01", "x": "abc"}]).json() == [{"id": "01", "length": 3}]
    assert "no text" in server.post("/fields", json=[{"id": 1, "x": ""}]).text


def test_the_hugging_face_route(server):
    reply = server.post("/models/task", json={"inputs": {"data": {"id": ["007"], "x": ["2"]}}})
    assert reply.json() == [{"id": "007", "output": 4}]


@pytest.mark.parametrize("name", KINDS)
def test_a_missing_kept_column_is_named(server, name):
    reply = server.post(f"/{name}", json=[{"x": 1}])
    assert reply.status_code == 400
    assert "column 'id' is missing" in reply.text


def test_a_clash_with_the_result_is_named(server):
    reply = server.post("/echo", json=ROWS)
    assert reply.status_code == 400
    assert "has a column 'id' of its own" in reply.text


def test_the_documented_example_has_the_kept_columns(server):
    content = server.get("/openapi.json").json()["paths"]["/declared"]["post"]["requestBody"]["content"]
    assert '"id": "a1"' in json.dumps(content)


def test_start_up_refuses_what_cannot_keep_columns():
    def streams(texts: list[str]):
        yield texts

    def scores(texts: list[str]) -> list[float]: ...

    for model, text in ((streams, "streams"), (scores, "of its own")):
        with pytest.raises(StartupError, match=text):
            describe_model(
                "m", ModelOptions(keep_columns=("output",)), read_signature(model)[0], InputLimits()
            )
