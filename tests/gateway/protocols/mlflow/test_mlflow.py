"""MLflow's scoring protocol and SageMaker's container contract."""

import io

import numpy as np
import pandas as pd
import pytest

import carpool
from tests.gateway.protocols.samples import png
from tests.serving import serving

SUMMER = "tabular-regression"


@pytest.fixture
def invoke(hosted):
    return lambda name, body=None, **options: hosted.post(f"/models/{name}/invocations", json=body, **options)


@pytest.mark.parametrize(
    "body",
    [
        {"dataframe_split": {"columns": ["a", "b"], "index": [7, 8], "data": [[1, 2], [3, 4]]}},
        {"dataframe_records": [{"a": 1, "b": 2}, {"b": 4, "a": 3}]},
        {"instances": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]},
        {"inputs": {"a": [1, 3], "b": [2, 4]}},
    ],
)
def test_a_frame_comes_back_as_records(invoke, body):
    rows = [{"a": 1, "b": 2, "columns": 2}, {"a": 3, "b": 4, "columns": 2}]
    assert invoke("frame", body).json() == {"predictions": rows}


@pytest.mark.parametrize(
    ("name", "body", "predictions"),
    [
        (SUMMER, {"inputs": [[1, 2], [3, 4]], "params": {"times": 2}}, [6, 14]),
        (SUMMER, {"dataframe_split": {"data": [[1, 2]]}}, [3]),
        (SUMMER, {"dataframe_records": [{"a": 1, "b": 2}]}, [3]),
        ("summarization", {"inputs": "abcdef"}, ["abc"]),
        (
            "summarization",
            {"dataframe_split": {"columns": ["text"], "data": [["abcd"], ["e"]]}},
            ["abc", "e"],
        ),
        ("summarization", {"dataframe_records": [{"text": "abcd"}]}, ["abc"]),
        ("echo", {"dataframe_split": {"columns": ["a"], "data": [[1]]}}, [{"a": 1}]),
        ("echo", {"inputs": {"a": 1}}, [{"a": 1}]),
        (
            "question-answering",
            {"dataframe_split": {"columns": ["questions", "contexts"], "data": [["a", "bc"]]}},
            [{"answer": "b", "score": 1, "start": 0, "end": 1}],
        ),
    ],
)
def test_every_format_fits_other_models(invoke, name, body, predictions):
    assert invoke(name, body).json() == {"predictions": predictions}


def test_a_prompt_is_unwrapped_both_ways(invoke):
    assert invoke("echo", {"prompt": "hi", "n": 1}).json() == {"prompt": "hi", "n": 1}


def test_a_field_beside_messages_that_names_a_parameter_is_applied(tmp_path):
    source = """
        import carpool

        @carpool.model
        def chat(requests: list[dict], *, temperature: float = 1.0):
            return [{"fields": list(request), "temperature": temperature} for request in requests]
    """
    with serving(tmp_path, source=source) as server:
        reply = server.post("/invocations", json={"messages": [], "temperature": 0.1, "user": "a"})
    assert reply.json() == {"fields": ["messages", "user"], "temperature": 0.1}


def test_unknown_keys_and_params_are_ignored(invoke):
    body = {"inputs": [[1, 2]], "client_request_id": "a", "params": {"times": 2, "other": 1}}
    assert invoke(SUMMER, body).json() == {"predictions": [6]}


@pytest.mark.parametrize(
    ("path", "reply"), [("/frame", []), ("/models/frame/invocations", {"predictions": []})]
)
@pytest.mark.parametrize("width", [1, 200])  # The wide one is decoded on a thread.
def test_a_parquet_table_with_no_rows_gets_no_results(hosted, path, reply, width):
    pd.DataFrame(np.ones((0, width))).rename(columns=str).to_parquet(file := io.BytesIO())
    headers = {"content-type": "application/vnd.apache.parquet"}
    assert hosted.post(path, content=file.getvalue(), headers=headers).json() == reply


