"""Times the DataFrame handler alone: one-row requests, joins, long CSV files and long JSON."""

from __future__ import annotations

import argparse
import io
import json
import pickle
import threading
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import pandas as pd

from carpool.handlers.contract import BodyHints, InputLimits, Joiner, Reader
from carpool.handlers.tables import kind
from carpool.handlers.tables.schema import Columns

RANDOM = np.random.default_rng(0)


def handler(columns: dict[str, Any] | None, content_type: str) -> tuple[Reader, Joiner]:
    annotation = Annotated[pd.DataFrame, Columns(columns)] if columns else pd.DataFrame
    spec = kind.describe("rows", annotation)
    assert spec is not None
    return kind.decoder(spec, InputLimits()).reader(BodyHints(content_type)), kind.joiner(spec, annotation)


def best(work: Callable[[], Any], number: int = 1, repeat: int = 5) -> float:
    return min(timeit.repeat(work, number=number, repeat=repeat)) / number


def longest_stall(work: Callable[[], Any]) -> float:
    """How long another thread has to wait for the GIL, at worst, while `work` runs."""
    thread = threading.Thread(target=work)
    longest, last = 0.0, time.perf_counter()
    thread.start()
    while thread.is_alive():
        time.sleep(0.0005)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    return longest


def one_row_requests() -> None:
    floats = {f"feature_{place}": value for place, value in enumerate(RANDOM.normal(size=30).tolist())}
    for label, row in {
        "30 floats": floats,
        "30 floats, 1 int, 1 text": floats | {"n": 1, "t": "web"},
    }.items():
        for columns in ({name: type(value) for name, value in row.items()}, None):
            read, joiner = handler(columns, "application/json")
            body = json.dumps(row).encode()
            datas = [read(body).data for _ in range(256)]
            print(
                f"{label}, {'declared' if columns else 'undeclared'}:",
                f"decode {best(partial(read, body), 5000) * 1e6:.1f} us,",
                f"pickle 256 {best(partial(pickle.dumps, datas), 20) * 1e3:.2f} ms,",
                f"join 256 {best(partial(joiner.join, datas), 20) * 1e3:.2f} ms",
            )


def long_files(rows: int) -> None:
    mixed = {
        "id": np.arange(rows),
        "zip": [f"{code:05d}" for code in RANDOM.integers(0, 99999, rows)],
        "city": RANDOM.choice(["Oslo", "New York", "Washington, DC"], rows),
        "amount": RANDOM.normal(size=rows).round(2),
        "score": RANDOM.normal(size=rows),
        "count": RANDOM.integers(0, 100, rows),
    }
    frames = {
        "4 numbers, a city": pd.DataFrame(mixed).drop(columns="zip"),
        "4 numbers, a city, a postcode": pd.DataFrame(mixed),
        "10 full floats": pd.DataFrame(RANDOM.normal(size=(rows, 10))).add_prefix("x"),
        "10 small ints": pd.DataFrame(RANDOM.integers(0, 1000, (rows, 10))).add_prefix("x"),
    }
    for label, frame in frames.items():
        # Writing CSV is slow, so a longer file repeats the first rows.
        head, _, lines = frame[:100_000].to_csv(index=False).encode().partition(b"\n")
        body = head + b"\n" + lines * max(rows // 100_000, 1)
        baseline = best(lambda body=body: pd.read_csv(io.BytesIO(body)), repeat=3)
        types = {name: {"i": int, "f": float}.get(dtype.kind, str) for name, dtype in frame.dtypes.items()}
        for columns in (types, None):
            work = partial(handler(columns, "text/csv")[0], body)
            taken = best(work, repeat=3)
            print(
                f"{rows} rows of {label}, {'declared' if columns else 'undeclared'}: {taken * 1e3:.0f} ms,",
                f"{taken / baseline:.2f} x read_csv, longest stall {longest_stall(work) * 1e3:.0f} ms",
            )


def long_json(rows: int) -> None:
    body = pd.DataFrame(RANDOM.normal(size=(rows, 10))).add_prefix("x").to_json(orient="records").encode()
    work = partial(handler(None, "application/json")[0], body)
    print(
        f"{rows} JSON records of 10 floats: {best(work, repeat=3) * 1e3:.0f} ms,",
        f"longest stall {longest_stall(work) * 1e3:.0f} ms,",
        f"against {longest_stall(partial(msgspec.json.decode, body)) * 1e3:.0f} ms for a parse in one call",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="rows in each CSV file")
    arguments = parser.parse_args()
    one_row_requests()
    long_files(arguments.rows)
    long_json(arguments.rows)
