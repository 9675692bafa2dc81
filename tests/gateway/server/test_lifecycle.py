"""Start, restart, reload and shutdown."""

import asyncio
import os
import signal
import socket
import subprocess
import textwrap
import threading
import time

import httpx
import psutil
import pytest

import carpool
from carpool.batching.ticket import Cause
from carpool.config.options import ModelOptions
from carpool.errors import StartupError
from carpool.serving.decoding import DecodeQueue, shared_threads
from tests.serving import CARPOOL, COLD_CARPOOL, PATIENCE, Server, free_port, serving, wait_until, write
from tests.wire import Wire, head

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


def start_upload(wire):
    """A request whose head the server has taken. Its body, four bytes, is the caller's to send."""
    assert wire.send(head("/echo", "Content-Length: 4", "Expect: 100-continue")).read().status == 100
    return wire.send(b'"u')


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(is_gone, processes)), "the workers to end")


def test_a_worker_that_ends_as_it_loads_stops_start_up(tmp_path):
    path = write(tmp_path, "model.py", "import os; os._exit(7)")
    ended = subprocess.run(
        [*CARPOOL, "serve", path, "--port=0"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (ended.returncode, "exited with status 7" in ended.stderr) == (1, True)


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="already in use"):
        carpool.serve("carpool.demo:shout", port=taken.getsockname()[1])


def test_a_slow_load_is_alive_but_not_ready_and_can_be_interrupted(tmp_path):
    write(tmp_path, "model.py", MODEL)
    write(tmp_path, "slow", "")
    port = free_port()
    with Server([*COLD_CARPOOL, "serve", "model.py", "--port", port], tmp_path) as server:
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
    with serving(tmp_path, source=MODEL, cold=True) as server, Wire(server.port) as slow:
        start_upload(slow)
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
        assert slow.send(b'p"').read().json()[0] == "up"
        assert server.process.wait(PATIENCE) == 0
        assert_gone(workers)
        assert "Traceback" not in server.log


def test_the_grace_period_ends_with_an_answer(tmp_path):
    with serving(tmp_path, source=MODEL, grace_ms=100) as server, Wire(server.port) as slow:
        start_upload(slow)
        running = server.later(server.post, "/echo", json="hold")
        server.gate.wait_held()
        server.process.terminate()
        assert (running.result().status_code, slow.read().status) == (503, 503)
        assert server.process.wait(PATIENCE) == 0


def test_bodies_that_wait_to_be_decoded_are_refused_when_their_model_stops():
    async def stop_midway():
        queue, release = DecodeQueue(ModelOptions(), shared_threads()), threading.Event()
        waiting = [
            asyncio.create_task(queue.run(release.wait, 1, time.monotonic() + PATIENCE)) for _ in range(300)
        ]
        await asyncio.sleep(0)
        queue.close()
        errors = await asyncio.gather(*waiting, return_exceptions=True)
        release.set()
        return {error.failure.cause for error in errors}

    assert asyncio.run(stop_midway()) == {Cause.REFUSED}


def test_workers_pull_from_one_queue_and_serve_on_during_the_drain_delay(tmp_path):
    with serving(tmp_path, source=MODEL, workers=2, drain_delay_ms=60_000) as server:
        running = server.later(server.post, "/echo", json="hold")
        server.gate.wait_held()
        other = server.post("/echo", json="a").json()
        server.gate.release()
        assert running.result().json()[3] != other[3]
        assert running.result().json()[2] and other[2]

        server.process.terminate()
        wait_until(lambda: server.get("/readyz").status_code == 503)
        reply = server.post("/echo", json="a")
        assert (reply.status_code, reply.headers["connection"]) == (200, "close")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_worker_that_cannot_come_back_is_reported_and_nothing_outlives_a_killed_front(tmp_path):
    with serving(tmp_path, source=MODEL, cold=True) as server:
        broken = write(tmp_path, "broken", "")
        os.kill(server.post("/echo", json="a").json()[3], signal.SIGKILL)
        wait_until(lambda: server.get("/readyz").status_code == 503)
        assert server.post("/echo", json="a").status_code == 503
        assert "the weights are missing" in server.log
        broken.unlink()
        wait_until(lambda: server.get("/readyz").status_code == 200)
        assert server.post("/echo", json="a").status_code == 200

        server.later(server.post, "/echo", json="seize")
        server.gate.wait_held()
        server.gate.release()
        descendants = server.children()
        assert len(descendants) == 2
        server.process.kill()
        assert_gone(descendants)


def test_reload_under_load_loses_nothing_and_survives_a_broken_version(tmp_path):
    with serving(tmp_path, source=MODEL, cold=True) as server, Wire(server.port) as upload:
        start_upload(upload)
        enough, replies = threading.Event(), []

        def load():
            with httpx.Client(base_url=server.url, trust_env=False, timeout=PATIENCE) as client:
                while not enough.wait(0.002):
                    replies.append(client.post("/echo", json="a"))

        def version():
            return server.post("/echo", json="a").json()[1]

        loads = [server.later(load) for _ in range(3)]
        try:
            write(tmp_path, "model.py", MODEL.replace("v1", "v2"))
            slow = write(tmp_path, "slow", "")
            server.process.send_signal(signal.SIGHUP)
            server.gate.wait_held()
            assert version() == "v1"
            old = server.children()
            slow.unlink()
            server.process.send_signal(signal.SIGHUP)  # The load that hangs gives way.
            wait_until(lambda: version() == "v2")
            assert_gone(old)
            assert upload.send(b'p"').read().json()[:2] == ["up", "v2"]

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
    path = write(tmp_path, "model.py", textwrap.dedent(source) + "from holding import hold; hold()")
    with Server([*CARPOOL, "serve", "model.py", "--reload", "--port=0"], tmp_path) as server:

        def wait_for(answer):
            wait_until(lambda: server.post("/scale", json=10).json() == answer)

        def save(text):  # As editors do.
            write(tmp_path, ".model.py.swap", text).replace(path)

        server.gate.wait_held()
        save(source.replace("n * ", "-n * "))
        server.gate.release()
        server.wait_ready()
        wait_for(-20)
        write(tmp_path, "weight.txt", "3")
        wait_for(-30)
        write(tmp_path, "helper.py", "from later import BIAS")
        server.wait_logged("No module named 'later'")
        write(tmp_path, "later.py", "BIAS = 100")
        wait_for(70)