def test_files(invoke):
    def send(name, content, content_type, **headers):
        return invoke(name, content=content, headers={"content-type": content_type, **headers})

    (row,) = send("tabular-classification", "zip,amount\n02134,9\n", "text/csv").json()["predictions"]
    assert row["predict"] == "02134"
    pd.DataFrame({"a": [1]}).to_parquet(file := io.BytesIO())
    reply = send("frame", file.getvalue(), "application/vnd.apache.parquet")
    assert reply.json() == {"predictions": [{"a": 1, "columns": 1}]}
    assert send(SUMMER, "1,2\n3,4\n", "text/csv", accept="text/csv").text.split()[-2:] == ["3.0", "7.0"]
    for table in (
        ("1,9\n", "text/csv; header=absent"),
        ('{"zip": "1", "amount": 9}\n', "application/jsonlines"),
    ):
        assert send("tabular-classification", *table).json()["predictions"][0]["predict"] == "1"
    assert send("image-to-text", png(), "application/x-image").json() == {"predictions": ["6 wide"]}
    assert send(SUMMER, '{"inputs": [[1, 2]]}', "application/x-www-form-urlencoded").json() == {
        "predictions": [3]
    }
    assert send(SUMMER, "<a/>", "text/xml").status_code == 415


@pytest.mark.parametrize(
    ("name", "body", "status", "code", "text"),
    [
        (SUMMER, [[1, 2]], 400, "BAD_REQUEST", "one of dataframe_split"),
        (SUMMER, {"inputs": [[1, 2]], "instances": []}, 400, "BAD_REQUEST", "'inputs', 'instances'"),
        (SUMMER, {"inputs": [[1, 2]], "params": 3}, 400, "BAD_REQUEST", '"params" is 3'),
        (SUMMER, {"dataframe_records": [{"a": 1, "b": 2}, {"a": 1, "c": 2}]}, 400, "BAD_REQUEST", "row 2"),
        ("text-classification", {"inputs": ["boom"]}, 500, "INTERNAL_ERROR", "request id"),
        ("absent", {"inputs": [1]}, 404, "RESOURCE_DOES_NOT_EXIST", "no model named"),
    ],
)
def test_errors(invoke, name, body, status, code, text):
    reply = invoke(name, body)
    assert (reply.status_code, reply.json()["error_code"]) == (status, code)
    assert text in reply.json()["message"]


def test_choosing_among_several_models(hosted):
    assert "model=NAME" in hosted.post("/invocations", json={"inputs": [1]}).json()["message"]
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "trace=1, model=echo"}
    assert hosted.post("/invocations", json={"inputs": [1]}, headers=headers).json() == {"predictions": [1]}


def test_probes(hosted):
    assert [(reply.status_code, reply.text) for reply in map(hosted.get, ("/ping", "/health"))] == [
        (200, "\n")
    ] * 2
    assert hosted.get("/version").text == carpool.__version__
    asked = hosted.get("/execution-parameters").json()
    assert asked["MaxConcurrentTransforms"] * asked["MaxPayloadInMB"] <= 100


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_mlflows_own_client(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    scoring = pytest.importorskip("mlflow.pyfunc.scoring_server.client", reason="needs mlflow-skinny")
    source = """
        import carpool, pandas as pd

        @carpool.model
        def total(rows: pd.DataFrame, *, times: int = 1):
            return pd.DataFrame({"total": rows.sum(axis=1) * times})
    """
    with serving(tmp_path, source=source) as server:
        client = scoring.ScoringServerClient("127.0.0.1", server.port)
        client.ping()
        assert client.get_version() == carpool.__version__
        frame = pd.DataFrame({"a": [1, 2], "b": [10, 20]})
        for data in frame, frame.to_numpy(), {"a": np.array([1, 2]), "b": np.array([10, 20])}:
            assert client.invoke(data, {"times": 2}).get_predictions()["total"].tolist() == [22, 44]
