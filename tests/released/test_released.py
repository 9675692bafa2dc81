"""What has been released keeps working. Later releases may only add to it.

`interface.json` and the files in `saved/` come from commit 3b198a6. They must never be edited or made again.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest

from tests.released import interface
from tests.serving import CARPOOL, PATIENCE, serving

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())
OPTIONAL_KINDS = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = shutil.copytree(HERE / "saved", tmp_path_factory.mktemp("released") / "saved")
    with serving(folder, "carpool.toml", "models", grpc_port=0) as server:
        server.http.headers["x-api-key"] = "released"
        yield server


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_call_that_worked_still_works(name):
    before, now = RELEASED["python"][name], interface.python_names()[name]
    if before is None:
        return
    by_position = [one for one in before if one["kind"].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    assert [one for one in before if one not in now] == []
    added = [one for one in now if one not in before]
    assert [one for one in added if one["default"] is None and one["kind"] not in OPTIONAL_KINDS] == []


def test_commands_keep_their_flags():
    now = interface.commands()
    for command, flags in RELEASED["commands"].items():
        assert set(flags) <= set(now[command]), command


def test_options_keep_their_defaults():
    now = interface.options()
    for group, defaults in RELEASED["options"].items():
        assert {name: now[group][name] for name in defaults} == defaults


def test_every_route_is_still_there(server):
    def is_routed(method, path):
        reply = server.http.request(method, path)
        return reply.status_code != 405 and not re.search(f"Not Found: {method} ", reply.text)

    assert not is_routed("GET", "/no/such/route")
    routes = [route.split() for route in RELEASED["routes"]]
    assert [route for route in routes if not is_routed(*route)] == []


def test_every_grpc_method_is_still_there(server):
    def is_implemented(channel, method):
        try:
            list(channel.stream_stream(method)(iter([b""]), PATIENCE, [("x-api-key", "released")]))
        except grpc.RpcError as error:
            return error.code() is not grpc.StatusCode.UNIMPLEMENTED
        return True

    with grpc.insecure_channel(server.wait_logged(r"gRPC: (\S+)")[1]) as channel:
        assert not is_implemented(channel, "/inference.GRPCInferenceService/NoSuchMethod")
        assert [method for method in RELEASED["grpc"] if not is_implemented(channel, method)] == []


def test_replies_keep_their_status_and_headers(server):
    now = interface.reply_headers(server)
    for kind, before in RELEASED["reply_headers"].items():
        assert set(before) <= set(now[kind]), kind


def test_metrics_keep_their_names_types_and_labels(server):
    now = interface.metrics(server)
    assert {name: now[name] for name in RELEASED["metrics"]} == RELEASED["metrics"]


def test_a_saved_configuration_opens_whole(server):
    assert server.post("/shout", json="a").json() == "A!"
    assert server.get("/v2/models/shout/config").json()["max_batch_size"] == 64
    assert server.post("/models/embed", json={"inputs": "abc"}).json() == [3, 1]


def test_a_saved_repository_opens_whole(server):
    def predict(path):
        return server.post(f"/v1/models/double{path}:predict", json={"instances": [10]}).json()["predictions"]

    assert [predict(path) for path in ("", "/versions/1", "/labels/stable", "/labels/canary")] == [
        [41],
        [21],
        [21],
        [41],
    ]
    assert server.get("/v2/models/double/config").json()["max_batch_size"] == 32


def test_a_saved_bench_result_opens_whole(tmp_path):
    saved, again = HERE / "saved/bench.json", tmp_path / "again.json"
    subprocess.run([*CARPOOL, "bench", saved, "--json", again], check=True, capture_output=True)
    assert holds(json.loads(again.read_text()), json.loads(saved.read_text()))


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old
