"""Starts Carpool on a model given as text, and loads it, for the benchmarks that need no rival."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from carpool.tools.bench.generator import generate
from carpool.tools.bench.http import HttpChannel, HttpRequest
from carpool.tools.bench.results import Load, Run


@contextmanager
def serving(source: str, *flags: str) -> Iterator[str]:
    """The server's URL."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(source)
        with serving_target("model.py", *flags, folder=folder) as url:
            yield url


@contextmanager
def serving_target(target: str, *flags: str, folder: str | None = None) -> Iterator[str]:
    command = [sys.executable, "-m", "carpool", "serve", target, "--port=0", "--log-level=error", *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


def load(
    url: str, pairs: Sequence[tuple[Any, Any]], headers: Mapping[str, str] | None = None, **shape: Any
) -> Run:
    """Send each pair's input in turn, and check each reply against its answer."""
    requests = [
        HttpRequest(msgspec.json.encode(item), {"content-type": "application/json"}) for item, _ in pairs
    ]

    def is_right(flight: Any) -> bool:
        return flight.status == 200 and msgspec.json.decode(flight.body) == pairs[flight.index][1]

    channel = HttpChannel(url, requests, headers or {})
    return uvloop.run(generate(channel, is_right, Load(**{"deadline_ms": 30_000, **shape})))
