"""The three simulated accelerators of `benchmarks.pipelines`. Each adds 1 to its rows."""

import os
import time

import numpy as np

MAX_BATCH = 32
# Milliseconds for a call and for a row. The second is the slowest.
COSTS = {"first": (4, 0.1), "second": (10, 0.2), "third": (4, 0.1)}
SCALE = float(os.environ.get("COST_SCALE", "1"))


def run(stage: str, rows: np.ndarray) -> np.ndarray:
    call_ms, row_ms = COSTS[stage]
    if SCALE:
        time.sleep(SCALE * (call_ms + row_ms * len(rows)) / 1000)
    return rows + 1
