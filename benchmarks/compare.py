"""Runs Carpool beside other inference servers. See README.md in this folder."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from .suite import cache, report
from .suite.measure import NotServing, measure
from .suite.processes import enter_loopback_namespace
from .suite.rivals import PACKAGES, ROOT, SERVERS
from .suite.workloads import WORKLOADS


def install(args: argparse.Namespace) -> None:
    for environment in dict.fromkeys(SERVERS[server].environment for server in args.servers):
        cache.install(environment)
    for workload in args.workloads:
        cache.make_assets(WORKLOADS[workload].model)


def run(args: argparse.Namespace) -> None:
    if missing := [tool for tool in ("wrk", "ip", "unshare") if not shutil.which(tool)]:
        raise SystemExit(f"missing: {', '.join(missing)} (on Debian: apt install wrk iproute2 util-linux)")
    install(args)
    enter_loopback_namespace()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the server is still stopped.
    out = args.out or cache.HOME / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    results = _blank_results(args)
    for repeat in range(args.repeats):
        for name in args.workloads:
            workload = WORKLOADS[name]
            loads = workload.loads if workload.deadline_ms else args.connections or workload.loads
            servers = [server for server in args.servers if workload.suits(server)]
            # Every other round runs backwards, so that a drifting machine favours nobody.
            for server in servers[:: -1 if repeat % 2 else 1]:
                try:
                    for record in measure(server, name, loads, args.seconds, dict(args.set)):
                        results["records"].append({**record, "repeat": repeat})
                        print(_progress(record), file=sys.stderr)
                except (NotServing, subprocess.SubprocessError) as error:
                    results["failures"].append(f"{server} on {name}: {error}")
                    print(results["failures"][-1], file=sys.stderr)
                out.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown([results]))
    print(f"saved {out}", file=sys.stderr)
    if results["failures"] or any(record["wrong"] for record in results["records"]):
        raise SystemExit(1)


def write_report(args: argparse.Namespace) -> None:
    runs = [json.loads(path.read_text()) for path in args.results]
    print(report.markdown(runs), end="")
    if args.chart:
        from .suite.chart import draw

        draw(report.tables(runs), args.chart)


def _blank_results(args: argparse.Namespace) -> dict[str, Any]:
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].partition(":")[2].strip() if names else platform.machine()
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "machine": f"{len(os.sched_getaffinity(0))} cores of {processor}, Python {platform.python_version()}",
        "commit": subprocess.run(describe, capture_output=True, text=True).stdout.strip() or "unknown",
        "seconds": args.seconds,
        "packages": {server: PACKAGES[SERVERS[server].environment] for server in args.servers},
        "records": [],
        "failures": [],
    }


def _progress(record: dict[str, Any]) -> str:
    rps, p50, p99 = (report.figure(record[key]) for key in ("rps", "p50_ms", "p99_ms"))
    return (
        f"{record['workload']:<9}{record['load']:>5} {record['server']:<11}{rps:>8}/s  p50 {p50}  p99 {p99}  "
        f"errors {record['errors']}  wrong {record['wrong']}  ready {record['ready_s']} s"
    )


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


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
    for command, action in ((runner, run), (installer, install)):
        command.add_argument("-s", "--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
        command.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
        command.set_defaults(action=action)
    runner.add_argument("-c", "--connections", nargs="+", type=_count, help="default: each workload's own")
    runner.add_argument("--seconds", type=_count, default=5, help="of each measurement (default: 5)")
    runner.add_argument("--repeats", type=_count, default=3, help="default: 3")
    runner.add_argument("--set", type=_setting, action="append", default=[], help="such as MAX_BATCH=8")
    runner.add_argument("--out", type=Path, help="the JSON file to write (default: in the cache folder)")
    reporter.add_argument("results", nargs="+", type=Path)
    reporter.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    reporter.set_defaults(action=write_report)
    words = sys.argv[1:]
    named = words and words[0] in (*commands.choices, "-h", "--help")
    args = parser.parse_args(words if named else ["run", *words])
    args.action(args)


if __name__ == "__main__":
    main()
