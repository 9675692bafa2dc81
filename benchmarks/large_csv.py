"""A large CSV over HTTP, against pandas.read_csv plus the model: python -m benchmarks.large_csv

While each is served, a second caller sends one-row requests to the same model, and notes its slowest.
"""

from __future__ import annotations

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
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
"""


def post(url: str, body: bytes) -> tuple[float, bytes]:
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(Request(url, body, {"content-type": "text/csv"})) as reply:
        answer = reply.read()
    return time.perf_counter() - began, answer


def offline(model: Any, csv: bytes, batch: int) -> tuple[float, list[float]]:
    began = time.perf_counter()
    frame = pd.read_csv(io.BytesIO(csv))
    answers = np.concatenate([model(frame[at : at + batch]) for at in range(0, len(frame), batch)])
    return time.perf_counter() - began, answers.tolist()


def csv_of(rows: int) -> bytes:
    values = np.random.default_rng(1).normal(size=(rows, 10)).round(6)
    return pd.DataFrame(values).add_prefix("x").to_csv(index=False).encode()


def main() -> None:
    namespace: dict[str, Any] = {}
    exec(MODEL, namespace)
    model, one_row = namespace["Forest"](), csv_of(1)
    files = {rows: csv_of(rows) for rows in (100_000, 1_000_000)}
    whole = {rows: offline(model, csv, rows) for rows, csv in files.items()}
    print(
        "rows | max_batch_size | served s | offline s, same batches | offline s, one call | slowest other ms"
    )
    for batch in (256, 8192):
        with (
            serving(MODEL, f"--max-batch-size={batch}", "--timeout-ms=120000") as url,
            ThreadPoolExecutor() as pool,
        ):
            url += "/forest"
            post(url, csv_of(30_000))
            for rows, csv in files.items():
                large, slowest = pool.submit(post, url, csv), 0.0
                while not large.done():
                    slowest = max(slowest, post(url, one_row)[0])
                    time.sleep(0.05)
                seconds, answer = large.result()
                assert json.loads(answer) == whole[rows][1]
                # The time of small batches is in proportion to the rows, so it is taken on the smaller file.
                same = offline(model, files[100_000], batch)[0] * rows / 100_000
                figures = f"{seconds:.2f} | {same:.2f} | {whole[rows][0]:.2f} | {1000 * slowest:.0f}"
                print(f"{rows:,} | {batch:,} | {figures}", flush=True)


if __name__ == "__main__":
    main()
