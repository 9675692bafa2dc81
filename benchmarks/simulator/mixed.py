"""Mixed traffic in virtual time: large requests, many keys, priorities, API keys and changing costs.

Each case returns its figures by name. Its model starts cold, with no setting but its limits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from random import Random
from statistics import fmean, median, quantiles
from typing import Any

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits
from carpool.batching.ticket import Cause, Failure, Ticket, Timing

from .virtual import VirtualLoop
from .world import NOISE

Figures = dict[str, float]
CallSeconds = Callable[[Hashable, int, int], float]  # From a call's key, rows and longest row.


class Request(Ticket, eq=False, kw_only=True):
    """Its payload is its rows' lengths."""

    loop: VirtualLoop
    then: Callable[[], Any] | None = None
    outcome: Cause | str | None = None
    seconds: float = 0.0

    def succeed(self, result: Any, timing: Timing) -> None:
        self._end("answered" if self.loop.now <= self.deadline else Cause.EXPIRED)

    def fail(self, failure: Failure) -> None:
        self._end(failure.cause)

    def cut(self, start: int, stop: int) -> Any:
        return self.payload[start:stop]

    def sort_by_length(self, padding: float) -> Sequence[int] | None:
        if self.rows * self.length - sum(self.payload) <= padding:
            return None
        self.payload = sorted(self.payload, reverse=True)
        return self.payload

    def _end(self, outcome: Cause | str) -> None:
        self.outcome, self.seconds = outcome, self.loop.now - self.arrival
        if self.then:
            self.loop.call_later(0.001, self.then)


class Server:
    """A real batcher, with a simulated model and its callers."""

    def __init__(self, seed: int, seconds: CallSeconds, workers: int = 1, **limits: Any) -> None:
        self.loop, self.chance, self.seconds = VirtualLoop(), Random(seed), seconds
        self.calls: list[float] = []
        self.batcher = Batcher(Limits(**limits), loop=self.loop, clock=self.loop.time)
        for _ in range(workers):
            self.batcher.add_worker(_Worker(self))

    def send(
        self, lengths: Sequence[int] = (0,), timeout: float = 30.0, key: Any = "k", **fields: Any
    ) -> Request:
        now = self.loop.now
        request = Request(
            lengths, len(lengths), key, now, now + timeout, 0, max(lengths), loop=self.loop, **fields
        )
        self.batcher.submit(request)
        return request

    def poisson(self, rate: float, seconds: float, send: Callable[[], Request]) -> list[Request]:
        """The list fills as the loop runs."""
        sent: list[Request] = []
        at = 0.0
        while (at := at + self.chance.expovariate(rate)) < seconds:
            self.loop.call_later(at, lambda: sent.append(send()))
        return sent

    def one_after_another(self, times: int, lengths: Sequence[int], **fields: Any) -> list[Request]:
        sent: list[Request] = []

        def send() -> None:
            if len(sent) < times:
                sent.append(self.send(lengths, then=send, **fields))

        send()
        return sent


class _Worker:
    def __init__(self, server: Server) -> None:
        self.server = server

    def run(self, call: Any) -> None:
        server, rows = self.server, sum(map(len, call.payloads))
        seconds = server.seconds(call.key, rows, max(map(max, call.payloads)))
        server.calls.append(seconds * max(0.5, server.chance.gauss(1, NOISE)))
        server.loop.call_later(server.calls[-1], call.finish, call.payloads)

    def abort(self) -> None:
        raise AssertionError("a healthy worker was taken for stuck")


def line(per_call: float, per_row: float) -> CallSeconds:
    return lambda key, rows, longest: per_call + per_row * rows


def padding(key: Hashable, rows: int, longest: int) -> float:
    """A small transformer on a CPU: 8 ms for a query, 33 ms for a chunk of 900 characters."""
    return 0.007 + 3e-5 * rows * longest


def share(requests: Iterable[Request], outcome: Cause | str = "answered") -> float:
    return fmean([request.outcome == outcome for request in requests] or [0])


def refused_on_arrival(requests: list[Request]) -> float:
    """Of those that were not answered."""
    return fmean([not request.seconds for request in requests if request.outcome != "answered"] or [1])


def live_beside_bulk(seed: int, workers: int = 1) -> Figures:
    server, table = Server(seed, line(0.012, 4e-5), workers, max_batch_size=1024), [0] * 50_000
    alone = server.one_after_another(2, table)
    server.loop.run(6 / workers)
    shared = server.one_after_another(4, table)
    live = server.poisson(50, 20 / workers, lambda: server.send(timeout=0.05))
    server.loop.run(60)
    rate = share(shared) * alone[1].seconds / fmean(request.seconds for request in shared)
    return {"50 ms callers in time": share(live), "bulk rate, of its rate alone": rate}


