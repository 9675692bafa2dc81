import gzip
import json
import socket
from functools import partial

import httpx
import pytest

from tests.gateway.sidecar.rig import ONE_CALL_AT_ONCE, in_one_batch, plain_upstream, predict, sidecar
from tests.serving import serving, wait_until, write


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with plain_upstream(tmp_path_factory.mktemp("upstream")) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def front(upstream, tmp_path_factory):
    routes = ["--batch-route", "/classify,texts,labels", "--batch-route", "/upper"]
    arguments = ["--upstream", upstream.url, "--ignore-header", "X-Shop", *routes, *ONE_CALL_AT_ONCE]
    with sidecar(tmp_path_factory.mktemp("front"), *arguments, env={"CARPOOL_API_KEYS": "k"}) as server:
        server.http.headers["x-carpool-key"] = "k"
        yield server


@pytest.fixture
def batch(front, upstream):
    """Runs calls as one batch. Returns their replies, and the calls that the upstream got."""

    def run(calls, model="echo", send=None):
        send = send or partial(predict, front, model=model)
        send(["first"])
        upstream.get("/calls")
        replies = in_one_batch(front, upstream, partial(send, ["hold"]), calls)
        return replies, json.loads(upstream.get("/calls").text)

    return run


def asking(front, requests, model="echo"):
    return [partial(predict, front, rows, model) for rows in requests]


def predictions(replies):
    return [reply.json()["predictions"] for reply in replies]


def test_requests_share_a_call_and_get_what_they_would_directly(front, upstream, batch):
    requests = [["a"], ["b", "c", "d"], ["é\u2028", '"]']]
    replies, calls = batch(asking(front, requests))
    assert [call["rows"] for call in calls] == [[row for rows in requests for row in rows]]
    assert [reply.json() for reply in replies] == [predict(upstream, rows).json() for rows in requests]
    assert {(reply.headers["x-batch-size"], reply.headers["x-model"]) for reply in replies} == {
        ("6", "plain")
    }
    assert front.metric("carpool_requests_total", model="echo", status="200") >= 4


def test_nan_and_compressed_bodies_are_merged_too(front, batch):
    path, zipped = "/v1/models/zipped:predict", {"content-encoding": "gzip"}
    plain = partial(front.post, path, content=b'{"instances": [[NaN, -Infinity]]}')
    packed = partial(
        front.post, path, content=gzip.compress(b'{"instances": [[1e-320, 0.1]]}'), headers=zipped
    )
    replies, calls = batch([plain, packed], "zipped")
    assert len(calls) == 1
    assert b'"predictions":[[NaN, -Infinity]]' in replies[0].content
    assert replies[1].json()["predictions"] == [[1e-320, 0.1]]


def test_a_neighbour_cannot_change_a_rows_type_or_shape(front, upstream, batch):
    requests = [[[1, 2]], [[1.5, 2]], [[3, "web"]], [[1, 2, 3]], [[7, 8]]]
    replies, calls = batch(asking(front, requests, "arrays"), "arrays")
    assert predictions(replies) == predictions(predict(upstream, rows, "arrays") for rows in requests)
    assert sorted(len(call["rows"]) for call in calls) == [1, 1, 1, 2]


def test_credentials_queries_and_parameters_keep_requests_apart(front, batch):
    path = "/v1/models/echo:predict"
    tracing = {"x-request-id": "7", "traceparent": "00-1", "user-agent": "other", "x-shop": "north"}
    replies, calls = batch(
        [
            partial(predict, front, ["plain"]),
            partial(predict, front, ["traced"], headers=tracing),
            partial(predict, front, ["ann 1"], headers={"authorization": "Bearer ann"}),
            partial(predict, front, ["ann 2"], headers={"authorization": "Bearer ann"}),
            partial(predict, front, ["bob"], headers={"authorization": "Bearer bob"}),
            partial(predict, front, ["tenant"], headers={"x-tenant": "t"}),
            partial(predict, front, ["query"], params={"key": "q"}),
            partial(front.post, path, json={"instances": ["signed"], "signature_name": "other"}),
            partial(front.post, path, json={"instances": ["top"], "parameters": {"k": 3}}),
        ]
    )
    by_rows = {"+".join(call["rows"]): call for call in calls}
    assert by_rows.keys() == {"plain+traced", "ann 1+ann 2", "bob", "tenant", "query", "signed", "top"}
    assert by_rows["ann 1+ann 2"]["headers"]["authorization"] == "Bearer ann"
    assert by_rows["query"]["query"] == "key=q"
    assert not any("x-carpool-key" in call["headers"] for call in calls)
    assert [reply.headers.get("x-request-id") for reply in replies[:2]] == [None, "7"]
    assert replies[-1].json()["asked"] == {"k": 3}


