"""The scheduler's promises over real HTTP, at default settings: python -m benchmarks.scheduling"""

from __future__ import annotations

import statistics
import time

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


def slept_ms(seconds: float) -> float:
    """What such a sleep really takes here."""
    times = []
    for _ in range(30):
        began = time.perf_counter()
        time.sleep(seconds)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def main() -> None:
    with serving(MODELS) as url:
        bare = load(f"{url}/free", PAIRS, duration_s=1, connections=1).percentile("50")
        lone = load(f"{url}/wide", PAIRS, duration_s=SECONDS, connections=1).percentile("50")
        own = slept_ms(0.0201)
        print(
            f"lone client: {lone:.2f} ms = model {own:.2f} + bare round trip {bare:.2f} + {lone - own - bare:.2f}"
        )

        load(f"{url}/wide", PAIRS, duration_s=1, connections=8)
        rate = load(f"{url}/wide", PAIRS, duration_s=SECONDS, connections=8).throughput
        print(f"8 clients, 20 ms + 0.1 ms a row: {rate:.0f} a second, {rate / (8 / 0.0208):.0%} of the ideal")

        capacity = 32 / 0.052
        for times in (2, 5):
            shape = {"rate": times * capacity, "arrivals": "poisson", "connections": 4000, "deadline_ms": 250}
            run = load(f"{url}/narrow", PAIRS, {"x-timeout-ms": "250"}, duration_s=2 * SECONDS, **shape)
            print(
                f"{times} times capacity: {run.throughput / capacity:.0%} of it right and in time; {run.counts}"
            )


if __name__ == "__main__":
    main()
