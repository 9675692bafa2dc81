"""Runs Carpool beside other inference servers. See README.md in this folder."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from carpool.tools.bench.generator import allow_connections

from .suite import cache, report
from .suite.measure import MOST_CONNECTIONS, Contender, NotServing, started
from .suite.processes import enter_loopback_namespace
from .suite.rivals import PACKAGES, ROOT, SERVERS
from .suite.workloads import WORKLOADS, suits


def install(args: argparse.Namespace) -> None:
    for environment in dict.fromkeys(SERVERS[server].environment for server in args.servers):
        cache.install(environment, [ROOT, args.baseline or ROOT])
    for workload in args.workloads:
        cache.make_assets(WORKLOADS[workload].model)


def run(args: argparse.Namespace) -> None:
    tools = {"ip", "unshare", *(WORKLOADS[name].tool for name in args.workloads)} - {None}
    if missing := sorted(tool for tool in tools if not shutil.which(tool)):
        packages = "wrk nghttp2-client iproute2 util-linux"
        raise SystemExit(f"missing: {', '.join(missing)} (on Debian: apt install {packages})")
    install(args)
    enter_loopback_namespace()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the server is still stopped.
    out = args.out or cache.HOME / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    results = _blank_results(args)
    allow_connections(max([MOST_CONNECTIONS, *(args.connections or [])]))  # The servers inherit the limit.
    rounds = _together if args.together else _one_at_a_time
    for record in rounds(args, results["failures"]):
        results["records"].append(record)
        print(_progress(record), file=sys.stderr)
        out.write_text(json.dumps(results, indent=1) + "\n")
    out.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown([results]))
    print(f"saved {out}", file=sys.stderr)
    if results["failures"] or any(record["wrong"] for record in results["records"]):
        raise SystemExit(1)


def _one_at_a_time(args: argparse.Namespace, failures: list[str]) -> Iterator[report.Record]:
    for repeat, name in itertools.product(range(args.repeats), args.workloads):
        for server in _in_turn([server for server in args.servers if suits(name, server)], repeat):
            with _noting_failure(server, name, failures), _start(server, name, args) as contender:
                for level in _loads(name, args):
                    yield {**contender.measure(level, args.seconds), "repeat": repeat}


def _together(args: argparse.Namespace, failures: list[str]) -> Iterator[report.Record]:
    for name in args.workloads:
        with ExitStack() as running:
            contenders = {}
            for server in (server for server in args.servers if suits(name, server)):
                with _noting_failure(server, name, failures):
                    contenders[server] = running.enter_context(_start(server, name, args))
            for level, repeat in itertools.product(_loads(name, args), range(args.repeats)):
                for server in _in_turn(list(contenders), repeat):
                    with _noting_failure(server, name, failures):
                        yield {**contenders[server].measure(level, args.seconds), "repeat": repeat}


def _start(server: str, name: str, args: argparse.Namespace) -> AbstractContextManager[Contender]:
    return started(server, name, dict(args.set), args.baseline if server == "baseline" else ROOT)


def _in_turn(servers: Sequence[str], repeat: int) -> Sequence[str]:
    """Every other round runs backwards, so that a drifting machine favours nobody."""
    return servers[::-1] if repeat % 2 else servers


def _loads(name: str, args: argparse.Namespace) -> Sequence[int]:
    workload = WORKLOADS[name]
    return workload.loads if workload.deadline_ms else args.connections or workload.loads


@contextmanager
def _noting_failure(server: str, name: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except (NotServing, OSError, subprocess.SubprocessError) as error:
        failures.append(f"{server} on {name}: {error}")
        print(failures[-1], file=sys.stderr)


def write_report(args: argparse.Namespace) -> None:
    runs = [json.loads(path.read_text()) for path in args.results]
    print(report.markdown(runs), end="")
    if args.chart:
        from .suite.chart import draw

        draw(report.tables(runs), args.chart)


def _blank_results(args: argparse.Namespace) -> dict[str, Any]:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].partition(":")[2].strip() if names else platform.machine()
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "machine": f"{len(os.sched_getaffinity(0))} cores of {processor}, Python {platform.python_version()}",
        "commit": _commit(ROOT),
        "baseline": args.baseline and _commit(args.baseline),
        "together": args.together,
        "seconds": args.seconds,
        "packages": {server: PACKAGES[SERVERS[server].environment] for server in args.servers},
        "records": [],
        "failures": [],
    }


def _commit(checkout: Path) -> str:
    describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
    return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or "unknown"


def _progress(record: dict[str, Any]) -> str:
    rps, p50, p99 = (report.figure(record[key]) for key in ("rps", "p50_ms", "p99_ms"))
    return (
        f"{record['workload']:<9}{record['load']:>5} {record['server']:<16}{rps:>8}/s  p50 {p50}  p99 {p99}  "
        f"errors {record['errors']}  wrong {record['wrong']}  ready {record['ready_s']} s"
    )


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _checkout(text: str) -> Path:
    if not Path(text, "pyproject.toml").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a checkout of Carpool: it has no pyproject.toml")
    return Path(text).resolve()


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    commands = parser.add_subparsers(required=True)
    runner = commands.add_parser("run", help="install what is missing, then measure (the default)")
    installer = commands.add_parser("install", help="only make the environments and model files")
    reporter = commands.add_parser("report", help="merge saved runs into Markdown tables and a chart")
    servers = [server for server in SERVERS if server != "baseline"]
    for command, action in ((runner, run), (installer, install)):
        command.add_argument("-s", "--servers", nargs="+", choices=servers, default=servers)
        command.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
        command.add_argument("--baseline", type=_checkout, help="another checkout of Carpool to measure too")
        command.set_defaults(action=action)
    runner.add_argument("-c", "--connections", nargs="+", type=_count, help="default: each workload's own")
    runner.add_argument("--seconds", type=_count, default=5, help="of each measurement (default: 5)")
    runner.add_argument("--repeats", type=_count, default=3, help="default: 3")
    runner.add_argument("--together", action="store_true", help="start the servers once, and take turns")
    runner.add_argument("--set", type=_setting, action="append", default=[], help="such as MAX_BATCH=8")
    runner.add_argument("--out", type=Path, help="the JSON file to write (default: in the cache folder)")
    reporter.add_argument("results", nargs="+", type=Path)
    reporter.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    reporter.set_defaults(action=write_report)
    words = sys.argv[1:]
    named = words and words[0] in (*commands.choices, "-h", "--help")
    args = parser.parse_args(words if named else ["run", *words])
    if getattr(args, "baseline", None):
        args.servers = [*args.servers, "baseline"]
    args.action(args)


if __name__ == "__main__":
    main()
