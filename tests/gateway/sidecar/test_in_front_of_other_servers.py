import itertools
import threading

import numpy as np
import pytest

from tests.gateway.sidecar import environments, forest_servers
from tests.gateway.sidecar.forest_servers import FEATURES
from tests.gateway.sidecar.rig import sidecar
from tests.serving import serving, wait_until, write

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

ROWS = np.random.default_rng(0).normal(size=(300, len(FEATURES))).tolist()


@pytest.fixture(scope="module", params=["mlserver", "mlflow"])
def front(request, tmp_path_factory):
    """A sidecar that has started the server. An absolute URL reaches that server directly."""
    if not environments.is_built(name := request.param):
        pytest.skip(f"needs {name}: run python tests/gateway/sidecar/environments.py")
    folder = tmp_path_factory.mktemp(name)
    url, command, variables = forest_servers.prepare(name, folder)
    arguments = ["--upstream", url, "--timeout-ms", "60000", "--", *command]
    with sidecar(folder, *arguments, env=variables, cold=True) as server:
        server.name, server.direct = name, url
        yield server


def assert_same_as_direct(front, requests):
    once = {"connection": "close"}  # After a 500, uvicorn closes the connection unannounced.
    direct = [front.post(front.direct + path, json=body, headers=once) for path, body in requests]
    futures = [front.later(front.post, path, json=body) for path, body in requests]
    replies = [future.result() for future in futures]
    assert [reply.status_code for reply in replies] == [reply.status_code for reply in direct]
    for reply, expected in zip(replies, direct, strict=True):
        assert reply.status_code != 200 or reply.json() == expected.json()
    return replies


def test_merged_results_equal_the_direct_ones_and_bad_requests_fail_alone(front):
    requests = [forest_servers.request(front.name, ROWS[at : at + 1 + at % 3]) for at in range(60)]
    requests[20] = forest_servers.request(front.name, [[1e300] * len(FEATURES)])
    requests[30] = forest_servers.request(front.name, [ROWS[0][:5]])
    requests[40] = forest_servers.request(front.name, ROWS)
    replies = assert_same_as_direct(front, requests)
    assert [at for at, reply in enumerate(replies) if reply.status_code != 200] == [20, 30]
    assert max(int(reply.headers["x-batch-size"]) for reply in replies[:20]) > 3


def test_the_servers_other_request_forms(front):
    if front.name == "mlflow":
        bodies = [{"dataframe_records": [dict(zip(FEATURES, row, strict=True))]} for row in ROWS[:12]]
        bodies += [{key: [row]} for row in ROWS[:12] for key in ("inputs", "instances")]
        frames = [{"columns": FEATURES, "index": [0], "data": [row]} for row in ROWS[:12]]
        requests = [("/invocations", body) for body in bodies + [{"dataframe_split": one} for one in frames]]
    else:
        tensors = [
            {"name": "x", "shape": [1, len(row)], "datatype": "FP32", "data": row} for row in ROWS[:24]
        ]
        bodies = [{"id": str(at), "inputs": [tensor]} for at, tensor in enumerate(tensors)]
        requests = [("/v2/models/forest/infer", body) for body in bodies]
    assert {reply.status_code for reply in assert_same_as_direct(front, requests)} == {200}


def test_as_a_model_in_carpool_toml(front, tmp_path):
    path, body = forest_servers.request(front.name, ROWS[:1])
    body.pop("outputs", None)
    direct = front.post(front.direct + path, json=body).json()
    expected = direct["predictions"][0] if front.name == "mlflow" else direct["outputs"][0]["data"]
    config = write(tmp_path, "carpool.toml", f'[models.forest]\ntarget = "{front.direct}{path}"')
    with serving(tmp_path, config) as server:
        assert server.post("/forest", json=ROWS[0]).json() == expected


def test_killed_under_load_it_gives_no_wrong_answer_and_resumes(front):
    requests = [forest_servers.request(front.name, [row]) for row in ROWS[:40]]
    expected = [front.post(front.direct + path, json=body).json() for path, body in requests]
    turns, answered, over = itertools.count(), [], threading.Event()

    def load():
        while not over.is_set():
            at = next(turns) % len(requests)
            reply = front.post(requests[at][0], json=requests[at][1])
            if reply.status_code != 503:  # On a slow machine a restart outlasts the sidecar's patience.
                assert (reply.status_code, reply.json()) == (200, expected[at])
                answered.append(at)

    def wait_answered(count):
        wait_until(lambda: len(answered) > count or any(caller.done() for caller in callers))

    callers = [front.later(load) for _ in range(16)]
    try:
        wait_answered(100)
        (server,) = [child for child in front.children() if front.name in " ".join(child.cmdline())]
        server.kill()
        front.wait_logged("starting it again")
        wait_answered(len(answered) + 100)
    finally:
        over.set()
    for caller in callers:
        caller.result()
