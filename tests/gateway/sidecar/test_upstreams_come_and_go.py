import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.gateway.sidecar.rig import PLAIN, in_one_batch, plain_upstream, predict, sidecar, start_sidecar
from tests.serving import free_port, wait_until


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_supervised_upstream_is_restarted_under_load_and_stopped_after_draining(tmp_path):
    port, numbers, over = free_port(), itertools.count(), threading.Event()
    command = ["--workers", "1", "--", *PLAIN, "--port", port]
    with sidecar(tmp_path, "--upstream", f"http://127.0.0.1:{port}", *command, cold=True) as front:
        pids = []

        def load():
            while not over.is_set():
                rows = [next(numbers)]
                reply = predict(front, rows)
                assert (reply.status_code, reply.json().get("predictions")) == (200, rows), reply.text
                pids.append(reply.json()["served_by"])

        callers = [front.later(load) for _ in range(8)]
        try:
            wait_until(lambda: len(pids) > 30 or any(caller.done() for caller in callers))
            os.kill(killed := pids[0], signal.SIGKILL)
            wait_until(
                lambda: len(pids) - pids.count(killed) > 30 or any(caller.done() for caller in callers)
            )
        finally:
            over.set()
        for caller in callers:
            caller.result()
        assert "was killed by signal 9" in front.log

        held = front.later(predict, front, ["hold"])
        front.gate.wait_held()
        queued = front.later(predict, front, ["queued"])
        front.wait_queued(1)
        family = front.children()
        os.killpg(front.process.pid, signal.SIGINT)  # As Ctrl-C does.
        wait_until(lambda: front.get("/_carpool/readyz").status_code == 503)
        front.gate.release()
        assert [one.result().json()["predictions"] for one in (held, queued)] == [["hold"], ["queued"]]
        assert front.process.wait(30) == 0
        assert all(map(is_gone, family))


@pytest.mark.heavy
def test_a_request_that_kills_the_upstream_fails_alone(tmp_path):
    port = free_port()
    options = ["--workers", "1", "--timeout-ms", "60000", "--", *PLAIN, "--port", port]
    with sidecar(tmp_path, "--upstream", f"http://127.0.0.1:{port}", *options) as front:
        predict(front, ["first"])
        calls = [partial(predict, front, [row]) for row in ("a", "exit", "b")]
        replies = in_one_batch(front, front, partial(predict, front, ["hold"]), calls)
        assert [reply.status_code for reply in replies] == [200, 502, 200]


def test_neither_the_command_nor_its_children_outlive_a_killed_sidecar(tmp_path):
    command = ["--", "sh", "-c", "trap '' TERM; sleep 100 & echo started; wait"]
    with start_sidecar(tmp_path, "--upstream", f"unix:{tmp_path}/none", *command, cold=True) as front:
        front.wait_logged("started")
        family = front.children()
        front.process.kill()
        assert len(family) == 3
        wait_until(lambda: all(map(is_gone, family)), "the command to end")


def test_a_command_that_fails_at_once_stops_the_sidecar(tmp_path):
    command = ["--", sys.executable, "-c", "raise SystemExit(3)"]
    with start_sidecar(tmp_path, "--upstream", f"unix:{tmp_path}/none", *command) as front:
        assert front.process.wait(30) == 1
        assert "exited with code 3 before the upstream was ready" in front.log


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_replicas_on_a_unix_socket_and_tls_share_the_load_and_cover_for_each_other(tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -days 1 -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = ["--port", port := free_port(), "--ssl-keyfile", "key.pem", "--ssl-certfile", "cert.pem"]
    with (
        tempfile.TemporaryDirectory() as short,
        plain_upstream(tmp_path, "--uds", f"{short}/s") as first,
        plain_upstream(tmp_path, *tls, cold=True) as second,
        sidecar(
            tmp_path,
            *["--upstream", f"unix:{short}/s", "--upstream", f"https://127.0.0.1:{port}"],
            *["--timeout-ms", "3000", "--max-wait-ms", "0"],
            env={"SSL_CERT_FILE": "cert.pem"},
        ) as front,
    ):
        wait_until(lambda: front.metric("carpool_workers", model="(other)") == 4)
        predict(front, ["first"])
        held = []
        for count in range(1, 5):
            held.append(front.later(predict, front, ["hold"]))
            wait_until(lambda count=count: front.metric("carpool_running_requests") == count)
        for replica in (first, first, second, second):
            replica.gate.wait_held()
        first.process.kill()
        second.gate.release()
        for _ in range(2):
            second.gate.wait_held()
            second.gate.release()
        assert {reply.result().json()["served_by"] for reply in held} == {second.process.pid}
        assert front.get("/_carpool/readyz").status_code == 200

        second.process.kill()
        second.process.wait()
        refused = predict(front, ["a"])
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [front.get(path).status_code for path in ("/_carpool/readyz", "/calls")] == [503, 503]
