"""Score the real batcher against tuned fixed windows, in virtual time.

python -m benchmarks.simulate [--seed N] [--plot scores.png]
python -m benchmarks.simulate --mixed [--seed N]
"""

from __future__ import annotations

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.simulator.mixed import CASES
from benchmarks.simulator.servers import adaptive, best_window, window
from benchmarks.simulator.world import LOADS, MAX_ROWS, SCENARIOS, Scenario

SERVERS = ("Carpool", "Whatever is queued", "32 rows or 5 ms")

Scores = dict[str, list[tuple[float, ...]]]  # By load: for each set-up, each server's score.


def compare(scenario: Scenario) -> tuple[float, ...]:
    """Each server's score, where the best fixed window's is 100."""
    scores = (
        adaptive(scenario),
        window(scenario, MAX_ROWS, 0.0, drops_early=False),
        window(scenario, 32, 0.005, drops_early=False),
    )
    best = best_window(scenario)
    return tuple(100 * score / best for score in scores)


def plot(scores: Scores, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.hashsalt": "carpool", "svg.fonttype": "none", "font.size": 10})
    figure, panels = pyplot.subplots(1, len(SERVERS), figsize=(10, 4.2), sharey=True, layout="constrained")
    for column, (panel, name) in enumerate(zip(panels, SERVERS, strict=True)):
        panel.axvline(100, color="#444", linewidth=0.8)
        for row, results in enumerate(scores.values()):
            values = [min(result[column], 125) for result in results]
            color = "#1f6feb" if column == 0 else "#777"
            panel.scatter(values, [row] * len(values), s=26, alpha=0.55, color=color, linewidths=0)
        panel.set(title=name, xlim=(-4, 129), yticks=range(len(scores)), yticklabels=list(scores))
        panel.grid(axis="y", color="#eee")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Score, where the best fixed window for each set-up is 100 (higher is better)", size=10)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the batcher against tuned fixed windows.")
    parser.add_argument("--plot", type=Path, help="draw the scores to this file (needs matplotlib)")
    parser.add_argument("--seed", type=int, default=0, help="choose other arrivals, lengths and noise")
    parser.add_argument("--mixed", action="store_true", help="run the cases of mixed traffic instead")
    arguments = parser.parse_args()
    if arguments.mixed:
        report_mixed(range(arguments.seed, arguments.seed + 5))
        return
    scenarios = [replace(scenario, seed=arguments.seed) for scenario in SCENARIOS]
    with ProcessPoolExecutor() as pool:
        results = dict(zip(scenarios, pool.map(compare, scenarios), strict=True))
    report(results, arguments.plot)


def report_mixed(seeds: range) -> None:
    print("| Load | Figure | Median | Range |\n|---|---|---|---|")
    for name, case in CASES.items():
        runs = [case(seed) for seed in seeds]
        for row, figure in enumerate(runs[0]):
            values = [run[figure] for run in runs]
            spread = f"{min(values):.2f} to {max(values):.2f}"
            print(f"| {'' if row else name} | {figure} | {median(values):.2f} | {spread} |")


def report(results: dict[Scenario, tuple[float, ...]], picture: Path | None) -> None:
    scores = {load.name: [r for s, r in results.items() if s.load == load] for load in LOADS}
    print(f"| Load | {' | '.join(SERVERS)} |\n|---|{'---|' * len(SERVERS)}")
    for name, rows in scores.items():
        cells = [f"{median(column):.0f} / {min(column):.0f}" for column in zip(*rows, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")
    short = {scenario: result[0] for scenario, result in results.items() if result[0] < 95}
    print(f"\n{len(results) - len(short)} of {len(results)} scenarios score 95 or more. The others:")
    for scenario, score in short.items():
        print(f"  {score:.0f}  {scenario.model.name} x{scenario.replicas}, {scenario.load.name}")
    if picture:
        plot(scores, picture)


if __name__ == "__main__":
    main()
