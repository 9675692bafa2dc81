from functools import partial

import numpy as np
import pytest

from tests.gateway.sidecar.rig import ONE_CALL_AT_ONCE, in_one_batch, predict, sidecar
from tests.serving import serving, write

MODELS = """
    from typing import Annotated
    import carpool, numpy as np
    from holding import hold

    @carpool.model
    def pair(
        x: Annotated[np.ndarray, carpool.Tensor("float32", (2,))],
        tag: Annotated[np.ndarray, carpool.Tensor("str", ())],
    ) -> dict:
        if "hold" in tag:
            hold()
        if "bad" in tag:
            raise ValueError("a bad tag")
        return {"doubled": x * 2, "loud": [text.upper() for text in tag]}
"""
PATH = "/v2/models/pair/infer"


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("upstream"), source=MODELS) as server:
        yield server


@pytest.fixture(scope="module")
def front(upstream, tmp_path_factory):
    with sidecar(tmp_path_factory.mktemp("front"), "--upstream", upstream.url, *ONE_CALL_AT_ONCE) as server:
        infer(server, ["first"])
        yield server


def request(tags, **fields):
    values = [len(tag) + offset for tag in tags for offset in (0.1, 0.7)]
    x = {"name": "x", "shape": [len(tags), 2], "datatype": "FP32", "data": values}
    tag = {"name": "tag", "shape": [len(tags)], "datatype": "BYTES", "data": tags}
    return {"id": "+".join(tags), "inputs": [x, tag], **fields}


def infer(server, tags, **fields):
    return server.post(PATH, json=request(tags, **fields))


def together(front, upstream, calls):
    return in_one_batch(front, upstream, partial(infer, front, ["hold"]), [partial(c, front) for c in calls])


def test_json_tensors(front, upstream):
    calls = [partial(infer, tags=tags) for tags in (["a"], ["bb", "ccc"], ["bad"], ["dddd"])]
    calls.append(partial(infer, tags=["e"], outputs=[{"name": "loud"}]))
    replies = together(front, upstream, calls)
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200, 200]
    assert [reply.json() for reply in replies] == [call(upstream).json() for call in calls]
    assert replies[0].headers["x-batch-size"] == "3"


def test_binary_tensors_from_tritons_client(front, upstream):
    triton = pytest.importorskip("tritonclient.http")

    def call(server, tags):
        x, tag = (
            triton.InferInput("x", [len(tags), 2], "FP32"),
            triton.InferInput("tag", [len(tags)], "BYTES"),
        )
        x.set_data_from_numpy(np.array([[len(one) / 3, np.nan] for one in tags], np.float32))
        tag.set_data_from_numpy(np.array(tags, object))
        client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
        result = client.infer("pair", [x, tag], request_id=tags[0])
        client.close()
        return result.get_response(), result.as_numpy("doubled").tobytes(), result.as_numpy("loud").tolist()

    calls = [partial(call, tags=tags) for tags in (["a"], ["bé", ""], ["ccc"])]
    before = upstream.metric("carpool_requests_total")
    results = together(front, upstream, calls)
    assert upstream.metric("carpool_requests_total") == before + 2
    assert results == [call(upstream) for call in calls]


def test_tensorflow_servings_rows_and_columns(front, upstream):
    def columns(server, tags):
        inputs = {"x": [[1.5, len(tag)] for tag in tags], "tag": tags}
        return server.post("/v1/models/pair:predict", json={"inputs": inputs})

    calls = [partial(columns, tags=["a"]), partial(columns, tags=["bb", "c"])]
    calls += [partial(predict, rows=[{"x": [1.5, 2.5], "tag": tag}], model="pair") for tag in "de"]
    calls[0](front)
    replies = together(front, upstream, calls)
    assert [reply.headers["x-batch-size"] for reply in replies] == ["3", "3", "2", "2"]
    assert [reply.json() for reply in replies] == [call(upstream).json() for call in calls]


def test_metadata_and_the_native_route_pass_through(front, upstream):
    assert front.get("/v2/models/pair").json() == upstream.get("/v2/models/pair").json()
    assert front.post("/pair", json={"x": [1, 2], "tag": "a"}).json() == {"doubled": [2, 4], "loud": "A"}


def test_an_upstream_model_learns_its_tensors_from_the_upstream(upstream, tmp_path):
    config = write(tmp_path, "carpool.toml", f'[models.pair]\ntarget = "{upstream.url}{PATH}"')
    with serving(tmp_path, config) as server:
        assert server.post("/pair", json={"x": [1, 2], "tag": "a"}).json() == {"doubled": [2, 4], "loud": "A"}
        assert infer(server, ["a", "bb"]).json()["outputs"] == infer(upstream, ["a", "bb"]).json()["outputs"]
        refused = server.post("/pair", json={"x": ["one", "two"], "tag": "a"})
        assert refused.status_code == 400 and "x[0][0]" in refused.json()["error"]
