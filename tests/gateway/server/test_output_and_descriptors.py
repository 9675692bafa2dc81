"""Neither an output that takes nothing nor a crowd of connections stops the server."""

import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.serving import CARPOOL, PATIENCE, PYTHON, Server, free_port, wait_until, write

MODEL = """
import atexit, ctypes, logging, os, sys
import carpool

@carpool.model(isolate=False)
def noisy(items: list[str]):
    if items == ["exit"]:
        os._exit(1)
    if items == ["farewell"]:
        atexit.register(print, "last words", end="")
        return items
    lines = ("x" * 999 + "\\n") * 600
    print(lines)
    print(lines, file=sys.stderr)
    logging.getLogger("theirs").warning(lines)
    ctypes.PyDLL(None).write(2, lines.encode(), len(lines))  # It keeps the GIL.
    if items == ["broken"]:
        raise KeyError
    return items
"""
ON_A_THREAD = """
import logging, carpool, model
logging.basicConfig()

def build():
    @carpool.model
    def noisy(items: list[str]):
        return model.noisy(items)
    return noisy

carpool.serve(build(), devices=[0])
"""


@contextmanager
def started(folder, output, command=(*CARPOOL, "serve", "model.py")):
    write(folder, "model.py", MODEL)
    port = free_port()
    env = {**os.environ, "CARPOOL_PORT": str(port), "CARPOOL_ACCESS_LOG": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=PATIENCE)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/readyz").status_code == 200

    try:
        wait_until(is_ready)
        yield process, http
    finally:
        http.close()
        process.kill()
        process.wait()


@pytest.mark.parametrize("trouble", ["stalled", "closed", "full"])
def test_an_output_that_takes_nothing_costs_only_lines(tmp_path, trouble):
    source, sink = os.pipe()
    with open(source, "rb") as reader, open(sink, "wb") as pipe, open("/dev/full", "wb") as full:
        if trouble == "closed":
            reader.close()
        with started(tmp_path, full if trouble == "full" else pipe) as (process, http):
            statuses = [http.post("/noisy", json=item).status_code for item in ["a", "broken", "b", "c"]]
            assert statuses == [200, 500, 200, 200]
            wait_until(
                lambda: re.search(r'dropped_lines_total{stream="stderr"} [1-9]', http.get("/metrics").text)
            )
            process.terminate()
            assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_the_last_words_outlast_a_stall(tmp_path, on_a_thread):
    command = [PYTHON, "-c", ON_A_THREAD] if on_a_thread else [*CARPOOL, "serve", "model.py"]
    source, sink = os.pipe()
    with open(source, "rb") as reader, started(tmp_path, sink, command) as (process, http):
        os.close(sink)
        for item in ["a", "b", "c", "farewell"]:
            assert http.post("/noisy", json=item).json() == item
        assert "KIND_GPU" not in http.get("/v2/models/noisy/config").text
        process.terminate()
        text = reader.read().decode()
    assert "shutting down" in text and "last words" in text
    assert ("devices has no effect on a model on a thread" in text) == on_a_thread


def test_connections_wait_at_the_descriptor_limit_and_a_worker_can_still_start(tmp_path):
    write(tmp_path, "model.py", MODEL)
    code = "import resource, carpool; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    code += "; carpool.serve('model.py', port=0)"
    with Server([PYTHON, "-c", code], tmp_path) as server, ExitStack() as stack:
        server.wait_ready().get("/healthz")
        crowd = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(200)
        ]
        server.wait_logged("new connections wait")
        assert server.post("/noisy", json="exit").status_code == 500
        assert server.post("/noisy", json="farewell").status_code == 200
        for caller in crowd:
            caller.sendall(b"GET /healthz HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
        for caller in crowd:
            assert caller.recv(12) == b"HTTP/1.1 200"
            caller.close()
        assert server.log.count("new connections wait") == 1
