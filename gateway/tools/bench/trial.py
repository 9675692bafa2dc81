"""A whole load test: each server, each load, one report."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from ...version import __version__
from .endpoint import locate
from .generator import ask, generate
from .inputs import BenchInput
from .launch import serving
from .results import FORMAT, Load, Report, Run, Series
from .search import highest_rate
from .subject import Subject, prepare
from .terminal import ProgressLine
from .verdict import generator_warnings, verdict

GUESS_CONNECTIONS = 64
INTERRUPTED = "The test was interrupted: these are the runs that had finished."


@dataclass(frozen=True, kw_only=True)
class TrialPlan:
    """With an aim, `loads` holds one open loop, whose rate the search chooses."""

    subject: str
    loads: Sequence[Load]
    stop_when_late: bool = False
    aim_p99_ms: float | None = None
    inputs: Sequence[BenchInput] = ()
    protocol: str | None = None
    model: str | None = None
    headers: Mapping[str, str]
    tolerance: float | None


class Trial:
    def __init__(self, plan: TrialPlan, progress: ProgressLine) -> None:
        self._plan, self._progress = plan, progress
        self._report = Report(
            format=FORMAT,
            carpool_version=__version__,
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            subject=plan.subject,
            protocol="",
            inputs=0,
            checked_inputs=0,
            cores=os.cpu_count() or 1,
            series=[],
            aim_p99_ms=plan.aim_p99_ms,
        )

    async def run(self) -> Report:
        report, task = self._report, asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            if "://" in self._plan.subject:
                await self._measure("server", self._plan.subject)
            else:
                # A lower limit than a request's own rows would split it, which no unbatched server does.
                rows = await self._serve_and_measure("batched", [])
                await self._serve_and_measure("unbatched", ["--max-batch-size", str(rows)])
            report.verdict = verdict(report)
        except asyncio.CancelledError:
            report.warnings.append(INTERRUPTED)
        report.warnings += generator_warnings(report)
        return report

    async def _serve_and_measure(self, name: str, flags: list[str]) -> int:
        self._progress.say(f"starting {self._plan.subject}, {name}")
        async with serving(self._plan.subject, flags) as url:
            return (await self._measure(name, url)).rows_per_request

    async def _measure(self, name: str, url: str) -> Subject:
        plan, report = self._plan, self._report
        self._progress.say("taking each input's answer alone")
        endpoint = await locate(url, plan.protocol, plan.model, plan.headers)
        subject = await prepare(endpoint, plan.inputs, plan.tolerance, plan.loads[0].duration_s)
        if not report.series:
            report.subject = endpoint.shown if name == "server" else plan.subject
            report.protocol, report.warnings = endpoint.protocol, subject.warnings
            report.inputs, report.checked_inputs = subject.channel.size, subject.key.checked
        report.series.append(series := Series(name=name))
        if plan.aim_p99_ms is not None:
            await self._search(subject, series, plan.loads[0], plan.aim_p99_ms)
            return subject
        for load in plan.loads:
            run = await self._run(subject, series, load)
            if run.counts.late and plan.stop_when_late:
                break
        return subject

    async def _search(self, subject: Subject, series: Series, shape: Load, aim_p99_ms: float) -> None:
        connections = min(GUESS_CONNECTIONS, shape.connections)
        closed = Load(duration_s=shape.duration_s, connections=connections, deadline_ms=shape.deadline_ms)
        guess = max(0.8 * (await self._run(subject, series, closed)).throughput, 1 / shape.duration_s)
        series.highest_rate = await highest_rate(
            lambda rate: self._run(subject, series, replace(shape, rate=rate)), guess, aim_p99_ms
        )

    async def _run(self, subject: Subject, series: Series, load: Load) -> Run:
        if series.runs and series.runs[-1].counts.late:
            self._progress.say("waiting for the server to work off abandoned requests")
            await ask(subject.channel, 0, max(load.deadline_ms / 1000, load.duration_s))
        run = await generate(subject.channel, subject.key, load, self._progress.watcher(series.name, load))
        series.runs.append(run)
        self._progress.finished(series.name, run)
        return run
