"""Adds up a run as it goes, in memory that does not grow with the number of requests."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from .channel import Flight
from .results import BatchSize, Counts, ErrorCount, Generator, Load, Moment, Run, Times

Outcome = Literal["right", "wrong", "refused", "failed", "late"]

PERCENTILES = ("10", "25", "50", "75", "90", "95", "99", "99.9", "99.99")
MAX_CAUSES = 20
_LEAST_MS = 0.001
_GROWTH = 1.005
_BUCKETS = 5200  # Up to two days.
_QUEUE, _MODEL = (
    re.compile(rb"\b%b\s*;(?:[^,]*;)?\s*dur=(\d{1,9}(?:\.\d+)?)" % name) for name in (b"queue", b"model")
)


class LatencyHistogram:
    """Milliseconds, in buckets half a percent wide."""

    def __init__(self) -> None:
        self._buckets = np.zeros(_BUCKETS, np.int64)
        self._sum = 0.0
        self._max = 0.0

    def add(self, values: Sequence[float]) -> None:
        if not values:
            return
        array = np.array(values)
        places = np.rint(np.log(np.maximum(array / _LEAST_MS, 1)) / np.log(_GROWTH)).astype(np.int64)
        self._buckets += np.bincount(np.minimum(places, _BUCKETS - 1), minlength=_BUCKETS)
        self._sum += float(array.sum())
        self._max = max(self._max, float(array.max()))

    def times(self) -> Times | None:
        running = self._buckets.cumsum()
        if not (count := int(running[-1])):
            return None
        places = np.searchsorted(running, [count * float(key) / 100 for key in PERCENTILES])
        values = np.minimum(_LEAST_MS * _GROWTH**places, self._max).round(3).tolist()
        percentiles = dict(zip(PERCENTILES, values, strict=True))
        return Times(mean=round(self._sum / count, 3), max=round(self._max, 3), percentiles=percentiles)


class Tally:
    """Requests are only noted as they end; `fold` does the arithmetic for many at once."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.latencies: list[float] = []
        self.lags: list[float] = []
        self.batch_sizes: list[bytes] = []
        self.timings: list[bytes] = []
        self.lag = LatencyHistogram()
        self.timeline: list[Moment] = []
        self._counts: Counter[str] = Counter()
        self._latency, self._queue, self._model = LatencyHistogram(), LatencyHistogram(), LatencyHistogram()
        self._moment_counts: Counter[str] = Counter()
        self._moment_latency = LatencyHistogram()
        self._sizes: Counter[int] = Counter()
        self._problems: dict[tuple[str, str], ErrorCount] = {}

    @property
    def counts(self) -> Counts:
        return Counts(**self._counts)

    def note_problem(self, outcome: Outcome, cause: str, flight: Flight | None = None) -> None:
        if problem := self._problems.get((outcome, cause)):
            problem.count += 1
        elif len(self._problems) < MAX_CAUSES:
            example = f"input {flight.index + 1}: {flight.describe()}" if flight and flight.status else ""
            self._problems[outcome, cause] = ErrorCount(
                outcome=outcome, cause=cause, count=1, example=example
            )

    def fold(self) -> None:
        outcomes = Counter(self.outcomes)
        self._counts.update(outcomes)
        self._moment_counts.update(outcomes)
        self._latency.add(self.latencies)
        self._moment_latency.add(self.latencies)
        self.lag.add(self.lags)
        for size, requests in Counter(self.batch_sizes).items():
            if size.isdigit() and len(size) < 10:
                self._sizes[int(size)] += requests
        timings = b",".join(self.timings)
        self._queue.add(list(map(float, _QUEUE.findall(timings))))
        self._model.add(list(map(float, _MODEL.findall(timings))))
        for noted in (self.outcomes, self.latencies, self.lags, self.batch_sizes, self.timings):
            noted.clear()

    def close_moment(self, at_s: float) -> None:
        moment = Moment(at_s=round(at_s, 3), counts=Counts(**self._moment_counts))
        if times := self._moment_latency.times():
            moment.p50_ms, moment.p99_ms = times.percentiles["50"], times.percentiles["99"]
        self.timeline.append(moment)
        self._moment_counts, self._moment_latency = Counter(), LatencyHistogram()

    def run(self, load: Load, elapsed_s: float, generator: Generator) -> Run:
        return Run(
            load=load,
            elapsed_s=round(elapsed_s, 3),
            counts=self.counts,
            throughput=round(self._counts["right"] / elapsed_s, 2),
            generator=generator,
            latency_ms=self._latency.times(),
            queue_ms=self._queue.times(),
            model_ms=self._model.times(),
            batch_sizes=[BatchSize(rows=rows, requests=count) for rows, count in sorted(self._sizes.items())],
            timeline=self.timeline,
            problems=sorted(self._problems.values(), key=lambda problem: -problem.count),
        )
