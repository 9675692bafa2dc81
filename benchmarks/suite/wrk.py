"""Times a server with wrk, which takes far less of the shared cores than any Python generator."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


def measure(url: str, requests: Sequence[bytes], connections: int, seconds: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(b"%d\n%b" % (len(request), request) for request in requests)
        file.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        command += [f"-s{Path(__file__).with_suffix('.lua')}", url, "--", file.name]
        output = subprocess.check_output(command, timeout=seconds + 30)
    total, micros, p50, p99, error_statuses, broken = map(float, output.splitlines()[-1].split())
    return {
        "rps": round((total - error_statuses) / micros * 1e6, 1),
        "p50_ms": p50 / 1000,
        "p99_ms": p99 / 1000,
        "requests": int(total + broken),
        "errors": int(error_statuses + broken),
    }
