"""Pipelines, and async models that run several calls at once, in real worker processes."""

import signal
import socket
import subprocess

import numpy as np
import pandas as pd
import pytest

import carpool
from tests.serving import CARPOOL, serving, wait_until, write

MODELS = """
import asyncio, os, time
from pathlib import Path
import numpy as np, pandas as pd
from PIL import Image
import carpool
from holding import hold

@carpool.model(timeout_ms=60_000)
def shout(texts: list[str], *, times: int = 1, contexts: list[carpool.Context]) -> list:
    if "hold" in texts:
        hold()
    with open("seen", "a") as seen:
        print(*texts, file=seen)
    answers = {"size": len(texts)}
    return [
        carpool.BadInput("not that") if text == "bad" else context.id if text == "id"
        else answers.get(text, text.upper() * times)
        for text, context in zip(texts, contexts)
    ]

@carpool.model(max_batch_size=1)
def turns(texts: list[str]):
    if texts == ["hold"]:
        hold()
    return [time.monotonic()]

@carpool.pipeline
async def turn(after_a_stage: bool):
    if after_a_stage:
        await carpool.call("shout", "a")
    return await carpool.call("turns", "a")

@carpool.model(max_batch_size=4)
def double(rows: np.ndarray):
    return 2 * rows

@carpool.model(max_batch_size=2)
def mirror(images: list[Image.Image]):
    return [image.transpose(Image.FLIP_LEFT_RIGHT) for image in images]

@carpool.model(cache_bytes=1 << 20)
def known(texts: list[str]):
    dot = Image.new("L", (1, 1))
    return [dot if text == "image" else np.full(2, len(text), np.float32) for text in texts]

@carpool.pipeline(example="warm")
async def relay(text: str, *, times: int = 1):
    return await carpool.call("shout", text, parameters={"times": times})

@carpool.pipeline
async def quadruple(rows: np.ndarray) -> np.ndarray:
    twice = await carpool.call("double", rows)
    twice += 0
    assert twice.dtype == rows.dtype
    return await carpool.call("double", twice)

@carpool.pipeline
async def table(frame: pd.DataFrame):
    return await carpool.call("shout", frame["name"])

@carpool.pipeline
class Spell:
    def __init__(self):
        self.end = "."

    async def __call__(self, text: str):
        for letter in text:
            yield await carpool.call("relay", letter)
        yield self.end

@carpool.pipeline
async def does(what: str):
    match what.split():
        case ["call", name, text]:
            return await carpool.call(name, text)
        case ["catch"]:
            try:
                await carpool.call("shout", "bad")
            except carpool.ClientError as error:
                return error.status
        case ["group"]:
            async with asyncio.TaskGroup() as group:
                group.create_task(carpool.call("shout", "bad"))
        case ["images"]:
            image = Image.fromarray(np.array([[[1, 2, 3], [4, 5, 6]]], np.uint8))
            return [np.asarray(one).tolist() for one in await carpool.call("mirror", [image] * 3)]
        case ["cached"]:
            rows = await carpool.call("known", ["a", "bb"], batch=True, output="array")
            image, values = await carpool.call("known", "image"), await carpool.call("known", "bb")
            return [str(rows.dtype), rows.tolist(), image.size, values]
        case ["fan", count]:
            return len(await asyncio.gather(*(carpool.call("shout", "a") for _ in range(int(count)))))
        case ["wait"]:
            await asyncio.Event().wait()
        case ["block"]:
            time.sleep(1000)
        case ["bug"]:
            return {}["secret"]
        case ["pid"]:
            return os.getpid()

@carpool.pipeline(call_timeout_ms=400)
async def hasty(what: str):
    return await does(what)

@carpool.pipeline
async def risky(what: str):
    return await misbehave(what)

@carpool.model(concurrency=4, max_batch_size=1)
async def lookups(keys: list[str]):
    return [await misbehave(key) for key in keys]

async def misbehave(what):
    if what == "crash":
        os._exit(1)
    if what.startswith("slow") and not Path(what).exists():
        Path(what).touch()
        await asyncio.to_thread(hold)
    return what
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("pipelines"), source=MODELS) as server:
        yield server


@pytest.fixture
def client(server):
    with carpool.Client(server.url) as client:
        yield client


def seen(server):
    return (server.folder / "seen").read_text().split()


def test_every_protocol_reaches_a_pipeline_that_was_warmed_up(server, client):
    assert seen(server)[0] == "warm"
    assert client.infer("relay", "hi", parameters={"times": 2}) == "HIHI"
    assert client.infer("relay", ["a"] * 300, batch=True) == ["A"] * 300
    reply = server.post("/v1/models/relay:predict", json={"instances": ["a", "b"]})
    assert reply.json() == {"predictions": ["A", "B"]}
    tensor = {"name": "text", "datatype": "BYTES", "shape": [2], "data": ["a", "b"]}
    assert server.post("/v2/models/relay/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"] == [
        "A",
        "B",
    ]


def test_arrays_tables_and_images_cross_as_they_are_even_in_pieces(client):
    rows = np.arange(60_000, dtype=np.float32).reshape(10, -1)
    np.testing.assert_array_equal(client.infer("quadruple", rows), 4 * rows, strict=True)
    assert client.infer("table", pd.DataFrame({"name": ["a", "b"]})).tolist() == ["A", "B"]
    assert client.infer("does", "images") == [[[[4, 5, 6], [1, 2, 3]]]] * 3


def test_a_stages_cache_keeps_arrays_and_images(client):
    for _ in range(2):
        assert client.infer("does", "cached") == ["float32", [[1, 1], [2, 2]], [1, 1], [2, 2]]


def test_a_pipeline_streams_and_calls_another(client):
    assert list(client.stream("spell", "ab")) == ["A", "B", "."]
    assert client.infer("spell", ["ab", "c"], batch=True) == ["AB.", "C."]
    assert client.infer("does", "call spell ab") == "AB."


def test_pipelines_and_direct_callers_share_a_batch(server):
    asks = [("/relay", "size"), ("/relay", "size"), ("/does", "call shout size"), ("/shout", "size")]
    calls = [lambda path=path, text=text: server.post(path, json=text).json() for path, text in asks]
    blocked = server.later(server.post, "/shout", json="hold")
    server.gate.wait_held()
    futures = [server.later(call) for call in calls]
    server.wait_queued(4, model="shout")
    server.gate.release()
    assert [future.result() for future in futures] == [4] * 4 and blocked.result().is_success


def test_a_requests_id_deadline_and_departure_reach_its_calls(server):
    assert server.post("/relay", json="id", headers={"x-request-id": "mine"}).json() == "mine"
    blocked = server.later(server.post, "/shout", json="hold")
    server.gate.wait_held()
    assert server.post("/relay", json="late", headers={"x-timeout-ms": "50"}).status_code in (503, 504)
    server.wait_queued(0, model="shout")
    with socket.create_connection(("127.0.0.1", server.port)) as leaver:
        leaver.sendall(b'POST /relay HTTP/1.1\r\nhost: x\r\ncontent-length: 6\r\n\r\n"gone"')
        server.wait_queued(1, model="shout")
    server.wait_queued(0, model="shout")
    server.gate.release()
    assert blocked.result().is_success and not {"late", "gone"} & set(seen(server))


def test_priority_reaches_a_call_and_begun_work_goes_before_new(server):
    futures = [server.later(server.post, "/turns", json="hold")]
    server.gate.wait_held()
    for after_a_stage, headers in [(False, {}), (True, {}), (False, {"x-priority": "1"})]:
        futures.append(server.later(server.post, "/turn", json=after_a_stage, headers=headers))
        server.wait_queued(len(futures) - 1, model="turns")
    server.gate.release()
    _, new, begun, urgent = (future.result().json() for future in futures)
    assert urgent < begun < new


@pytest.mark.parametrize(
    ("what", "status", "text"),
    [
        ("call shout bad", 400, "stage 'shout': not that"),
        ("call relay bad", 400, "stage 'relay': stage 'shout': not that"),
        ("group", 400, "stage 'shout': not that"),
        ("catch", 200, "400"),
        ("call nobody x", 500, "no model named 'nobody'"),
        ("call does pid", 500, "cycle: does > does"),
        ("fan 1500", 200, "1500"),
        ("fan 10001", 500, "over 10000 calls"),
        ("bug", 500, "the model failed"),
    ],
)
def test_a_failure_names_its_cause(server, what, status, text):
    reply = server.post("/does", json=what)
    assert (reply.status_code, text in reply.text, "secret" in reply.text) == (status, True, False), (
        reply.text
    )


def test_only_a_hang_that_blocks_the_worker_costs_it(server, client):
    pid = client.infer("hasty", "pid")
    assert server.post("/hasty", json="wait").status_code == 504
    assert client.infer("hasty", "pid") == pid
    assert server.post("/hasty", json="block").status_code == 500
    assert client.infer("hasty", "pid") != pid


@pytest.mark.parametrize("name", ["risky", "lookups"])
def test_slow_requests_hold_nobody_up_and_outlive_anothers_crash(server, name):
    keys = [f"slow-{name}-{number}" for number in range(2)]
    slow = [server.later(server.post, f"/{name}", json=key) for key in keys]
    for _ in slow:
        server.gate.wait_held()
    assert server.post(f"/{name}", json="quick").json() == "quick"
    assert server.post(f"/{name}", json="crash").status_code == 500
    server.gate.release()
    assert [future.result().json() for future in slow] == keys
    assert server.post(f"/{name}", json="quick").json() == "quick"


def test_the_live_view_is_told_the_stages(server, client):
    client.infer("relay", "hi")
    models = {model["name"]: model for model in server.get("/_carpool/ui/state").json()["models"]}
    (stage,) = models["relay"]["stages"]
    assert stage["name"] == "shout" and 0 < stage["share"] <= 1 and models["shout"]["stages"] is None


CHAIN = """
import asyncio, carpool
from holding import hold