def test_only_the_culprits_get_the_upstreams_errors(front, upstream, batch):
    requests = [["a"], ["status 422"], ["b"], ["c"], ["status 500"], ["d"]]
    replies, _ = batch(asking(front, requests))
    direct = [predict(upstream, rows) for rows in requests]
    assert [reply.status_code for reply in replies] == [200, 422, 200, 200, 500, 200]
    assert [reply.json() for reply in replies] == [reply.json() for reply in direct]
    assert replies[1].headers["x-why"] == "marked"
    assert front.metric("carpool_requests_total", model="echo", status="422") == 1


def test_a_reply_with_too_few_results_is_not_sliced(front, batch):
    replies, calls = batch(asking(front, [["a"], ["drop", "b"], ["c"]], "drops"), "drops")
    assert predictions(replies) == [["a"], ["b"], ["c"]]
    assert [call["rows"] for call in calls[1:]] == [["a"], ["drop", "b"], ["c"]]


def test_a_fixed_number_of_results_is_not_mistaken_for_one_a_row(front, batch):
    front.post("/v1/models/pair:predict", json={"instances": ["x", "y"]})  # Matches, by chance.
    replies, _ = batch(asking(front, [["a"], ["b"]], "pair"), "pair")
    assert predictions(replies) == [["a", 1], ["b", 1]]
    assert [reply.headers["x-batch-size"] for reply in replies] == ["1", "1"]


@pytest.mark.parametrize("model", ["payload", "worded", "silent"])
def test_an_upstreams_limit_lowers_the_cap(front, batch, model):
    requests = [[f"{number}a", f"{number}b"] for number in range(4)]
    for _ in range(3):
        replies, calls = batch(asking(front, requests, model), model)
        assert predictions(replies) == requests
    assert [len(call["rows"]) for call in calls] == [4, 4]
    assert predict(front, list("abcdefghij"), model).json()["predictions"] == list("abcdefghij")


def test_a_large_request_is_split_unless_the_upstream_needs_it_whole(front, upstream):
    rows = list(range(300))
    upstream.get("/calls")
    assert predict(front, rows).json()["predictions"] == rows
    assert [len(call["rows"]) for call in upstream.get("/calls").json()] == [256, 44]
    assert predict(front, rows, "whole").json()["predictions"] == rows


def test_a_body_of_megabytes_is_merged_on_threads(front, batch):
    requests = [["a" * (3 << 20)], ["b" * (3 << 20)]]
    replies, calls = batch(asking(front, requests))
    assert (predictions(replies), len(calls)) == (requests, 1)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_upstream_gets_the_same_batch_again(front, batch, status):
    requests = [["a"], [f"busy {status}"], ["b"]]
    replies, calls = batch(asking(front, requests))
    assert predictions(replies) == requests
    assert [len(call["rows"]) for call in calls] == [3, 3, 3]


def test_a_spent_quota_is_passed_on_and_stops_nobody_else(front, upstream):
    poor = {"authorization": "poor"}
    upstream.get("/calls")
    for rows in (["quota"], ["too soon"]):
        reply = predict(front, rows, headers=poor)
        assert reply.status_code == 429 and int(reply.headers["retry-after"]) > 50
    assert predict(front, ["rich"]).status_code == 200
    assert [call["rows"] for call in upstream.get("/calls").json()] == [["quota"], ["rich"]]


def test_embeddings_are_reindexed_and_usage_is_shared_out(front, upstream, batch):
    def embed(texts, server=front):
        return server.post("/v1/embeddings", json={"model": "mini", "input": texts})

    requests = ["one text", ["a", "longer text", "bc"], ["dd"]]
    replies, calls = batch([partial(embed, texts) for texts in requests], send=embed)
    assert len(calls) == 1
    for texts, reply in zip(requests, replies, strict=True):
        direct = embed(texts, upstream).json()
        assert reply.json() == {**direct, "data": direct["data"][::-1]}
    assert front.metric("carpool_batch_size_count", model="mini") >= 2


