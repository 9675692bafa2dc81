"""HTTP/1.1 behaviour, the same on the express lane and on the ASGI app under plain uvicorn."""

import gzip
import http.client
import re
import zlib

import pytest

from tests.serving import serving, wait_until
from tests.wire import Wire, head, post

MODELS = """
import carpool
from holding import hold

@carpool.model
class Echo:
    def __init__(self):
        self.seen = []

    def __call__(self, items, *, times: int = 1):
        if "hold" in items:
            hold()
        self.seen += [item for item in items if str(item).startswith("note")]
        return [self.seen if item == "seen" else item * times for item in items]
"""


@pytest.fixture(scope="module", params=["express", "asgi"])
def server(request, tmp_path_factory):
    limits = {"max_body_bytes": 2_000_000, "max_inflated_bytes": 3_000_000, "max_queue": 4}
    with serving(tmp_path_factory.mktemp("http"), source=MODELS, lane=request.param, **limits) as server:
        yield server


@pytest.fixture
def wire(server):
    with Wire(server.port) as wire:
        yield wire


def test_one_connection_serves_inference_and_other_routes_in_turn(wire):
    for word in ("aa", "bb", "cc"):
        assert wire.send(post("/echo", word)).read().json() == word
        assert wire.send(head("/healthz", method="GET")).read().json() == {"live": True}


def test_replies_say_how_they_were_served(server):
    reply = server.post("/echo", json="a", headers={"x-request-id": "r-1"})
    assert reply.headers["x-batch-size"] == "1"
    assert reply.headers["x-request-id"] == "r-1"
    assert re.fullmatch(r"queue;dur=[\d.]+, model;dur=[\d.]+", reply.headers["server-timing"])
    assert reply.headers["date"].endswith("GMT")


def test_a_request_may_arrive_a_byte_at_a_time(wire):
    for _ in range(2):
        for byte in post("/echo?times=2", "ab"):
            wire.send(bytes([byte]))
        assert wire.read().json() == "abab"


def test_chunked_bodies_with_extensions_and_trailers(wire):
    body = b'2;note=x\r\n"a\r\n3\r\nbc"\r\n0\r\nX-Checksum: 1\r\n\r\n'
    assert wire.send(head("/echo", "Transfer-Encoding: chunked") + body).read().json() == "abc"
    assert wire.send(post("/echo", "next")).read().json() == "next"


def test_pipelined_requests_are_answered_in_order(server, wire):
    wire.send(post("/echo", "warm")).read()
    wire.send(post("/echo", "hold"))
    server.gate.wait_held()
    wire.send(head("/healthz", method="GET") + post("/nobody", 1) + post("/echo", "next") * 200)
    server.gate.release()
    assert wire.read().json() == "hold"
    assert wire.read().json() == {"live": True}
    assert wire.read().status == 404
    assert [wire.read().json() for _ in range(200)] == ["next"] * 200


def test_expect_continue(wire):
    wire.send(head("/echo", "Content-Length: 4", "Expect: 100-continue"))
    assert wire.read().status == 100
    assert wire.send(b'"hi"').read().json() == "hi"


@pytest.mark.parametrize(("path", "length", "status"), [("/nobody", 4, 404), ("/echo", 10**9, 413)])
def test_a_doomed_upload_is_refused_before_it_is_sent(wire, path, length, status):
    assert wire.send(head(path, f"Content-Length: {length}", "Expect: 100-continue")).read().status == status


def test_an_h2c_offer_is_ignored(wire):
    offer = (
        "Connection: Upgrade, HTTP2-Settings",
        "Upgrade: h2c",
        "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA",
    )
    for word in ("first", "again"):
        assert wire.send(post("/echo", word, *offer)).read().json() == word
    assert wire.send(head("/healthz", *offer, method="GET")).read().status == 200


@pytest.mark.parametrize(("lines", "version"), [(["Connection: close"], "1.1"), ([], "1.0")])
def test_the_connection_closes_when_the_client_asks(server, lines, version):
    for _ in range(2):
        with Wire(server.port) as wire:
            assert wire.send(post("/echo", "bye", *lines, version=version)).read().json() == "bye"
            assert wire.rest() == b""


def test_head_has_no_body(wire):
    assert wire.send(head("/healthz", method="HEAD")).read(bodiless=True).status == 200
    assert wire.send(post("/echo", "next")).read().json() == "next"


