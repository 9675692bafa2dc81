"""Starts upstreams and sidecars."""

import sys
from contextlib import contextmanager
from pathlib import Path

from tests.serving import CARPOOL, COLD_CARPOOL, PYTHON, Server

UVICORN = [sys.executable, "-m", "uvicorn", "--no-access-log", "--app-dir", Path(__file__).parent]
PLAIN = [*UVICORN, "plain_upstream:app"]
PLAIN_ENV = {"PYTHONPATH": "."}
ONE_CALL_AT_ONCE = ["--workers", "1", "--max-wait-ms", "0"]


def plain_upstream(folder, *arguments, cold=False):
    command = PLAIN if cold else [PYTHON, *PLAIN[1:]]
    return Server([*command, *(arguments or ["--port", "0"])], folder, PLAIN_ENV)


def start_sidecar(folder, *arguments, env=None, cold=False):
    carpool = COLD_CARPOOL if cold else CARPOOL
    return Server([*carpool, "sidecar", "--port", "0", *arguments], folder, {**PLAIN_ENV, **(env or {})})


@contextmanager
def sidecar(folder, *arguments, env=None, cold=False):
    with start_sidecar(folder, *arguments, env=env, cold=cold) as server:
        # Not `wait_ready`, which would take a supervised uvicorn's line for the sidecar's.
        ready = server.wait_logged(r"Carpool is ready at (\S+:(\d+)) \(metrics")
        server.url = server.http.base_url = ready[1]
        server.port = int(ready[2])
        yield server


def in_one_batch(front, upstream, blocker, calls):
    """The results of `calls`, all queued at `front` while `blocker` holds the upstream's only slot."""
    held = front.later(blocker)
    upstream.gate.wait_held()
    futures = []
    for call in calls:  # One by one, so that the order of the rows is known.
        futures.append(front.later(call))
        front.wait_queued(len(futures))
    upstream.gate.release()
    held.result()
    return [future.result() for future in futures]


def predict(server, rows, model="echo", **options):
    return server.post(f"/v1/models/{model}:predict", json={"instances": rows}, **options)
