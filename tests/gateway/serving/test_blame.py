"""What has killed or hung a model is known again, by its input alone."""

import signal
from concurrent.futures import wait

import numpy as np
import pytest

from carpool.batching.blame import BLAMED
from carpool.handlers.forms import ReplyForm
from carpool.serving.fingerprint import fingerprint
from carpool.worker.messages import Payload
from tests.gateway.sidecar.rig import plain_upstream, predict, sidecar
from tests.serving import serving, wait_until, write

MODELS = """
import os
from typing import Annotated
import numpy as np
import carpool

@carpool.model
def numbers(x: Annotated[np.ndarray, carpool.Tensor("float32", (2,))], *, safe: bool = False) -> np.ndarray:
    if (x == 13).any() and not safe and not os.path.exists("mended"):
        os._exit(1)
    return x
"""


def test_a_killer_is_known_in_every_protocol_until_a_reload(tmp_path):
    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [13, 1]}
    with serving(tmp_path, source=MODELS) as server:
        assert "died" in server.post("/numbers", json=[13, 1]).text
        for path, body in [
            ("/numbers", [13.0, 1.0]),
            ("/numbers", [[13, 1]]),
            ("/v1/models/numbers:predict", {"instances": [[13, 1]]}),
            ("/v2/models/numbers/infer", {"id": "new", "inputs": [tensor]}),
        ]:
            reply = server.post(path, json=body, headers={"x-request-id": path})
            assert reply.status_code == 500 and BLAMED in reply.text
        assert server.post("/numbers", json=[12, 1]).json() == [12, 1]
        assert server.post("/numbers?safe=true", json=[13, 1]).json() == [13, 1]
        write(tmp_path, "mended", "")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.post("/numbers", json=[13, 1]).status_code == 200)


def test_fingerprints_follow_the_input_and_not_how_it_is_held():
    def of(data):
        return fingerprint(Payload(data, 1, False, ReplyForm()))

    array = np.arange(4, dtype="float32").reshape(2, 2)
    assert of(array) == of(np.asfortranarray(array)) == of((("float32", (2,)), bytearray(array.tobytes())))
    unlike = [array, array.view("int32"), [1], [True], [1.0], ["1"], [2**70], [2**71], ["\ud800"], [{"a": 1}]]
    assert len(set(map(of, unlike))) == len(unlike)


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with plain_upstream(tmp_path_factory.mktemp("upstream")) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module", params=["sidecar", "model"])
def front(request, upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    config = f'[models.echo]\ntarget = "{upstream.url}/v1/models/echo:predict"\ncall_timeout_ms = 500\n'
    write(folder, "carpool.toml", config) if request.param == "model" else None
    arguments = ["--upstream", upstream.url, "--call-timeout-ms", "500"]
    with serving(folder) if request.param == "model" else sidecar(folder, *arguments) as server:
        predict(server, ["first"])
        yield server


def test_a_row_that_an_upstream_always_answers_with_503_fails_alone(front):
    bad = front.later(predict, front, ["status 503"])
    while not bad.done():
        good = [front.later(predict, front, [f"row {number}"]) for number in range(4)]
        assert [reply.result().status_code for reply in good] == [200] * 4
        wait([bad], 0.02)
    assert bad.result().status_code == 503 and "retry-after" in bad.result().headers


def test_a_row_that_hangs_an_upstream_is_not_sent_again(front, upstream):
    assert {predict(front, ["hang", 1, 23]).status_code for _ in range(2)} == {500}
    assert predict(front, ["fine", 1, 23]).status_code == 200
    upstream.get("/calls")
    assert BLAMED in predict(front, ["hang", 1, 23]).text
    assert upstream.get("/calls").json() == []