def test_a_batch_route_slices_lists_of_rows_and_copies_constant_ones(front, upstream, batch):
    def classify(texts, server=front, **fields):
        return server.post("/classify", json={"texts": texts, **fields})

    calls = [partial(classify, ["a"]), partial(classify, ["bb", "ccc"]), partial(classify, ["d"], times=2)]
    replies, seen = batch(calls, send=classify)
    assert sorted(len(call["rows"]) for call in seen) == [1, 3]  # As many rows as there are classes.
    assert [reply.json() for reply in replies] == [call(server=upstream).json() for call in calls]


def test_a_batch_route_of_bare_lists(front, batch):
    def upper(texts):
        return front.post("/upper", json=texts)

    replies, calls = batch([partial(upper, ["a"]), partial(upper, ["b", "c"])], send=upper)
    assert ([reply.json() for reply in replies], len(calls)) == ([["A"], ["B", "C"]], 1)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[1]", b'{"instances": []}', b'{"instances": ["a"], "unheard_of": 1}', b"\xff\xfe{\x00"],
)
def test_what_cannot_be_merged_gets_the_upstreams_own_answer(front, upstream, body):
    through, direct = (server.post("/v1/models/echo:predict", content=body) for server in (front, upstream))
    assert (through.status_code, through.content) == (direct.status_code, direct.content)
    assert "x-batch-size" not in through.headers


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PUT", "DELETE"])
def test_other_requests_pass_through_untouched(front, method):
    body = bytes(range(256)) * 20_000 if method in ("POST", "PUT") else b""
    content = iter([body[:5], body[5:]]) if method == "PUT" else body
    headers = {"authorization": "Basic x", "connection": "x-hop", "x-hop": "1"}
    reply = front.http.request(method, "/echo/a%2Fb/..%20c?x=%26&x=2", content=content, headers=headers)
    front.http.cookies.clear()
    seen = json.loads(reply.headers["x-seen"])
    assert (reply.status_code, reply.content, reply.headers["content-type"]) == (
        201,
        body,
        "application/x-odd",
    )
    assert (seen["method"], seen["target"], seen["query"]) == (method, "/echo/a%2Fb/..%20c", "x=%26&x=2")
    assert seen["headers"]["authorization"] == "Basic x"
    assert not {"x-hop", "x-carpool-key"} & seen["headers"].keys()
    assert len(reply.headers.get_list("set-cookie")) == 2


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("GET", "/events", None), ("POST", "/classify", {"texts": ["a"], "stream": True})],
)
def test_a_stream_arrives_as_it_is_made(front, upstream, method, path, body):
    with front.http.stream(method, path, json=body) as reply:
        lines = (line for line in reply.iter_lines() if line)
        assert next(lines) == "data: first"
        upstream.gate.wait_held()
        upstream.gate.release()
        assert list(lines) == ["data: second"]


def test_redirects_are_passed_on_and_not_followed(front):
    reply = front.get("/moved")
    assert (reply.status_code, reply.headers["location"]) == (307, "/calls")
    assert front.post("/v1/models/moved/versions/1:predict", json={"instances": [1]}).status_code == 307


def test_our_routes_are_under_one_prefix_and_all_but_health_need_the_key(front):
    assert front.get("/metrics").json() == {"detail": "Not Found"}
    assert "error" in front.get("/_carpool/nothing").json()
    assert front.get("/ui").status_code == 404
    assert {front.get(f"/_carpool/{page}").status_code for page in ("ui", "ui/state", "openapi.json")} == {
        200
    }
    wrong = {"x-carpool-key": "wrong", "authorization": "Bearer k"}
    statuses = [front.get(path, headers=wrong).status_code for path in ("/calls", "/_carpool/metrics")]
    assert [*statuses, predict(front, ["a"], headers=wrong).status_code] == [401, 401, 401]
    assert [front.get(path, headers=wrong).status_code for path in ("/health", "/_carpool/readyz")] == [
        200,
        200,
    ]


def test_our_key_is_a_password_only_on_our_own_routes(front):
    with httpx.Client(base_url=front.url, auth=("", "k"), trust_env=False) as browser:
        own, passed = browser.get("/_carpool/ui"), browser.get("/calls")
    assert (own.status_code, passed.status_code) == (200, 401)
    assert "Basic" not in passed.headers["www-authenticate"]