@carpool.model
def STAGE(texts: list[str]):
    return [text + "-STAGE" for text in texts]

@carpool.pipeline(example="warm")
async def chain(text: str):
    if text == "hold":
        await asyncio.to_thread(hold)
    return await carpool.call("STAGE", text)
"""


def test_a_request_keeps_its_stages_through_a_reload_and_a_shutdown(tmp_path):
    with serving(tmp_path, source=CHAIN.replace("STAGE", "old")) as server:
        early = server.later(server.post, "/chain", json="hold")
        server.gate.wait_held()
        write(tmp_path, "model.py", CHAIN.replace("STAGE", "new"))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.post("/chain", json="a").json() == "a-new")
        late = server.later(server.post, "/chain", json="hold")
        server.gate.wait_held()
        server.process.terminate()
        server.wait_logged("(?i)shutting down|stopping")
        server.gate.release()
        assert (early.result().json(), late.result().json()) == ("hold-old", "hold-new")


def test_an_app_serves_a_pipeline_whose_stage_is_upstream(server, tmp_path):
    write(tmp_path, "front.py", CHAIN.replace('call("STAGE"', 'call("far"'))
    with serving(tmp_path, "front.py", f"far={server.url}/v1/models/shout:predict", lane="asgi") as app:
        assert app.post("/chain", json="hi").json() == "HI"


def test_run_loads_a_pipelines_stages(tmp_path):
    write(tmp_path, "model.py", CHAIN.replace("STAGE", "tag").replace("from holding import hold", ""))
    write(tmp_path, "texts.jsonl", '"a"\n"b"\n')
    command = [*CARPOOL, "run", "model.py", "--model", "chain", "texts.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "a-tag" in done.stdout and "b-tag" in done.stdout, done.stderr