@pytest.mark.parametrize(
    "data",
    [
        b"NONSENSE\r\n\r\n",
        head("/echo", "Content-Length: 3", "Content-Length: 4") + b"1234",
        head("/echo", "Content-Length: -1"),
        head("/echo", "Transfer-Encoding: chunked") + b"zz\r\n",
    ],
)
def test_malformed_framing_is_refused_and_closed(wire, data):
    assert wire.send(data).read().status == 400
    assert wire.rest() == b""


def test_the_body_limit_is_named(server):
    large = b'"' + b"x" * 2_000_000 + b'"'
    for content in (large, iter([large[:1_500_000], large[1_500_000:]])):
        reply = server.post("/echo", content=content)
        assert reply.status_code == 413
        assert "max_body_bytes" in reply.json()["error"]


def test_a_large_body_comes_back_whole(server):
    text = "é" * 300_000
    assert server.post("/echo?times=3", json=text).json() == text * 3


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(server, coding, pack):
    assert server.post("/echo", content=pack(b'"hi"'), headers={"content-encoding": coding}).json() == "hi"
    bomb = server.post("/echo", content=pack(b" " * 4_000_000), headers={"content-encoding": coding})
    assert (bomb.status_code, "max_inflated_bytes" in bomb.text) == (413, True)


@pytest.mark.parametrize(
    ("path", "headers", "body", "status", "cause"),
    [
        ("/echo", {}, b"{", 400, "JSON"),
        ("/echo", {}, b"", 400, "empty"),
        ("/echo", {}, b"[" * 5000 + b"]" * 5000, 413, "max_json_depth"),
        ("/echo", {"content-type": "video/mp4"}, b"1", 415, "video/mp4"),
        ("/echo", {"content-encoding": "br"}, b"1", 415, "br"),
        ("/echo", {"x-timeout-ms": "soon"}, b"1", 400, "x-timeout-ms"),
        ("/echo", {"x-priority": "-1"}, b"1", 400, "x-priority"),
        ("/echo", {"x-orient": "sideways"}, b"1", 400, "x-orient"),
        ("/echo?tims=2", {}, b"1", 400, "times"),
        ("/echo?times=two", {}, b"1", 400, "times"),
        ("/ecko", {}, b"1", 404, "echo"),
        ("/v1/models/echo:predict", {}, b"{}", 400, "instances"),
        ("/v1/models/echo/versions/9:predict", {}, b"{}", 404, "version"),
    ],
)
def test_bad_requests_name_their_cause(server, path, headers, body, status, cause):
    reply = server.post(path, content=body, headers=headers)
    assert reply.status_code == status
    assert cause in reply.json()["error"]


def test_other_methods(server):
    assert server.get("/echo").status_code == 405
    assert server.get("/nothing-here").status_code == 404


def test_a_client_that_sends_head_and_body_apart(server):
    client = http.client.HTTPConnection("127.0.0.1", server.port)
    for word in ("aa", "bb"):
        client.request("POST", "/echo", f'"{word}"', {"Content-Type": "application/x-www-form-urlencoded"})
        assert client.getresponse().read() == f'"{word}"'.encode()
    client.close()


def test_callers_that_leave_never_reach_the_model(server):
    with Wire(server.port) as running, Wire(server.port) as queued, Wire(server.port) as uploading:
        running.send(post("/echo", "hold"))
        server.gate.wait_held()
        queued.send(post("/echo", "note: queued"))
        uploading.send(post("/echo", "note: uploading")[:-3])
        staying = server.later(server.post, "/echo", json="note: staying")
        server.wait_queued(2)
    server.wait_queued(1)
    server.gate.release()
    assert staying.result().json() == "note: staying"
    assert server.post("/echo", json="seen").json() == ["note: staying"]
    wait_until(lambda: server.metric("carpool_running_requests") == 0)


def test_a_deadline_passes_on_time_while_a_call_runs(server):
    running = server.later(server.post, "/echo", json="hold")
    server.gate.wait_held()
    assert server.post("/echo", json="late", headers={"x-timeout-ms": "50"}).status_code in (503, 504)
    assert server.get("/healthz").status_code == 200
    server.gate.release()
    assert running.result().status_code == 200


def test_a_full_queue_refuses_at_once(server):
    running = server.later(server.post, "/echo", json="hold")
    server.gate.wait_held()
    waiting = [server.later(server.post, "/echo", json="wait") for _ in range(4)]
    server.wait_queued(4)
    refused = server.post("/echo", json="extra")
    server.gate.release()
    assert refused.status_code == 503
    assert int(refused.headers["retry-after"]) >= 1
    assert [future.result().status_code for future in [running, *waiting]] == [200] * 5
