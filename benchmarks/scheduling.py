"""The scheduler's promises over real HTTP, at default settings: python -m benchmarks.scheduling"""

from __future__ import annotations

import socket
import statistics
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from .local import load, serving

SECONDS = 4
PAIRS = [(n, 2 * n) for n in range(1000)]
MODELS = """
import time, carpool

def costing(per_call, per_row, numbers):
    time.sleep(per_call + per_row * len(numbers))
    return [2 * n for n in numbers]

@carpool.model
def free(numbers: list[int]):
    return [2 * n for n in numbers]

@carpool.model
def wide(numbers: list[int]):
    return costing(0.020, 0.0001, numbers)

@carpool.model(max_batch_size=32)
def narrow(numbers: list[int]):
    return costing(0.020, 0.001, numbers)
"""


def lone_ms(url: str, model: str, pause: float = 0.0) -> float:
    """The median latency of one client that pauses this long between requests."""
    address = urlsplit(url)
    request = f"POST /{model} HTTP/1.1\r\ncontent-length: 2\r\n\r\n21".encode()

    def ask() -> None:
        client.sendall(request)
        assert client.recv(4096).endswith(b"\r\n42")

    with socket.create_connection((address.hostname, address.port)) as client:
        return median_ms(ask, pause)


def median_ms(action: Callable[[], None], pause: float = 0.0) -> float:
    times = []
    for _ in range(100):
        time.sleep(pause)
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def main() -> None:
    with serving(MODELS) as url:
        lone, own = lone_ms(url, "wide"), median_ms(lambda: time.sleep(0.0201))
        print(f"lone client: {lone:.2f} ms, of which the model takes {own:.2f}")
        # A core that has been idle for 20 ms is slower to wake, whatever it then runs.
        for how, pause in (("back to back", 0.0), ("after 20 ms idle", 0.020)):
            bare = lone_ms(url, "free", pause)
            print(f"  bare round trip, {how}: {bare:.2f} ms, which leaves {lone - own - bare:.2f}")

        load(f"{url}/wide", PAIRS, duration_s=1, connections=8)
        rate = load(f"{url}/wide", PAIRS, duration_s=SECONDS, connections=8).throughput
        print(f"8 clients, 20 ms + 0.1 ms a row: {rate:.0f} a second, {rate / (8 / 0.0208):.0%} of the ideal")

        capacity = 32 / 0.052
        for times in (2, 5):
            shape = {"rate": times * capacity, "arrivals": "poisson", "connections": 4000, "deadline_ms": 250}
            run = load(f"{url}/narrow", PAIRS, {"x-timeout-ms": "250"}, duration_s=2 * SECONDS, **shape)
            print(f"{times} times capacity: {run.throughput / capacity:.0%} of it in time; {run.counts}")


if __name__ == "__main__":
    main()
