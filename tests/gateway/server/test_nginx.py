import shutil
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.serving import COLD_CARPOOL, ROOT, Server, free_port, wait_until, write

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
pytestmark = [pytest.mark.heavy, pytest.mark.skipif(NGINX is None, reason="needs nginx")]

MODEL = """
import os, time, carpool

@carpool.model
def double(numbers: list[int]) -> list[list[int]]:
    time.sleep(0.01)
    return [[2 * number, os.getppid()] for number in numbers]
"""
AROUND_THE_SAMPLE = """
daemon off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    include sample.conf;
}
"""


def test_two_servers_restarted_in_turn_lose_no_request(tmp_path):
    sample, ports = (ROOT / "deploy/nginx.conf").read_text(), [free_port() for _ in range(3)]
    for number, port in enumerate(ports):
        sample = sample.replace(f"127.0.0.1:800{number}", f"127.0.0.1:{port}")
    write(tmp_path, "sample.conf", sample)
    write(tmp_path, "model.py", MODEL)
    url, done, served_by, wrong = f"http://127.0.0.1:{ports[0]}", threading.Event(), Counter(), []

    def start(port):
        command = [*COLD_CARPOOL, "serve", "model.py", f"--port={port}", "--drain-delay-ms=300"]
        return stack.enter_context(Server(command, tmp_path)).wait_ready()

    def is_up():
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    def keep_asking(number):
        while not done.is_set():
            try:
                twice, front = http.post("/double", json=number).raise_for_status().json()
                assert twice == 2 * number
                served_by[front] += 1
            except Exception as error:
                wrong.append(error)

    def wait_serving(server):
        wait_until(lambda: served_by[server.process.pid] > 100, "the server to get its share")

    with ExitStack() as stack:
        servers = [start(port) for port in ports[1:]]
        config = write(tmp_path, "nginx.conf", AROUND_THE_SAMPLE)
        nginx = stack.enter_context(subprocess.Popen([NGINX, "-p", tmp_path, "-c", config, "-e", "errors"]))
        stack.callback(nginx.terminate)
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=30))
        wait_until(is_up, "nginx")
        callers = [threading.Thread(target=keep_asking, args=(number,)) for number in range(16)]
        for caller in callers:
            caller.start()
        try:
            for server in servers:
                wait_serving(server)
                server.process.terminate()
                assert server.process.wait(30) == 0
                wait_serving(start(server.port))
        finally:
            done.set()
            for caller in callers:
                caller.join()
    assert wrong == []
    assert len(served_by) == 4
