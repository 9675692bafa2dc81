"""Live progress on standard error, and the summary on standard output."""

from __future__ import annotations

import re

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .generator import Watcher
from .results import Load, Report, Run
from .tally import Tally
from .verdict import figure

OUTCOMES = ("wrong", "refused", "failed", "late")
MAX_PROBLEMS = 8
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class ProgressLine:
    """One line that rewrites itself on a terminal, and one line a run anywhere."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)

    def __enter__(self) -> ProgressLine:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, doing: str) -> None:
        self._live.update(_text(f"{doing} ...", "dim"), refresh=self._live.is_started)

    def watcher(self, name: str, load: Load) -> Watcher | None:
        def show(elapsed: float, tally: Tally) -> None:
            counts = tally.counts
            line = Table.grid(padding=(0, 1))
            line.add_row(
                ProgressBar(load.duration_s, elapsed, width=16),
                _text(
                    f"{run_label(name, load)}: {figure(counts.right / elapsed)}/s, "
                    f"p99 {figure(tally.timeline[-1].p99_ms)} ms, {counts.total - counts.right:,} errors"
                ),
            )
            self._live.update(line, refresh=True)

        return show if self._live.is_started else None

    def finished(self, name: str, run: Run) -> None:
        line = (
            f"{run_label(name, run.load)}: {figure(run.throughput)}/s, p99 {figure(run.percentile('99'))} ms"
        )
        self._console.print(_text(line, "dim"), soft_wrap=True)


def run_label(name: str, load: Load) -> str:
    return load.label if name == "server" else f"{name}, {load.label}"


def describe(report: Report) -> str:
    inputs = f"{report.inputs:,} input{'s' * (report.inputs != 1)}"
    checked = "all" if report.checked_inputs == report.inputs else f"{report.checked_inputs:,}"
    return f"{report.protocol} protocol, {inputs}, {checked} checked"


def print_summary(report: Report) -> None:
    console = Console(highlight=False)
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Load", no_wrap=True)
    for name in ("Right/s", "p50 ms", "p99 ms", "Batch", *map(str.title, OUTCOMES)):
        table.add_column(name, justify="right", no_wrap=True)
    problems = []
    for series in report.series:
        if series.name != "server":
            table.add_row(_text(series.name, "bold"))
        for run in series.runs:
            figures = run.throughput, run.percentile("50"), run.percentile("99"), run.mean_batch_size
            counts = (getattr(run.counts, outcome) for outcome in OUTCOMES)
            errors = (_text(f"{count:,}", "red" if count else "dim") for count in counts)
            table.add_row(_text(run.load.label), *map(figure, figures), *errors)
            problems += [
                f"{run_label(series.name, run.load)}: {problem.count:,} {problem.outcome}, {problem.cause}"
                + (f" ({problem.example})" if problem.example else "")
                for problem in run.problems
            ]
    console.print(_text(f"{report.subject}: {describe(report)}", "bold"), soft_wrap=True)
    # A figure that was cut short to fit would be a wrong figure.
    console.width = max(
        console.width, console.measure(table, options=console.options.update(width=500)).maximum
    )
    console.print("", table, "", sep="\n")
    lines = [_text(problem) for problem in problems[:MAX_PROBLEMS]]
    lines += [_text(f"Warning: {warning}", "yellow") for warning in report.warnings]
    lines += [_text(sentence, "" if place else "bold") for place, sentence in enumerate(report.verdict)]
    lines += [_text(f"Failed: {missed}", "red") for missed in report.missed_thresholds]
    for line in lines:
        console.print(line, soft_wrap=True)


def _text(text: str, style: str = "") -> Text:
    """Never markup, and never an escape sequence: some of it comes from the server."""
    return Text(_CONTROL.sub("?", text), style)
