"""ONNX files behind a real server, sent what their users send."""

import io

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc as triton
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.gateway.on_threads import on_threads
from tests.gateway.pretrained.onnx_graphs import DETECTOR, save
from tests.gateway.protocols.v2.wire import with_grpc
from tests.serving import PYTHON, Server

GRAPHS = {
    "detector": DETECTOR % ("batch", 0.5),
    "scaled": "(float[n, 2] x, float scale) => (float[n, 2] y) { y = Mul(x, scale) }",
    "unbatched": "(float[2] x) => (float[2] y) { y = Neg(x) }",
    "biased": """(float[n, 2] x, float[2] bias) => (float[n, 2] y) <float[2] bias = {1, 1}> {
        y = Add(x, bias)
    }""",
    "masked": """(float[n, 2] x, optional(float[n, 2]) mask) => (float[n, 2] y) {
        given = OptionalHasElement(mask)
        y = If(given) <
            then_branch = yes () => (float[n, 2] a) { m = OptionalGetElement(mask) a = Mul(x, m) },
            else_branch = no () => (float[n, 2] b) { b = Identity(x) }
        >
    }""",
}
TABLE = pd.DataFrame(
    {
        "age in years": np.array([20, 30, 40, 50, 60, 70], "f"),
        "zip": np.array(["02134", "94110", "NA"] * 2, object),
        "store": [11, 12, 12, 11, 13, 13],
    }
)
TEXTS, LABELS = ["good film", "bad film", "very good", "so bad", "good", "bad"], [1, 0, 1, 0, 1, 0]


@pytest.fixture(scope="module")
def pipelines():
    columns = make_column_transformer((StandardScaler(), [0]), (OneHotEncoder(), [1]), (OneHotEncoder(), [2]))
    return {
        "table": make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS),
        "text": make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, LABELS),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, pipelines):
    folder = tmp_path_factory.mktemp("onnx")
    for name, text in GRAPHS.items():
        save(folder / f"{name}.onnx", text)
    exported = {
        "table": to_onnx(pipelines["table"], TABLE),
        "text": to_onnx(
            pipelines["text"],
            initial_types=[("text", StringTensorType([None, 1]))],
            options={TfidfVectorizer: {"locale": "C"}},
        ),
    }
    for name, graph in exported.items():
        (folder / f"{name}.onnx").write_bytes(graph.SerializeToString())
    files = [f"{name}.onnx" for name in (*GRAPHS, *exported)]
    with Server(on_threads(PYTHON, *files, grpc_port=0), folder) as server:
        yield with_grpc(server.wait_ready())


def answer(server, path, **request):
    reply = server.post(path, **request)
    assert reply.status_code == 200, reply.text
    return reply.json()


