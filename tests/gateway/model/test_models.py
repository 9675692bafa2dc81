"""Requests of each kind share calls, and each gets its own answer."""

import base64
import io
import re
import subprocess
from functools import partial

import pytest
from PIL import Image

from tests.serving import serving, write

MODELS = """
from __future__ import annotations
import asyncio, datetime, enum, msgspec
from dataclasses import dataclass
from typing import Annotated, Literal

import carpool, numpy as np
from PIL import Image
from holding import hold

@dataclass
class Review:
    text: str
    stars: int = 3

@carpool.model(max_batch_size=8, headers=["X-Tenant"], example=Review("fine"))
class Reviews:
    def __init__(self, suffix="!"):
        self.suffix = suffix

    async def __call__(
        self, reviews: list[Review], *, top_k: int = 2, case: Literal["up", "down"] = "up",
        tags: list[int] | None = None, contexts: list[carpool.Context],
    ):
        await asyncio.sleep(0)
        if reviews[0].text == "hold":
            hold()
        for review, context in zip(reviews, contexts, strict=True):
            context.response_headers["X-Seen"] = review.text if review.stars == 0 else str(context.headers)
        change = str.upper if case == "up" else str.lower
        return [Review(change(r.text[:top_k]) + self.suffix, r.stars + sum(tags or [])) for r in reviews]

@carpool.model
def mean(rows: np.ndarray):
    if rows.shape == (1,):
        hold()
        return rows
    return {"mean": rows.mean(axis=1), "kind": [rows.dtype.kind] * len(rows)}

@carpool.model
def size(images: list[Image.Image]):
    return [list(image.size) for image in images]

class Mode(enum.Enum):
    FAST = "fast"

@carpool.model
def picky(
    texts: list[str], *, mode: Mode, day: datetime.date, share: Annotated[float, msgspec.Meta(gt=0, lt=1)],
    box: tuple[int, int], extra: dict, side: Literal["left"] | None,
):
    yield texts
"""
# In a file of its own, so that only one worker imports pandas.
TABLE = """
from typing import Annotated
import carpool, pandas as pd
from holding import hold

@carpool.model
def ratio(rows: Annotated[pd.DataFrame, carpool.Columns({"b": float, "a": float})]):
    if rows.a[0] == -1:
        hold()
    return pd.DataFrame({"ratio": rows.iloc[:, 0] / rows.iloc[:, 1]}).sort_values("ratio")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with serving(folder, write(folder, "table.py", TABLE), source=MODELS) as server:
        yield server


def reviews_together(server, *calls, queued=None):
    return server.together(partial(server.post, "/reviews", json={"text": "hold"}), calls, queued)


def test_items_of_the_users_own_type_share_a_call_and_a_wrong_one_fails_alone(server):
    bodies = [{"text": "good"}, {"text": "bad", "stars": "many"}, {"text": "fine", "stars": 5}]
    good, bad, fine = reviews_together(server, *(partial(server.post, "/reviews", json=b) for b in bodies))
    assert (good.json(), fine.json()) == ({"text": "GO!", "stars": 3}, {"text": "FI!", "stars": 5})
    assert good.headers["x-batch-size"] == "2"
    assert (bad.status_code, "stars" in bad.json()["error"]) == (400, True)


def test_only_equal_parameters_share_a_call(server):
    queries = ["top_k=1", "top_k=3", "", "top_k=2&case=up", "case=down&tags=1&tags=2", "case=sideways"]
    calls = [partial(server.post, f"/reviews?{query}", json={"text": "Text"}) for query in queries]
    *replies, wrong = reviews_together(server, *calls)
    assert [reply.json()["text"] for reply in replies] == ["T!", "TEX!", "TE!", "TE!", "te!"]
    assert [reply.headers["x-batch-size"] for reply in replies] == ["1", "1", "2", "2", "1"]
    assert replies[4].json()["stars"] == 6
    assert (wrong.status_code, "case" in wrong.text) == (400, True)


def test_a_request_over_the_size_limit_is_split_and_rejoined(server):
    items = [{"text": f"{n:02}"} for n in range(50)]
    reply = server.post("/reviews", json=items, headers={"Bentoml-Is-Batch-Request": "true"})
    assert [row["text"] for row in reply.json()] == [f"{n:02}!" for n in range(50)]
    assert int(reply.headers["x-batch-size"]) <= 8
    assert reply.headers["x-seen"] == "{}"


def test_each_row_has_its_own_context(server):
    calls = [
        partial(server.post, "/reviews", json={"text": "a"}, headers={"x-tenant": who, "x-other": "1"})
        for who in ("one", "two")
    ]
    replies = reviews_together(server, *calls)
    assert [reply.headers["x-seen"] for reply in replies] == ["{'x-tenant': 'one'}", "{'x-tenant': 'two'}"]


def test_a_callers_text_cannot_become_a_header(server):
    reply = server.post("/reviews", json={"text": "a\r\nset-cookie: x", "stars": 0})
    assert reply.status_code == 500
    assert "set-cookie" not in reply.headers


def test_arrays_are_neither_padded_nor_converted_for_a_neighbour(server):
    calls = [
        partial(server.post, "/mean", json=[[2, 4]]),
        partial(server.post, "/mean", json=[[1, 1, 1, 1]]),
        partial(server.post, "/mean", json=[[1.5, 2]]),
        partial(server.post, "/v1/models/mean:predict", json={"instances": [[4, 6], [0, 2]]}),
        partial(server.post, "/v1/models/mean:predict", json={"inputs": [[8, 8]]}),
    ]
    replies = server.together(partial(server.post, "/mean", json=[0]), calls)
    assert [reply.json() for reply in replies] == [
        [{"mean": 3.0, "kind": "i"}],
        [{"mean": 1.0, "kind": "i"}],
        [{"mean": 1.75, "kind": "f"}],
        {"predictions": [{"mean": 5.0, "kind": "i"}, {"mean": 1.0, "kind": "i"}]},
        {"outputs": {"mean": [8.0], "kind": ["i"]}},
    ]
    assert replies[0].headers["x-batch-size"] == "4"


def test_instances_may_be_one_row(server):
    one = {"Bentoml-Is-Batch-Request": "false"}
    reply = server.post("/v1/models/mean:predict", json={"instances": [1, 3]}, headers=one)
    assert reply.json() == {"predictions": {"mean": 2.0, "kind": "i"}}


def test_tables_in_every_form_share_one_frame_even_if_the_model_sorts_it(server):
    split = {"columns": ["a", "b"], "index": ["mine"], "data": [[1, 7]]}
    calls = [
        partial(server.post, "/ratio", json={"a": 1, "b": 10}),
        partial(server.post, "/ratio", json={"b": 9, "a": 1.0}),
        partial(server.post, "/ratio", content="a,b\n1,8\n2,4\n", headers={"content-type": "text/csv"}),
        partial(server.post, "/ratio", json=split, headers={"x-output-orient": "index"}),
        partial(server.post, "/ratio", json={"b": 10}),
    ]
    *replies, lacking = server.together(partial(server.post, "/ratio", json={"a": -1, "b": 1}), calls, 4)
    assert [reply.json() for reply in replies] == [
        {"ratio": 10.0},
        {"ratio": 9.0},
        [{"ratio": 8.0}, {"ratio": 2.0}],
        {"mine": {"ratio": 7.0}},
    ]
    assert {reply.headers["x-batch-size"] for reply in replies} == {"5"}
    assert (lacking.status_code, "'a'" in lacking.json()["error"]) == (400, True)


def test_images_raw_in_forms_and_as_base64(server):
    file = io.BytesIO()
    Image.new("RGB", (5, 3)).save(file, "PNG")
    png = file.getvalue()
    assert server.post("/size", content=png).json() == [5, 3]
    assert server.post("/size", files=[("f", png), ("f", png)]).json() == [[5, 3], [5, 3]]
    instances = {"instances": [{"b64": base64.b64encode(png).decode()}]}
    assert server.post("/v1/models/size:predict", json=instances).json() == {"predictions": [[5, 3]]}
    assert server.post("/size", content=png[:40]).status_code == 400


def test_the_banner_has_a_curl_line_that_works_for_each_model_whose_input_is_known(server):
    Image.new("RGB", (5, 3)).save(server.folder / "YOUR_FILE.jpg")
    write(server.folder, "YOUR_FILE.json", "[[1, 2]]")
    lines = re.findall(r"curl .*", server.log)
    assert sum("YOUR_FILE" not in line for line in lines) == 4
    for line in lines:
        ran = subprocess.run(f"{line} -s --noproxy '*'", shell=True, cwd=server.folder, capture_output=True)
        assert (ran.returncode, b"error" in ran.stdout) == (0, False), (line, ran.stdout)


def test_metrics_count_what_happened(server):
    names = ["request_seconds_count", "queue_seconds_count", "model_seconds_count", "batch_size_sum"]
    before = [server.metric(f"carpool_{name}", model="mean") for name in names]
    refused = server.metric("carpool_requests_total", model="mean", status="400")
    server.post("/mean", json=[[1], [2], [3]])
    server.post("/mean", content=b"[")
    server.post("/made-up-name", json=1)
    after = [server.metric(f"carpool_{name}", model="mean") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [1, 1, 1, 3]
    assert server.metric("carpool_requests_total", model="mean", status="400") == refused + 1
    assert server.metric("carpool_batch_cap", model="reviews") <= 8
    assert "made-up-name" not in server.get("/metrics").text
