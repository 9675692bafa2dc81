"""What an API key and the access log cost on W1, at 256 connections: python -m benchmarks.keys

Each setting has a server of its own. They take turns, so that the machine's drift falls on all alike,
and the share given is the median of the rounds' own shares.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import truediv

from .local import serving
from .suite import wrk

CONNECTIONS = 256
KEY = uuid.uuid4().hex
TARGET = 0.9
IDS = 50_000  # Far more heads than the express lane remembers.
BODY = b"[1.0,2.0,3.0,4.0]"
MODEL = """
from typing import Annotated
import carpool, numpy as np

@carpool.model
def predict(x: Annotated[np.ndarray, carpool.Tensor("float64", (4,))]):
    return x.sum(axis=1, keepdims=True)
"""
SETTINGS = {"no key": [], "key": ["--api-keys", KEY], "access log": ["--access-log", "--log-format=json"]}


def request(keyed: bool, with_id: bool) -> bytes:
    lines = ["POST /predict HTTP/1.1", "host: 127.0.0.1", "content-type: application/json"]
    lines += [f"content-length: {len(BODY)}"]
    lines += [f"authorization: Bearer {KEY}"] if keyed else []
    lines += [f"x-request-id: {uuid.uuid4()}"] if with_id else []
    return "\r\n".join([*lines, "", ""]).encode() + BODY


@contextmanager
def silenced() -> Iterator[None]:
    """Processes started inside write their standard error to the null device."""
    kept = os.dup(2)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def compare(urls: dict[str, str], with_ids: bool, rounds: int, seconds: int) -> dict[str, list[float]]:
    """Each setting's requests a second, in each round."""
    loads = {name: [request(name == "key", with_ids) for _ in range(IDS if with_ids else 1)] for name in urls}
    rates: dict[str, list[float]] = {name: [] for name in urls}
    for turn in range(rounds):
        for name in list(urls)[:: -1 if turn % 2 else 1]:
            run = wrk.measure(urls[name], loads[name], CONNECTIONS, seconds)
            if run["errors"]:
                sys.exit(f"{name}: {run['errors']} of {run['requests']} requests failed")
            rates[name].append(run["rps"])
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=1, help="of each run")
    parser.add_argument("--keys-only", action="store_true", help="leave out the access log")
    options = parser.parse_args()
    names = ["no key", "key"] if options.keys_only else list(SETTINGS)
    with ExitStack() as servers:
        with silenced():
            urls = {name: servers.enter_context(serving(MODEL, *SETTINGS[name])) for name in names}
        compare(urls, with_ids=False, rounds=1, seconds=1)  # Warms up.
        print("| Heads | Setting | Median requests/s | Range | Of no key |\n|---|---|---|---|---|")
        shares = {}
        for heads, with_ids in [("all alike", False), ("each with its own id", True)]:
            rates = compare(urls, with_ids, options.rounds, options.seconds)
            for name, runs in rates.items():
                median = statistics.median(runs)
                share = shares[heads, name] = statistics.median(map(truediv, runs, rates["no key"]))
                spread = f"{min(runs):,.0f} to {max(runs):,.0f}"
                print(f"| {heads} | {name} | {median:,.0f} | {spread} | {share:.0%} |", flush=True)
    for (heads, name), share in shares.items():
        if name == "key":
            verdict = "met" if share >= TARGET else "missed"
            print(f"A key, heads {heads}: the target of {TARGET:.0%} is {verdict}.")


if __name__ == "__main__":
    main()
