"""Times a gRPC server with h2load."""

from __future__ import annotations

import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

CONNECTIONS = 8
PREFIX = struct.Struct(">?I")  # Before each gRPC message: whether it is compressed, and its length.


def measure(url: str, message: bytes, reply_size: int, calls: int, seconds: int) -> dict[str, Any]:
    """Keeps `calls` in flight. `reply_size` is the length of the right reply to `message`."""
    connections = min(CONNECTIONS, calls)
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(PREFIX.pack(False, len(message)) + message)
        command = ["h2load", f"-c{connections}", f"-m{calls // connections}", f"-D{seconds}", f"-d{body}"]
        command += ["-Hcontent-type: application/grpc", "-Hte: trailers", f"--log-file={log}", url]
        output = subprocess.check_output(command, text=True, timeout=seconds + 30)
        latencies_ms = [int(line.split()[2]) / 1000 for line in log.read_text().splitlines()]
    ended, succeeded, received = (
        int(re.findall(pattern, output)[0])
        for pattern in (r"(\d+) done", r"(\d+) succeeded", r"(\d+)\) data")
    )
    # h2load cannot see grpc-status, and a failed call also has HTTP status 200. But it has no message.
    answers = min(succeeded, received // (PREFIX.size + reply_size))
    p50, p99 = np.percentile(latencies_ms, [50, 99]).tolist() if latencies_ms else (None, None)
    return {
        "rps": round(answers / seconds, 1),
        "p50_ms": p50,
        "p99_ms": p99,
        "requests": ended,
        "errors": ended - answers,
    }
