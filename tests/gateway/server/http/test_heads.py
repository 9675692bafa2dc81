"""Requests share a plan, yet each request keeps its own."""

import json

import pytest

from tests.serving import serving
from tests.wire import Wire, post

MODEL = """
import carpool

@carpool.model(headers=["traceparent", "x-forwarded-for", "x-tenant"])
def who(items, *, contexts: list[carpool.Context]):
    return [{"id": context.id, **context.headers} for context in contexts]
"""
KEY = "X-Api-Key: secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("heads"), source=MODEL, api_keys="secret") as server:
        yield server


@pytest.fixture
def wire(server):
    with Wire(server.port) as wire:
        yield wire


def test_each_request_keeps_its_own_labels(wire):
    for n, tenant in enumerate("aaabba"):
        lines = [f"X-Request-Id: r{n}", KEY, f"x-tenant: {tenant}", f"traceparent: 00-{n}"]
        reply = wire.send(post("/who", 1, *lines)).read()
        assert reply.json() == {"id": f"r{n}", "traceparent": f"00-{n}", "x-tenant": tenant}
        assert reply.headers["x-request-id"] == f"r{n}"


def test_so_it_does_on_other_protocols(wire):
    request = {"inputs": [{"name": "items", "shape": [1], "datatype": "INT32", "data": [1]}]}
    for n in range(3):
        reply = wire.send(post("/v2/models/who/infer", request, f"X-Request-Id: r{n}", KEY)).read().json()
        assert reply["id"] == json.loads(reply["outputs"][0]["data"][0])["id"] == f"r{n}"


def test_a_label_that_comes_twice_is_joined_every_time(wire):
    for n in range(3):
        lines = [KEY, f"X-Forwarded-For: a{n}", f"x-forwarded-for: b{n}"]
        assert wire.send(post("/who", 1, *lines)).read().json()["x-forwarded-for"] == f"a{n}, b{n}"


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["X-Request-Id: r", "X-Api-Key: wrong!"], 401),
        (["X-Request-Id: " + "r" * 300, KEY], 400),
        (["X-Request-Id: r\nContent-Length: 9", KEY], 400),
    ],
)
def test_a_remembered_head_excuses_nothing(wire, lines, status):
    for name in "ab":
        assert wire.send(post("/who", 1, f"X-Request-Id: {name}", KEY)).read().status == 200
    assert wire.send(post("/who", 1, *lines)).read().status == status
