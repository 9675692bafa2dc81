"""A large CSV over HTTP, against pandas.read_csv plus the model: python -m benchmarks.large_csv

While each is served, a second caller sends one-row requests to the same model, and notes its slowest.
"""

from __future__ import annotations

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from operator import itemgetter
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd

from .local import serving

MODEL = """
import carpool, numpy as np, pandas as pd
from sklearn.ensemble import RandomForestClassifier

@carpool.model
class Forest:
    def __init__(self):
        samples = np.random.default_rng(0).normal(size=(500, 10))
        self.forest = RandomForestClassifier(random_state=0).fit(samples, samples.sum(axis=1) > 0)

    def __call__(self, rows: pd.DataFrame):
        return self.forest.predict_proba(rows.to_numpy())[:, 1]

@carpool.model
class Sum:  # Next to free, so that it shows the server's own cost.
    def __call__(self, rows: pd.DataFrame):
        return rows.to_numpy().sum(axis=1).round(6)
"""
ROWS = 100_000
CASES = [("Sum", 256, (1, 10)), ("Forest", 256, (1,)), ("Forest", 8192, (1, 10))]


def post(url: str, body: bytes) -> tuple[float, bytes]:
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(Request(url, body, {"content-type": "text/csv"})) as reply:
        answer = reply.read()
    return time.perf_counter() - began, answer


def offline(model: Any, csv: bytes, batch: int) -> tuple[float, Any]:
    began = time.perf_counter()
    frame = pd.read_csv(io.BytesIO(csv))
    answers = np.concatenate([model(frame[at : at + batch]) for at in range(0, len(frame), batch)])
    return time.perf_counter() - began, answers


def served(url: str, csv: bytes, one_row: bytes, expected: Any) -> tuple[float, float]:
    """Seconds for the large request, and for the slowest small one beside it."""
    with ThreadPoolExecutor() as pool:
        large, slowest = pool.submit(post, url, csv), 0.0
        while not wait([large], timeout=0.02).done:
            slowest = max(slowest, post(url, one_row)[0])
    seconds, answer = large.result()
    np.testing.assert_allclose(json.loads(answer), expected, atol=1e-9)
    return seconds, slowest


def main() -> None:
    namespace: dict[str, Any] = {}
    exec(MODEL, namespace)
    values = np.random.default_rng(1).normal(size=(ROWS, 10)).round(6)
    header, *lines = pd.DataFrame(values).add_prefix("x").to_csv(index=False).encode().splitlines(True)
    print("model | max_batch_size | rows | served s | offline s, same batches | one call | slowest other ms")
    for name, batch, sizes in CASES:
        model = namespace[name]()
        with serving(MODEL, f"--max-batch-size={batch}", "--timeout-ms=120000") as url:
            url += f"/{name.lower()}"
            post(url, header + b"".join(lines[:30_000]))
            for size in sizes:
                csv, runs = header + b"".join(lines) * size, range(3 if size == 1 else 1)
                whole, expected = min((offline(model, csv, ROWS * size) for _ in runs), key=itemgetter(0))
                same = offline(model, csv, batch)[0]
                seconds, slowest = min(served(url, csv, header + lines[0], expected) for _ in runs)
                figures = f"{seconds:.2f} | {same:.2f} | {whole:.2f} | {1000 * slowest:.0f}"
                print(f"{name} | {batch:,} | {ROWS * size:,} | {figures}", flush=True)


if __name__ == "__main__":
    main()
