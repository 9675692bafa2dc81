"""Simulated models and loads, and the score of one server under one load."""

from __future__ import annotations

from dataclasses import dataclass
from math import exp, inf
from random import Random
from typing import Any, Protocol

from carpool.batching.ticket import Failure, Ticket, Timing

from .virtual import VirtualLoop

MAX_ROWS = 128
NOISE = 0.1


@dataclass(frozen=True)
class Model:
    name: str
    per_call: float  # Milliseconds, like the rest.
    per_row: float = 0.0
    per_padded: float = 0.0
    knee: int = MAX_ROWS
    best_rows: int = MAX_ROWS
    padded_share: float = 1.0  # Padded size over real length, when grouped well.

    def seconds(self, rows: int, longest: float) -> float:
        beyond = max(0, rows - self.knee)
        return (self.per_call + rows * (self.per_row + self.per_padded * longest) + 0.01 * beyond**2) / 1000

    def length(self, chance: Random) -> int:
        return min(512, 1 + int(exp(chance.gauss(3.7, 0.9)))) if self.per_padded else 0

    @property
    def best_call(self) -> float:
        return self.seconds(self.best_rows, 60 * self.padded_share)  # The mean length is 60.


MODELS = [
    Model("GPU-like", 10, 0.05),
    Model("CPU-like", 2, 0.5),
    Model("knee", 4, 0.1, knee=24, best_rows=31),
    Model("no benefit", 0, 1, best_rows=16),
    Model("text", 3, per_padded=0.004, best_rows=48, padded_share=1.35),
]


@dataclass(frozen=True)
class Load:
    """Closed-loop `clients`, or else Poisson arrivals at `rate` times capacity."""

    name: str
    clients: int = 0
    rate: float = 0.0
    bursty: bool = False  # The same mean rate, sent in a third of the time.
    deadlines: bool = False  # Four best calls' time.


LOADS = [
    *(Load(f"{n} clients" if n > 1 else "1 client", clients=n) for n in (1, 2, 8, 64, 256)),
    *(Load(f"Poisson {rate}", rate=rate) for rate in (0.3, 0.7, 0.95)),
    Load("bursty", rate=0.5, bursty=True),
    *(Load(f"deadlines {rate}x", rate=rate, deadlines=True) for rate in (0.8, 2, 5)),
]


@dataclass(frozen=True)
class Scenario:
    model: Model
    replicas: int
    load: Load
    seed: int = 0


SCENARIOS = [Scenario(model, n, load) for load in LOADS for model in MODELS for n in (1, 4)]


class Request(Ticket, eq=False):
    world: Any = None

    def succeed(self, result: Any, timing: Timing | None) -> None:
        self.world.answered(self)

    def fail(self, failure: Failure | None) -> None:
        self.world.open -= 1


class Server(Protocol):
    def submit(self, ticket: Request) -> None: ...


class World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.model, self.load = scenario, scenario.model, scenario.load
        self.loop = VirtualLoop()
        self.open = 0
        self._noise = Random(1 + 1000 * scenario.seed)

    def call_seconds(self, tickets: list[Any]) -> float:
        longest = max(ticket.length for ticket in tickets) if self.model.per_padded else 0
        return self.model.seconds(len(tickets), longest) * max(0.5, self._noise.gauss(1, NOISE))

    def score(self, server: Server, seed: int = 0) -> float:
        """Throughput in a closed loop, answers in time under deadlines, otherwise 1 / mean latency."""
        model, load, replicas = self.model, self.load, self.scenario.replicas
        seed += 1000 * self.scenario.seed
        self._chance, self._noise, self._server = Random(seed), Random(seed + 1), server
        self._timeout = 4 * model.best_call if load.deadlines else inf
        self._turn = 0
        self._waited, self._start, self._last = 0.0, self.loop.now, self.loop.now
        self._steady: list[float] = []
        per_round = model.best_rows * replicas
        if load.clients:
            self._left = total = max(300, 16 * load.clients)
            for _ in range(load.clients):
                self.loop.call_later(self._chance.uniform(0, 2 * model.best_call), self._send)
        else:
            self._left = total = int(min(max(2000, 24 * per_round * load.rate), 32_000))
            self._rate = load.rate * per_round / model.best_call
            self._arrive()
        while self._left or self.open:
            self.loop.run(1.0)
        if load.clients or load.deadlines:
            # From the end of the first quarter until the load stops, in whole calls.
            times = self._steady
            if not times or (first := times[len(times) // 4]) == times[-1]:
                return 0.0
            end = max(times[-1], self._stopped - 2 * model.best_call)  # Later, if answers dried up.
            return sum(time > first for time in times) / (end - first)
        return total / self._waited

    def answered(self, request: Request) -> None:
        now = self.loop.now
        self.open -= 1
        if self._left and now <= request.deadline:
            self._steady.append(now)
        self._waited += now - request.arrival
        if self.load.clients:
            self._turn = self._turn + 1 if now == self._last else 0
            self._last = now
            self.loop.call_later(self._chance.uniform(2e-4, 6e-4) + 1e-5 * self._turn, self._send)

    def _send(self) -> None:
        if self._left:
            now, length = self.loop.now, self.model.length(self._chance)
            self._left -= 1
            self._stopped = now
            self.open += 1
            self._server.submit(Request(None, 1, 0, now, now + self._timeout, 0, length, world=self))

    def _arrive(self) -> None:
        self._send()
        if self._left:
            gap = self._chance.expovariate(self._rate * (3 if self.load.bursty else 1))
            burst = 3 * self.model.best_call
            if self.load.bursty and (self.loop.now + gap - self._start) % (3 * burst) > burst:
                gap += 2 * burst
            self.loop.call_later(gap, self._arrive)