def test_a_deadline_and_a_departed_caller_never_reach_the_upstream(front, upstream):
    predict(front, ["first"])
    held = front.later(predict, front, ["hold"])
    upstream.gate.wait_held()
    upstream.get("/calls")
    assert predict(front, ["late"], headers={"x-timeout-ms": "20"}).status_code in (503, 504)
    with socket.create_connection(("127.0.0.1", front.port)) as leaving:
        head = b"POST /v1/models/echo:predict HTTP/1.1\r\nx-carpool-key: k\r\ncontent-length: 17\r\n\r\n"
        leaving.sendall(head + b'{"instances":[1]}')
        front.wait_queued(1)
    front.wait_queued(0)
    upstream.gate.release()
    assert held.result().status_code == 200
    assert upstream.get("/calls").json() == []


def test_readiness_follows_the_upstream(front, upstream):
    upstream.post("/ready/false")
    wait_until(lambda: front.get("/_carpool/readyz").status_code == 503)
    waiting = front.later(predict, front, ["patient"])
    front.wait_queued(1)
    front.post("/ready/true")  # What is not inference still gets through.
    assert waiting.result().json()["predictions"] == ["patient"]
    assert front.get("/_carpool/readyz").status_code == 200


def test_a_lone_request_that_is_sent_ahead_gets_the_same_answers(upstream, tmp_path):
    def is_sent_ahead():
        return predict(eager, ["lone request"] * 3).headers["server-timing"].startswith("queue;dur=0.000")

    with sidecar(tmp_path, "--upstream", upstream.url, "--max-batch-size", "4") as eager:
        path = "/v1/models/echo:predict"
        for body, sent in [
            ({"instances": ["a"]}, 1),
            ({"instances": ["status 422"]}, 1),
            ({"instances": ["a"], "unheard_of": 1}, 1),
            ({"instances": list("abcde")}, None),  # Sent whole before it was known to need splitting.
        ]:
            wait_until(is_sent_ahead)
            upstream.get("/calls")
            through = eager.post(path, json=body)
            assert sent is None or len(upstream.get("/calls").json()) == sent
            direct = upstream.post(path, json=body)
            assert (through.status_code, through.json()) == (direct.status_code, direct.json())
        assert eager.metric("carpool_requests_total", status="422") == 1
        assert eager.metric("carpool_running_requests") == 0


def test_a_model_in_carpool_toml_may_be_an_upstream(upstream, tmp_path):
    config = f"""
        [models.echo]
        target = ["{upstream.url}/v1/models/echo:predict"]
        workers = 1
        max_wait_ms = 0
        init = {{ headers = {{ authorization = "Bearer ours" }} }}
        [models.mini]
        target = "{upstream.url}/v1/embeddings"
        [models.total]
        target = "{upstream.url}/invocations"
        [models.label]
        target = "{upstream.url}/classify"
        init = {{ request_field = "texts", response_field = "labels" }}
        [models.pair]
        target = "{upstream.url}/v1/models/pair:predict"
    """
    with serving(tmp_path, write(tmp_path, "carpool.toml", config)) as server:
        server.post("/echo", json="first")
        upstream.get("/calls")
        tensor = {"name": "x", "shape": [2], "datatype": "BYTES", "data": ["d", "e"]}
        calls = [
            partial(server.post, "/echo", json="a"),
            partial(predict, server, ["b", "c"]),
            partial(server.post, "/v2/models/echo/infer", json={"inputs": [tensor]}),
            partial(server.post, "/echo", json="status 422"),
            partial(server.post, "/echo", json="status 500"),
        ]
        native, rows, tensors, bad, broken = in_one_batch(
            server, upstream, partial(server.post, "/echo", json="hold"), calls
        )
        first = upstream.get("/calls").json()[0]
        assert (len(first["rows"]), first["headers"]["authorization"]) == (7, "Bearer ours")
        assert (native.json(), rows.json()) == ("a", {"predictions": ["b", "c"]})
        assert tensors.json()["outputs"][0]["data"] == ["d", "e"]
        assert (bad.status_code, broken.status_code) == (400, 502)
        assert "cannot take ['status 422']" in bad.json()["error"]
        assert server.post("/mini", json="four").json() == [4, 0.1]
        assert server.post("/total", json={"a": 1, "b": 2}).json() == 3
        assert server.post("/label?times=2", json="ab").json() == "ABAB"
        assert server.post("/pair", json="a").status_code == 502


def test_callers_model_names_cannot_grow_the_metrics_without_limit(front):
    for number in range(5):
        assert predict(front, ["a"], f"unknown{number}").status_code == 404
    assert "unknown" not in front.get("/_carpool/metrics").text
    for number in range(70):
        assert predict(front, ["a"], f"known{number}").json()["predictions"] == ["a"]
    assert len(front.get("/_carpool/readyz").json()["models"]) == 64
