"""Start, restart, reload and shutdown."""

import os
import signal
import subprocess
import threading

import httpx
import psutil
import pytest

from tests.serving import CARPOOL, PATIENCE, Server, free_port, serving, wait_until, write

MODEL = """
import ctypes, os, subprocess, sys
import carpool
from holding import hold

if os.path.exists("slow"):
    hold()
if os.path.exists("broken"):
    raise RuntimeError("the weights are missing")

@carpool.model(max_batch_size=8, example="warm")
class Echo:
    warm = False

    def __call__(self, items: list[str]):
        if "hold" in items:
            hold()
        if "seize" in items:
            subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
            hold()
            ctypes.PyDLL(None).pause()  # With the GIL held.
        self.warm |= "warm" in items
        return [[item, "v1", self.warm, os.getpid()] for item in items]
"""


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(is_gone, processes)), "the workers to end")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import nowhere", "No module named 'nowhere'"),
        (
            "@carpool.model\nclass M:\n def __init__(self): 1 / 0\n def __call__(self, x): ...",
            "line 4, in __init__",
        ),
        ("import os; os._exit(7)", "exited with status 7"),
        ("x = 1", "put @carpool.model on one"),
        ("@carpool.model(max_batchsize=2)\ndef m(x): ...", "'max_batch_size'"),
        ("@carpool.model\ndef metrics(x): ...", "is a route of the server"),
        ("@carpool.model(example=1)\ndef m(x): return []", "fails on its own example"),
    ],
)
def test_a_model_that_cannot_load_stops_start_up(tmp_path, source, cause):
    path = write(tmp_path, "model.py", f"import carpool\n{source}")
    ended = subprocess.run(
        [*CARPOOL, "serve", path, "--port=0"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert ended.returncode == 1
    assert cause in ended.stderr


def test_a_slow_load_is_alive_but_not_ready_and_can_be_interrupted(tmp_path):
    write(tmp_path, "model.py", MODEL)
    write(tmp_path, "slow", "")
    port = free_port()
    with Server([*CARPOOL, "serve", "model.py", "--port", port], tmp_path) as server:
        server.gate.wait_held()
        url = f"http://127.0.0.1:{port}"
        assert server.get(f"{url}/healthz").status_code == 200
        assert server.get(f"{url}/readyz").status_code == 503
        assert server.post(f"{url}/echo", json="a").status_code == 503
        workers = server.children()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert_gone(workers)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_finishes_accepted_work(tmp_path, stop):
    with serving(tmp_path, source=MODEL) as server:
        many = {"bentoml-is-batch-request": "true"}
        running = server.later(server.post, "/echo", json=["hold"], headers=many)
        server.gate.wait_held()
        queued = [server.later(server.post, "/echo", json=f"q{n}") for n in range(20)]
        server.wait_queued(20)
        workers = server.children()
        os.killpg(server.process.pid, stop)
        wait_until(lambda: server.get("/readyz").status_code == 503)
        assert server.post("/echo", json="too late").status_code == 503
        server.gate.release()
        assert running.result().status_code == 200
        assert [future.result().json()[0] for future in queued] == [f"q{n}" for n in range(20)]
        assert server.process.wait(PATIENCE) == 0
        assert_gone(workers)
        assert "Traceback" not in server.log


def test_the_grace_period_ends_with_an_answer(tmp_path):
    with serving(tmp_path, source=MODEL, grace_ms=100) as server:
        running = server.later(server.post, "/echo", json="hold")
        server.gate.wait_held()
        server.process.terminate()
        assert running.result().status_code == 503
        assert server.process.wait(PATIENCE) == 0


def test_during_the_drain_delay_requests_are_still_served(tmp_path):
    with serving(tmp_path, source=MODEL, drain_delay_ms=60_000) as server:
        server.process.terminate()
        wait_until(lambda: server.get("/readyz").status_code == 503)
        reply = server.post("/echo", json="a")
        assert (reply.status_code, reply.headers["connection"]) == (200, "close")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_nothing_outlives_a_killed_front(tmp_path):
    with serving(tmp_path, source=MODEL) as server:
        server.later(server.post, "/echo", json="seize")
        server.gate.wait_held()
        server.gate.release()
        descendants = server.children()
        assert len(descendants) == 2
        server.process.kill()
        assert_gone(descendants)


def test_a_worker_that_cannot_come_back_is_reported_until_it_can(tmp_path):
    with serving(tmp_path, source=MODEL) as server:
        broken = write(tmp_path, "broken", "")
        os.kill(server.post("/echo", json="a").json()[3], signal.SIGKILL)
        wait_until(lambda: server.get("/readyz").status_code == 503)
        assert server.post("/echo", json="a").status_code == 503
        assert "the weights are missing" in server.log
        broken.unlink()
        wait_until(lambda: server.get("/readyz").status_code == 200)
        assert server.post("/echo", json="a").status_code == 200


def test_workers_pull_from_one_queue(tmp_path):
    with serving(tmp_path, source=MODEL, workers=2) as server:
        running = server.later(server.post, "/echo", json="hold")
        server.gate.wait_held()
        other = server.post("/echo", json="a").json()
        server.gate.release()
        assert running.result().json()[3] != other[3]
        assert running.result().json()[2] and other[2]


def test_reload_under_load_loses_nothing_and_survives_a_broken_version(tmp_path):
    with serving(tmp_path, source=MODEL) as server:
        enough, replies = threading.Event(), []

        def load():
            with httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE) as client:
                while not enough.is_set():
                    replies.append(client.post("/echo", json="a"))

        def version():
            return server.post("/echo", json="a").json()[1]

        loads = [server.later(load) for _ in range(3)]
        try:
            old = server.children()
            write(tmp_path, "model.py", MODEL.replace("v1", "v2"))
            slow = write(tmp_path, "slow", "")
            server.process.send_signal(signal.SIGHUP)
            server.gate.wait_held()
            assert version() == "v1"
            slow.unlink()
            server.gate.release()
            wait_until(lambda: version() == "v2")
            assert_gone(old)

            write(tmp_path, "model.py", MODEL.replace("v1", "v3")[:-30])
            server.process.send_signal(signal.SIGHUP)
            server.wait_logged("old version keeps serving")
            os.kill(server.post("/echo", json="a").json()[3], signal.SIGKILL)
            assert version() == "v2"
        finally:
            enough.set()
        assert [future.result() for future in loads] == [None] * 3
        assert {reply.status_code for reply in replies} == {200}
        assert next(reply for reply in replies if reply.json()[1] == "v2").json()[2] is True


def test_reload_follows_the_files_that_a_model_reads(tmp_path):
    source = """
    import carpool, helper
    WEIGHT = int(open("weight.txt").read())

    @carpool.model
    def scale(numbers: list[int]):
        return [n * WEIGHT + helper.BIAS for n in numbers]
    """
    write(tmp_path, "helper.py", "BIAS = 0")
    write(tmp_path, "weight.txt", "2")
    with serving(tmp_path, "--reload", source=source) as server:
        write(tmp_path, "weight.txt", "3")
        wait_until(lambda: server.post("/scale", json=10).json() == 30)
        write(tmp_path, "helper.py", "BIAS = 100")
        wait_until(lambda: server.post("/scale", json=10).json() == 130)
