"""Throughput of one worker and of four, on a two-node Ray cluster: `python -m benchmarks.ray_cluster`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .local import load, serving
from .suite.processes import enter_loopback_namespace

HOST = "127.0.0.2"
ADDRESS = f"{HOST}:6379"
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray looks for a route to the internet.
    "RAY_AUTH_MODE": "disabled",
}
MODEL = """
import time, carpool

@carpool.model(max_batch_size=8)
def double(numbers: list[int]) -> list[int]:
    time.sleep(0.05)
    return [2 * number for number in numbers]
"""
_START_SECONDS = 90
# `ray start` joins a cluster only with clusters switched on, and would then look for that route too.
_RAY = f"""
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: {HOST!r}
main()
"""


class Node:
    """A Ray node on this machine, in a network namespace that has only loopback."""

    def __init__(self, home: Path, *flags: str) -> None:
        if {name for name, link in psutil.net_if_stats().items() if link.isup} != {"lo"}:
            raise RuntimeError("Ray listens on every interface: start it only where loopback is the only one")
        # Even with usage statistics off, Ray queries cloud metadata addresses unless this file exists.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        command = [sys.executable, "-c", _RAY, "start", "--block", "--disable-usage-stats"]
        command += [f"--node-ip-address={HOST}", "--object-store-memory=200000000", *flags]
        environment = {**os.environ, **ENVIRONMENT, "HOME": str(home), "RAY_TMPDIR": str(home)}
        with tempfile.NamedTemporaryFile(dir=home, delete=False) as output:
            self.process = psutil.Popen(
                command,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                cwd=home,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        log, deadline = Path(output.name), time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
            time.sleep(0.1)

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def kill(self) -> None:
        """As a power cut would. `ray stop` would also end other people's Ray processes."""
        for member in self.family():
            with suppress(psutil.Error):
                member.kill()
        self.process.wait()


@contextmanager
def two_nodes(cpus: int, gpus: int = 0) -> Iterator[tuple[Node, Node]]:
    """A head and a second node, each of which claims to have these resources."""
    claims = f"--num-cpus={cpus}", f"--num-gpus={gpus}"
    nodes: list[Node] = []
    # The path is short, as those of Ray's sockets must be.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home:
        try:
            head = "--head", "--include-dashboard=false"
            nodes.append(
                Node(Path(home), *head, "--min-worker-port=20000", "--max-worker-port=20999", *claims)
            )
            ports = "--min-worker-port=21000", "--max-worker-port=21999"
            nodes.append(Node(Path(home), f"--address={ADDRESS}", *ports, *claims))
            yield nodes[0], nodes[1]
        finally:
            for node in nodes:
                node.kill()


def main() -> None:
    enter_loopback_namespace()
    os.environ.update(ENVIRONMENT)
    pairs = [(number, 2 * number) for number in range(1000)]
    rates = []
    with two_nodes(cpus=2):  # Four workers need both.
        for workers in (1, 4):
            with serving(MODEL, f"--ray={ADDRESS}", f"--workers={workers}") as url:
                run = load(f"{url}/double", pairs, connections=64, duration_s=5)
            if run.counts.right != run.counts.total:
                raise SystemExit(f"not every answer was right: {run.problems}")
            rates.append(run.throughput)
            print(f"{workers} worker(s): {run.throughput:.0f} requests/s")
    print(f"four against one: {rates[1] / rates[0]:.2f} times")


if __name__ == "__main__":
    main()
