"""What the servers are asked to do. The models themselves are in `servers/shared_model.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Workload(NamedTuple):
    title: str
    model: str
    loads: tuple[int, ...] = (256,)
    """Connections; or, where there is a deadline, requests a second."""
    wrk: bool = False
    """Timed by wrk. The others are timed by `carpool bench`'s generator, which judges every answer."""
    deadline_ms: int | None = None
    tolerance: float = 1e-9
    settings: Mapping[str, str] = {}
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()

    def suits(self, server: str) -> bool:
        return server not in self.without and (not self.only or server in self.only)


WORKLOADS = {
    "W1": Workload("W1: sum of 4 floats", "rowsum", (1, 256), wrk=True),
    "W2": Workload("W2: simulated accelerator", "accelerator", wrk=True),
    "W3": Workload("W3: random forest on a DataFrame", "forest", wrk=True),
    "minilm": Workload("MiniLM on mixed lengths", "minilm", tolerance=1e-4),
    "resnet": Workload("ResNet-18 on JPEG photos", "resnet", tolerance=1e-3, without=("carpool-v2",)),
    # The model takes at most 32 rows, in 52 ms: 615 a second. The loads are 2 and 5 times that.
    "overload": Workload(
        "Overload, 250 ms deadline",
        "slow",
        (1230, 3075),
        deadline_ms=250,
        settings={"MAX_BATCH": "32", "DEADLINE_MS": "250"},
    ),
    # The floor has no error handling at all: the first bad row ends it.
    "bad": Workload("W2 with 1% bad requests", "picky", without=("floor",)),
    "tensors": Workload(
        "600 KB binary tensors", "channels", (32,), wrk=True, tolerance=1e-4, only=("carpool-v2", "triton")
    ),
}
