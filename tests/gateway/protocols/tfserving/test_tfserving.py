import math

import pytest

from carpool.handlers.errors import BadInput
from carpool.protocols.tfserving.examples import to_classes, to_number
from tests.serving import serving, write

MODELS = """
    from typing import Annotated
    import carpool, numpy as np
    from holding import hold

    @carpool.model(labels=["no", "yes"])
    def odds(x: Annotated[np.ndarray, carpool.Tensor("float64", ())]) -> np.ndarray:
        if (x < 0).any():
            hold()
        return np.stack([1 - x, x], axis=1)

    @carpool.model
    def price(area: np.ndarray, rate: np.ndarray, *, tax: float = 0) -> list[float]:
        return (area * rate + tax).tolist()
"""
SIZE = """
    import carpool

    @carpool.model
    def size(texts: list[str]) -> list[int]:
        return [len(text) * {} for text in texts]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for version in (1, 2):
        write(folder, f"models/size/{version}/model.py", SIZE.format(version))
    write(folder, "models/size/model.toml", "[version_labels]\nstable = 1\ncanary = 2")
    with serving(folder, "models", source=MODELS) as server:
        yield server


def test_status_suits_tensorflow_kserve_and_openai(server):
    body = server.get("/v1/models/size").json()
    good = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert body["model_version_status"] == [{"version": "2", **good}, {"version": "1", **good}]
    assert {"name": "size", "ready": True, "id": "size", "object": "model"}.items() <= body.items()
    for place in ("versions/1", "labels/stable"):
        assert server.get(f"/v1/models/size/{place}").json()["model_version_status"] == [
            {"version": "1", **good}
        ]


def test_the_list_and_the_root(server):
    body = server.get("/v1/models").json()
    assert sorted(body["models"]) == sorted(one["id"] for one in body["data"]) == ["odds", "price", "size"]
    assert body["object"] == "list"
    assert server.get("/").json() == {"status": "alive", "ok": "ok"}


def test_metadata(server):
    body = server.get("/v1/models/size/labels/stable/metadata").json()
    assert body["model_spec"] == {"name": "size", "signature_name": "", "version": "1"}
    signature = body["metadata"]["signature_def"]["signature_def"]["serving_default"]
    rows = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    assert signature["inputs"] == {"texts": {"dtype": "DT_STRING", "tensor_shape": rows, "name": "texts"}}
    assert signature["outputs"]["output"]["dtype"] == "DT_INT64"
    untyped = server.get("/v1/models/price/metadata").json()["metadata"]["signature_def"]["signature_def"]
    assert untyped["serving_default"]["inputs"]["area"]["tensor_shape"] == {"dim": [], "unknown_rank": True}


@pytest.mark.parametrize(
    ("place", "size"), [("", 6), ("/versions/1", 3), ("/labels/stable", 3), ("/labels/canary", 6)]
)
def test_versions_and_labels(server, place, size):
    base = f"/v1/models/size{place}"
    assert server.post(f"{base}:predict", json={"instances": ["abc"]}).json() == {"predictions": [size]}
    assert server.post(f"{base}:regress", json={"examples": [{"any": "abc"}]}).json() == {"results": [size]}


@pytest.mark.parametrize(
    ("path", "cause"),
    [("nope", "no model"), ("size/versions/3", "it has: 1, 2"), ("size/labels/x", "it has: stable, canary")],
)
def test_what_is_not_there_is_a_404(server, path, cause):
    for reply in (server.get(f"/v1/models/{path}"), server.post(f"/v1/models/{path}:predict", json={})):
        assert (reply.status_code, cause in reply.json()["error"]) == (404, True)


def test_regress_copies_the_context_into_each_example(server):
    body = {"context": {"rate": 2.0}, "examples": [{"area": 3}, {"area": 4}], "parameters": {"tax": 1}}
    assert server.post("/v1/models/price:regress", json=body).json() == {"results": [7.0, 9.0]}
    reply = server.post("/v1/models/price:regress", content=b'{"examples": [{"area": NaN, "rate": 1}]}')
    assert math.isnan(reply.json()["results"][0])


def test_classify_shares_a_call_and_a_result_that_does_not_suit_fails_alone(server):
    def send(verb, body):
        return lambda: server.post(f"/v1/models/odds:{verb}", json=body)

    example = {"examples": [{"x": 0.25}]}
    calls = [send("classify", example), send("predict", {"instances": [0.5]}), send("regress", example)]
    classified, predicted, regressed = server.together(send("predict", {"instances": [-1]}), calls)
    assert classified.json() == {"results": [[["no", 0.75], ["yes", 0.25]]]}
    assert (predicted.json(), predicted.headers["x-batch-size"]) == ({"predictions": [[0.5, 0.5]]}, "3")
    assert (regressed.status_code, "one number" in regressed.text) == (400, True)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"instances": [1]}, 400, "examples"),
        ({"examples": [1]}, 400, "examples[0] must be an object"),
        ({"examples": [{"area": 1}]}, 400, "lacks 'rate'"),
        ({"context": {"area": 1}, "examples": [{"area": 1}]}, 400, "both the context and examples[0]"),
        ({"context": {"area": [1] * 2000}, "examples": [{}] * 2000}, 413, "the context is over"),
        ({"examples": [{"area": 1, "rate": 1}], "signature_name": "x"}, 400, "unknown signature_name"),
    ],
)
def test_bad_examples(server, body, status, cause):
    reply = server.post("/v1/models/price:regress", json=body)
    assert (reply.status_code, cause in reply.json()["error"]) == (status, True)


def test_explain_is_refused_plainly(server):
    assert server.post("/v1/models/odds:explain", json={"instances": [1]}).status_code == 501


@pytest.mark.parametrize(
    "result",
    [
        {"predict": "b", "predict_proba": [0.25, 0.75]},
        {"classes": ["a", "b"], "scores": [0.25, 0.75]},
        {"logits": [0.25, 0.75]},
        {"a": 0.25, "b": 0.75},
        [{"label": "a", "score": 0.25}, {"label": "b", "score": 0.75}],
        [["a", 0.25], ["b", 0.75]],
    ],
)
def test_the_shapes_in_which_models_give_scores(result):
    assert to_classes(result, ("a", "b")) == [("a", 0.25), ("b", 0.75)]


@pytest.mark.parametrize("result", ["cat", 1, {"predict": 1}, [0.1, 0.2, 0.7], [True, False], [[0.1, 0.9]]])
def test_no_score_or_label_is_made_up(result):
    with pytest.raises(BadInput, match="use :predict"):
        to_classes(result, ("a", "b"))


def test_a_number_may_be_wrapped():
    assert to_number({"predict": [2.5]}) == 2.5
