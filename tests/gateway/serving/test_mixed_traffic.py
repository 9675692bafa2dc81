"""What the front adds to the batcher's handling of mixed traffic: the order of rows, and who is calling."""

import io
from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np
import pytest

from tests.serving import PATIENCE, serving

SOURCE = """
import carpool, numpy as np, pandas as pd

@carpool.model
def sizes(texts: list[str]):
    return np.array([[len(text), max(map(len, texts))] for text in texts])

@carpool.model
def table(texts: list[str]):
    return pd.DataFrame({"size": list(map(len, texts)), "first": [text[0] for text in texts]})

@carpool.model
def pairs(left: list[str], right: list[str]):
    return {"size": [len(a) + len(b) for a, b in zip(left, right)]}
"""
MANY = {"bentoml-is-batch-request": "true"}
TEXTS = [chr(97 + n % 26) * (5000 + n if n % 5 == 2 else 1 + n) for n in range(40)]
SIZES = list(map(len, TEXTS))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("mixed"), source=SOURCE) as server:
        yield server


def test_rows_are_grouped_by_length_and_put_back_in_order(server):
    sizes, longest = zip(*server.post("/sizes", json=TEXTS, headers=MANY).json(), strict=True)
    assert list(sizes) == SIZES
    assert sum(longest) < 1.1 * sum(sizes)


def test_the_order_is_restored_in_every_form_of_reply(server):
    reply = server.post("/sizes", json=TEXTS, headers={**MANY, "accept": "application/x-npy"})
    assert np.load(io.BytesIO(reply.content))[:, 0].tolist() == SIZES
    csv = server.post("/table", json=TEXTS, headers={**MANY, "accept": "text/csv"}).text
    assert csv.split() == ["size,first", *(f"{len(text)},{text[0]}" for text in TEXTS)]
    inputs = [{"name": name, "datatype": "BYTES", "shape": [40], "data": TEXTS} for name in ("left", "right")]
    (output,) = server.post("/v2/models/pairs/infer", json={"inputs": inputs}).json()["outputs"]
    assert output["data"] == [2 * size for size in SIZES]


def test_an_error_names_the_rows_place_in_the_request(server):
    reply = server.post("/table", json=[*TEXTS[:3], 7, *TEXTS[3:]], headers=MANY)
    assert reply.status_code == 400
    assert "texts[3]" in reply.json()["error"]


HELD = """
import carpool
from holding import hold

@carpool.model(max_queue=3)
def echo(texts: list[str]):
    if "hold" in texts:
        hold()
    return texts
"""


@pytest.mark.parametrize("lane", ["express", "asgi"])
def test_one_api_key_cannot_fill_the_queue_against_another(tmp_path, lane):
    with serving(tmp_path, source=HELD, lane=lane, api_keys="flood,other") as server:

        def send(text, key):
            return server.later(server.post, "/echo", json=text, headers={"x-api-key": key})

        server.http.headers["x-api-key"] = "flood"  # For the metrics.
        send("hold", "flood")
        server.gate.wait_held()
        flood = [send("a", "flood") for _ in range(3)]
        server.wait_queued(3)
        other = send("b", "other")
        (displaced,) = wait(flood, PATIENCE, FIRST_COMPLETED).done
        server.gate.release()
        assert (displaced.result().status_code, other.result().json()) == (503, "b")