def queries_beside_reindex(seed: int) -> Figures:
    server = Server(seed, padding)
    chunks = [server.chance.randint(850, 950) for _ in range(1000)]
    alone = server.send(chunks, 60)
    server.loop.run(60)
    first_call = server.calls[0]

    def query() -> Request:
        return server.send([server.chance.randint(20, 50)])

    idle = server.poisson(4, 5, query)
    server.loop.run(5)
    shared, live = server.send(chunks, 60), server.poisson(4, 30, query)
    server.loop.run(60)
    p95 = quantiles([request.seconds for request in live], n=20)[-1]
    return {
        "queries answered": share(live),
        "p95 over the idle median": p95 / median(request.seconds for request in idle),
        "re-index rate, of its rate alone": share([shared]) * alone.seconds / shared.seconds,
        "seconds of the cold model's first call": first_call,
    }


def large_at_twice_capacity(seed: int, workers: int = 1) -> Figures:
    server = Server(seed, line(0.005, 2.3e-4), workers)  # 0.5 s for 2,000 rows.
    sent = server.poisson(4 * workers, 30, lambda: server.send([0] * 2000, 4))
    server.loop.run(40)
    in_time = [r for r in sent if r.outcome == "answered" and r.arrival + r.seconds <= 30]
    rest = [request for request in sent if request.outcome != "answered"]
    return {
        "of capacity answered": len(in_time) / (60 * workers),
        "of the rest by 504": share(rest, Cause.EXPIRED),
        "of the rest refused on arrival": refused_on_arrival(rest),
    }


def too_large_for_its_deadline(seed: int) -> Figures:
    server = Server(seed, line(0.005, 0.001))
    cold = server.send([0] * 20_000, 3)
    server.loop.run(3)
    warm = server.send([0] * 20_000, 3)
    server.loop.run(3)
    refused = share([cold, warm], Cause.REFUSED)
    return {"refused": refused, "after seconds, cold": cold.seconds, "after seconds, warm": warm.seconds}


def mixed_lengths(seed: int) -> Figures:
    chance, spent = Random(seed), []
    texts = [chance.randint(20, 70) if n % 5 else chance.randint(600, 1100) for n in range(125)]
    for requests in ([texts], [[text] for text in texts]):
        server = Server(seed, padding)
        for _ in range(4):
            for lengths in requests:
                server.send(lengths)
            server.loop.run(10)
        spent.append(sum(server.calls))
    return {"cost of one list, over its texts sent singly": spent[0] / spent[1]}


def flood_of_new_keys(seed: int) -> Figures:
    server, seeds = Server(seed, line(0.02, 1e-4)), count()
    flood = server.poisson(100, 10, lambda: server.send(timeout=1, key=next(seeds)))
    plain = server.poisson(10, 10, lambda: server.send(timeout=1))
    server.loop.run(25)
    return {
        "plain caller answered": share(plain),
        "flood's rest refused on arrival": refused_on_arrival(flood),
    }


def flood_of_low_priority(seed: int) -> Figures:
    server = Server(seed, line(0.02, 1e-3), max_batch_size=32, max_queue=200)
    server.poisson(2000, 3, lambda: server.send(priority=100))
    urgent = server.poisson(50, 3, lambda: server.send(priority=1))
    server.loop.run(10)
    return {"priority 1 answered": share(urgent)}


def flood_from_one_api_key(seed: int) -> Figures:
    figures = {}
    for name, timeout in (("250 ms deadlines", 0.25), ("a full queue", 30.0)):
        server = Server(seed, line(0.02, 1e-3), max_batch_size=32, max_queue=500)
        server.poisson(2000, 3, lambda: server.send(timeout=timeout, caller=1))  # noqa: B023
        other = server.poisson(50, 3, lambda: server.send(timeout=timeout, caller=2))  # noqa: B023
        server.loop.run(10)
        figures[f"other key answered, {name}"] = share(other)
    return figures


def large_beside_a_flood(seed: int) -> Figures:
    server = Server(seed, line(0.02, 1e-3), max_batch_size=32)
    server.poisson(900, 6, lambda: server.send(timeout=0.5))
    server.loop.run(1)
    large = server.send([0] * 400, 5)
    server.loop.run(10)
    return {"large request answered": share([large])}


def cost_rises(seed: int) -> Figures:
    server = Server(seed, line(0.005, 1e-4))
    server.poisson(200, 5, lambda: server.send(timeout=1))
    server.loop.run(5)
    server.seconds = line(0.005, 0.02)
    sent = server.poisson(200, 6, lambda: server.send(timeout=1))
    server.loop.run(10)
    answered = [r for r in sent if r.outcome == "answered" and r.arrival + r.seconds <= 11]
    return {"of capacity answered in the next 6 s": len(answered) / (6 * 49)}


CASES: dict[str, Callable[[int], Figures]] = {
    "50 ms callers beside 50,000-row requests": live_beside_bulk,
    "queries beside a 1,000-chunk re-index": queries_beside_reindex,
    "2,000-row requests at twice capacity": large_at_twice_capacity,
    "a request of 20 s with a 3 s deadline": too_large_for_its_deadline,
    "125 texts of mixed length": mixed_lengths,
    "a flood of new keys at twice capacity": flood_of_new_keys,
    "a queue full of the lowest priority": flood_of_low_priority,
    "a flood from one API key": flood_from_one_api_key,
    "a large request beside a flood of small ones": large_beside_a_flood,
    "a row's cost rises 200-fold": cost_rises,
}
