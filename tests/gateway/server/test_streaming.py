import json

import pytest

from tests.serving import serving, wait_until

MODELS = """
import carpool, numpy as np
from holding import hold

@carpool.model
def count(limits: list[int]):
    if limits == [0]:
        hold()
    for step in range(max(limits) + 1):
        if step == 3 and 20 in limits:
            hold()
        if step == 1 and 13 in limits:
            yield [ValueError("unlucky") if n == 13 else f"{step} " for n in limits]
        elif step == 2 and 66 in limits:
            raise ValueError("secret 66")
        else:
            yield [f"{step} " if step < limit else carpool.DONE for limit in limits]

@carpool.model
async def endless(sizes: list[int]):
    while True:
        yield ["x" * size if size else carpool.DONE for size in sizes]
"""


@pytest.fixture(scope="module", params=["express", "asgi"])
def server(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("streams"), source=MODELS, lane=request.param) as server:
        yield server


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def together(server, *limits):
    calls = [lambda limit=limit: server.post("/count", json=limit) for limit in limits]
    return server.together(lambda: server.post("/count", json=0), calls)


def test_chunks_arrive_as_made_and_a_short_stream_closes_early(server):
    blocker = server.later(server.post, "/count", json=0)
    server.gate.wait_held()
    short = server.later(server.post, "/count", json=2)
    request = server.http.build_request("POST", "/count", json=20, headers={"accept-encoding": "gzip"})
    long = server.later(server.http.send, request, stream=True)
    server.wait_queued(2)
    server.gate.release()
    server.gate.wait_held()
    assert events(blocker.result()) == []
    assert events(short.result()) == ["0 ", "1 "]
    assert short.result().headers["x-batch-size"] == "2"
    assert short.result().headers["content-type"] == "text/event-stream"
    lines = filter(None, long.result().iter_lines())
    assert [next(lines) for _ in range(3)] == ['data: "0 "', 'data: "1 "', 'data: "2 "']
    server.gate.release()
    assert len(list(lines)) == 17


def test_a_rows_own_error_is_an_event_for_it_alone(server):
    unlucky, other = together(server, 13, 3)
    assert events(unlucky) == ["0 ", {"error": "unlucky"}]
    assert "event: error\n" in unlucky.text
    assert events(other) == ["0 ", "1 ", "2 "]


def test_a_stream_that_has_begun_is_not_run_again_nor_shown_a_neighbours_error(server):
    _, other = together(server, 66, 5)
    assert events(other)[:2] == ["0 ", "1 "]
    assert len(events(other)) == 3
    assert "error" in events(other)[2]
    assert "secret" not in other.text


def test_a_caller_that_does_not_stream_gets_the_chunks_gathered(server):
    assert server.post("/count", json=3, headers={"accept": "application/json"}).json() == "0 1 2 "
    reply = server.post("/v1/models/count:predict", json={"instances": [1, 2]})
    assert reply.json() == {"predictions": ["0 ", "0 1 "]}


def test_a_request_of_several_rows_streams_lists(server):
    reply = server.post("/count", json=[1, 2], headers={"bentoml-is-batch-request": "true"})
    assert events(reply) == [["0 ", "0 "], [None, "1 "]]


def test_an_error_before_the_first_chunk_has_its_own_status(server):
    assert server.post("/count", json="three").status_code == 400


def test_a_departed_reader_frees_the_model(server):
    with server.http.stream("POST", "/endless", json=1) as response:
        assert next(response.iter_lines()) == 'data: "x"'
    assert server.post("/endless", json=0).status_code == 200


def test_a_reader_that_never_reads_is_dropped(server):
    with server.http.stream("POST", "/endless", json=100_000):
        wait_until(lambda: server.metric("carpool_requests_total", model="endless", status="408") == 1)
        assert server.post("/endless", json=0).status_code == 200
