"""One panel of bars for each table of the report."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure

from .report import Table, error_share, figure, middle
from .rivals import SERVERS

COLOURS = {name: "#79aef7" for name, server in SERVERS.items() if server.environment == "carpool"}
COLOURS |= {"carpool": "#1f6feb", "floor": "#d8dce1", "grpc-echo": "#d8dce1"}
RIVAL = "#8c959f"


def draw(tables: dict[str, Table], path: Path) -> None:
    columns = min(len(tables), 2)
    rows = math.ceil(len(tables) / columns)
    sizes = list(map(len, tables.values()))
    bars = [max(sizes[first : first + columns]) for first in range(0, len(sizes), columns)]
    page = Figure(figsize=(6 * columns, 0.45 * rows + 0.26 * sum(bars) + 0.4), layout="constrained")
    grid = page.add_gridspec(rows, columns, height_ratios=bars)
    for place, (heading, table) in enumerate(tables.items()):
        axes = page.add_subplot(grid[place])
        for position, (server, records) in enumerate(table.items()):
            rates = [record["rps"] for record in records]
            rate = middle(records, "rps") or 0
            axes.barh(position, rate, color=COLOURS.get(server, RIVAL))
            axes.plot([min(rates), max(rates)], [position] * 2, color="#24292f", linewidth=1)
            errors = f" ({error_share(records)} errors)" if any(r["errors"] for r in records) else ""
            axes.text(max(rates), position, f"  {figure(rate)}{errors}", va="center", fontsize=9)
        axes.set_yticks(range(len(table)), [SERVERS[server].title for server in table], fontsize=9)
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, axes.get_xlim()[1] * 1.4), ylim=(bars[place // columns] - 0.4, -0.6))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    page.supxlabel("Right answers a second. Bars are medians; lines span the repeats.", fontsize=9)
    page.savefig(path, dpi=110)
