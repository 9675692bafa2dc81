"""A worker is judged by what it does, and readiness tells whether the model can serve."""

from functools import partial

import pytest

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Fault, Trouble
from carpool.runners.health import FIRST_OUTAGE_RESTART, RECENT_SECONDS, Health
from carpool.worker.failures import is_out_of_memory
from carpool.worker.messages import Payload
from tests.serving import serving, wait_until, write

MODELS = """
import os, threading
import carpool
from holding import hold

spoiled = None
if os.path.exists("hang"):
    threading.Event().wait()
if os.path.exists("slow"):
    hold()

def answer(item):
    global spoiled
    with open("seen", "a") as seen:
        print(item, file=seen)
    match item:
        case "hold": hold()
        case "exit": os._exit(1)
        case "invalid": raise ValueError("no good")
        case "broken": raise KeyError(item)
        case "spoil": spoiled = RuntimeError("words that nobody has seen before")
        case "leak" if not spoiled:
            spoiled = MemoryError()
            return "LEAK"
    if spoiled:
        raise spoiled
    if os.path.exists("outage"):
        raise ConnectionError("the database is down")
    return item.upper()

@carpool.model
def plain(items: list[str]):
    return [answer(item) for item in items]

@carpool.model(example="example")
def shown(items: list[str]):
    return [answer(item) for item in items]

@carpool.model(example="example", isolate=False)
def once(items: list[str]):
    return [answer(item) for item in items]

@carpool.model(isolate=False)
def blind(items: list[str]):
    return [answer(item) for item in items]

@carpool.model
def streamed(items: list[str]):
    yield [answer(item) for item in items]

@carpool.model
def careful(items: list[str]):
    try:
        return [answer(item) for item in items]
    except Exception as error:
        return [error] * len(items)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("health"), source=MODELS) as server:
        yield server


def restarts(server, model):
    return server.metric("carpool_worker_restarts_total", model=model)


def is_ready(server):
    return server.get("/readyz").status_code == 200


@pytest.mark.parametrize("model", ["plain", "shown"])
def test_a_row_that_spoils_its_worker_fails_alone(server, model):
    post = partial(server.post, f"/{model}")
    items = ["a", "b", "spoil", "c"]
    replies = server.together(partial(post, json="hold"), [partial(post, json=item) for item in items])
    assert [reply.status_code for reply in replies] == [200, 200, 500, 200]
    assert post(json="d").json() == "D"
    assert restarts(server, model) >= 1
    assert is_ready(server)


@pytest.mark.parametrize("model", ["plain", "streamed", "careful"])
def test_the_first_caller_after_a_leak_is_answered_by_a_new_worker(server, model):
    before = restarts(server, model)
    assert '"LEAK"' in server.post(f"/{model}", json="leak").text
    assert '"NEXT"' in server.post(f"/{model}", json="next").text
    assert restarts(server, model) > before


@pytest.mark.parametrize("model", ["careful", "shown", "once", "blind"])
def test_a_run_of_bad_requests_restarts_nothing(server, model):
    assert server.post(f"/{model}", json="good").json() == "GOOD"
    before = restarts(server, model)
    statuses = [
        server.post(f"/{model}", json=item).status_code for item in ["invalid"] * 12 + ["broken"] * 12
    ]
    assert statuses == [400] * 12 + [500] * 12
    assert restarts(server, model) == before


def test_without_isolation_only_the_example_runs_again(server):
    seen = write(server.folder, "seen", "")
    assert [server.post("/once", json=item).status_code for item in ("a", "spoil", "b")] == [200, 500, 200]
    assert [server.post("/blind", json=item).status_code for item in ("c", "broken")] == [200, 500]
    assert [item for item in seen.read_text().split() if item != "example"] == [
        "a",
        "spoil",
        "b",
        "c",
        "broken",
    ]


def test_an_outage_costs_one_restart_and_readiness_until_it_ends(server):
    assert server.post("/shown", json="a").json() == "A"
    before, outage = restarts(server, "shown"), write(server.folder, "outage", "")
    assert {server.post("/shown", json=f"row{n}").status_code for n in range(20)} == {500}
    assert (restarts(server, "shown"), is_ready(server)) == (before + 1, False)
    outage.unlink()
    wait_until(lambda: is_ready(server))
    assert server.post("/shown", json="a").json() == "A"
    assert restarts(server, "shown") == before + 1


def test_the_server_stays_ready_while_a_worker_is_replaced(server):
    slow = write(server.folder, "slow", "")
    assert server.post("/blind", json="exit").status_code == 500
    server.gate.wait_held()
    slow.unlink()
    assert (server.metric("carpool_workers", model="blind"), is_ready(server)) == (0, True)
    server.gate.release()
    assert server.post("/blind", json="a").json() == "A"


def test_a_replacement_that_hangs_as_it_loads_is_replaced(tmp_path):
    write(tmp_path, "model.py", MODELS)
    with serving(tmp_path, "model.py:blind", load_timeout_ms=1500) as server:
        hang = write(tmp_path, "hang", "")
        server.post("/blind", json="exit")
        server.wait_logged(r"did not load within load_timeout_ms \(1500\)")
        assert not is_ready(server)
        hang.unlink()
        assert server.post("/blind", json="a").json() == "A"
        assert is_ready(server)


def test_restarts_in_an_outage_grow_rarer_and_a_stale_probe_does_not_keep_callers_away():
    health, fault = Health(may_rerun=True), Fault(Trouble.ERROR, Failure(Cause.MODEL, "failed"))
    health.learn(0, Payload("a", 1, True, None))
    times = []
    for now in range(1000):
        if health.doubts(now, fault, 1, 2):
            times.append(now / FIRST_OUTAGE_RESTART)
            health.restart_was_futile(now)
    assert times == [0, 1, 3, 7, 15]
    assert health.is_useless(1000) and not health.is_useless(1000 + RECENT_SECONDS)


def test_jax_out_of_memory_is_not_bad_input():
    assert is_out_of_memory(ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."))
    assert not is_out_of_memory(ValueError("unknown status 'RESOURCE_EXHAUSTED: out of memory'"))


# NVIDIA's driver is faked: it has one GPU, number 3.
ON_A_GPU = """
import ctypes, os, types
import carpool

def count(pointer):
    pointer.contents.value = 1
    return 0

ctypes.CDLL = lambda name: types.SimpleNamespace(
    cuInit=lambda flags: 0 if os.environ["CUDA_VISIBLE_DEVICES"] == "3" else 100,
    cuDeviceGetCount=count,
    cuDeviceGet=lambda device, ordinal: 0,
    cuDeviceGetName=lambda name, size, device: setattr(name, "value", b"Fake GPU"),
)

@carpool.model(devices=[0, 1], workers=2)
def placed(items: list[str]):
    return items
"""


def test_the_gpus_that_workers_got_are_logged_and_reported(tmp_path):
    with serving(tmp_path, source=ON_A_GPU, env={"CUDA_VISIBLE_DEVICES": "3"}) as server:
        assert "worker 0 asked for device 0, and has Fake GPU" in server.log
        assert "WARNING placed: worker 1 asked for device 1, but CUDA shows it no GPU" in server.log
        groups = server.get("/v2/models/placed/config").json()["instance_group"]
        assert [(group["kind"], group["count"]) for group in groups] == [("KIND_GPU", 1), ("KIND_CPU", 1)]