def infer(server, model, **tensors):
    """The one output's shape and values, which must be the same over HTTP and gRPC."""
    arrays = {name: np.array(value, "f") for name, value in tensors.items()}
    inputs = [
        {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    ]
    with triton.InferenceServerClient(server.grpc) as client:
        for _ in range(2):  # The second may take a fast path.
            (output,) = answer(server, f"/v2/models/{model}/infer", json={"inputs": inputs})["outputs"]
            sent = [triton.InferInput(name, array.shape, "FP32") for name, array in arrays.items()]
            for tensor, array in zip(sent, arrays.values(), strict=True):
                tensor.set_data_from_numpy(array)
            got = client.infer(model, sent).as_numpy(output["name"])
            assert (list(got.shape), got.ravel().tolist()) == (output["shape"], output["data"])
    return output["shape"], output["data"]


@pytest.mark.parametrize("found", [[], [1], [1, 2]])
def test_a_variable_output_comes_back_whole(server, found):
    row = [*found, 0, 0, 0, 0][:4]
    rows, both = [row, [0, 0, 0, 3]], [found, [3]]
    assert answer(server, "/detector", json=row) == {"scores": found}
    assert answer(server, "/detector", json=rows) == [{"scores": scores} for scores in both]
    assert answer(server, "/v1/models/detector:predict", json={"instances": rows}) == {"predictions": both}
    assert answer(server, "/v1/models/detector:predict", json={"inputs": [row]}) == {"outputs": [found]}
    scored = answer(server, "/models/detector/invocations", json={"inputs": [row]})
    assert scored == {"predictions": [{"scores": found}]}
    assert infer(server, "detector", x=[row]) == ([1, len(found)], found)
    archive = server.post("/detector", json=row, headers={"accept": "application/x-npz"})
    assert np.load(io.BytesIO(archive.content))["scores"].tolist() == found


def test_tensors_with_no_batch_axis_get_none_back(server):
    assert infer(server, "scaled", x=[[1, 2]], scale=2) == ([1, 2], [2, 4])
    assert infer(server, "scaled", x=[[1, 2], [3, 4]], scale=[2]) == ([2, 2], [2, 4, 6, 8])
    assert infer(server, "scaled", x=[[[1, 2]]], scale=[2]) == ([1, 1, 2], [2, 4])
    assert infer(server, "unbatched", x=[1, 2]) == ([2], [-1, -2])
    assert infer(server, "unbatched", x=[[1, 2]]) == ([1, 2], [-1, -2])


def test_an_input_with_an_initializer(server):
    assert answer(server, "/biased", json=[1, 2]) == {"y": [2, 3]}
    assert answer(server, "/biased", json={"x": [1, 2], "bias": [5, 6]}) == {"y": [6, 8]}
    assert answer(server, "/biased", content="1,2\n", headers={"content-type": "text/csv"}) == [{"y": [2, 3]}]
    frame = {"dataframe_records": [{"a": 1, "b": 2}]}
    assert answer(server, "/models/biased/invocations", json=frame) == {"predictions": [{"y": [2, 3]}]}
    assert infer(server, "biased", x=[[1, 2]]) == ([1, 2], [2, 3])
    assert infer(server, "biased", x=[[0, 0]] * 3, bias=[5, 6]) == ([3, 2], [5, 6] * 3)
    refused = server.post("/biased", json=[{"x": [1, 2], "bias": [5, at]} for at in range(2)])
    assert refused.status_code == 400 and "one value for the whole request" in refused.text


def test_an_optional_input(server):
    assert answer(server, "/masked", json={"x": [1, 2]}) == {"y": [1, 2]}
    assert answer(server, "/masked", json={"x": [1, 2], "mask": None}) == {"y": [1, 2]}
    assert infer(server, "masked", x=[[1, 2], [3, 4]], mask=[[0, 1], [1, 0]]) == ([2, 2], [0, 2, 3, 0])
    config = server.get("/v2/models/masked/config").json()
    assert [tensor.get("optional") for tensor in config["input"]] == [None, True]
    with triton.InferenceServerClient(server.grpc) as client:
        assert [tensor.optional for tensor in client.get_model_config("masked").config.input] == [False, True]


def chances(rows):
    return pytest.approx([row["output_probability"]["1"] for row in rows], abs=1e-5)


def test_a_pipeline_with_an_input_for_each_column(server, pipelines):
    expected = pipelines["table"].predict_proba(TABLE)[:, 1].tolist()
    records = TABLE.assign(id=7).to_dict("records")
    assert expected[:1] == chances([answer(server, "/table", json=records[0])])
    for request in (
        {"json": records},
        {"json": TABLE.to_dict("list")},
        {"json": {name: [[cell] for cell in cells] for name, cells in TABLE.to_dict("list").items()}},
        {"content": TABLE.to_csv(index=False), "headers": {"content-type": "text/csv"}},
        {"content": TABLE.to_parquet(), "headers": {"content-type": "application/vnd.apache.parquet"}},
    ):
        assert expected == chances(answer(server, "/table", **request))
    for path, body in (
        ("/v1/models/table:predict", {"instances": records}),
        ("/models/table/invocations", {"dataframe_records": records}),
        ("/models/table/invocations", {"dataframe_split": TABLE.to_dict("split")}),
        ("/models/table/invocations", {"inputs": TABLE.to_dict("list")}),
    ):
        assert expected == chances(answer(server, path, json=body)["predictions"])
    assert "table.onnx" not in server.log  # It is batched.


@pytest.mark.parametrize(("column", "value"), [("zip", "10001"), ("store", 99)])
def test_an_unseen_category_is_named(server, column, value):
    refused = server.post("/table", json=TABLE.to_dict("records")[0] | {column: value})
    assert refused.status_code == 400 and f"{column} is {value!r}, a category" in refused.text


def test_a_text_pipeline(server, pipelines):
    expected = pipelines["text"].predict_proba(TEXTS)[:, 1].tolist()
    for request in ({"json": TEXTS[0]}, {"content": TEXTS[0], "headers": {"content-type": "text/plain"}}):
        assert expected[:1] == chances([answer(server, "/text", **request)])
    for request in (
        {"json": TEXTS},
        {"json": [{"text": text} for text in TEXTS]},
        {"content": "\n".join(["text", *TEXTS]), "headers": {"content-type": "text/csv"}},
    ):
        assert expected == chances(answer(server, "/text", **request))
    scored = answer(server, "/v1/models/text:predict", json={"instances": TEXTS})
    assert expected == chances(scored["predictions"])
    assert "text.onnx" not in server.log
