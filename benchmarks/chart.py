"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import FLOOR, OURS
from benchmarks.figures import Table
from benchmarks.page import number
from benchmarks.places import POSTGRESQL, SQLITE

_COLOURS = {OURS: "#1f6feb", FLOOR: "#d0d7de"}
_PEER = "#8c959f"
# A fixed salt keeps the file the same for the same figures.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "firstcause", "font.size": 9, "font.family": "sans-serif"}


def draw(writers: Table, long_run: Table, file: Path) -> None:
    panels = (
        (writers, "1 writer", "steps a second, more is better"),
        (writers, "64 writers", "steps a second, more is better"),
        (long_run, "disk ÷ content", "log scale, less is better"),
        (long_run, "ms to load", "log scale, less is better"),
    )
    names = list(long_run.rows)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 5.6), layout="constrained")
        for database, row in zip((SQLITE, POSTGRESQL), figure.subplots(2, 4, sharey=True), strict=True):
            for axes, (table, measure, unit) in zip(row, panels, strict=True):
                values = [table.rows.get(name, {}).get(f"{database}, {measure}", 0) for name in names]
                bars = axes.barh(names, values, color=[_COLOURS.get(name, _PEER) for name in names])
                axes.bar_label(bars, [number(value) if value else "" for value in values], padding=3)
                if table is long_run:
                    axes.set_xscale("log")
                    axes.set_xlim(min(filter(None, values)) / 3, max(values) * 6)
                else:
                    axes.set_xlim(0, max(values) * 1.25)
                axes.set_title(f"{database}, {measure}", loc="left", fontweight="bold", fontsize=9)
                axes.set_xlabel(unit, loc="left", color="#57606a")
                axes.tick_params(which="both", length=0, labelbottom=False)
                axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].invert_yaxis()
        file.parent.mkdir(exist_ok=True)
        figure.savefig(file, metadata={"Date": None, "Creator": None})
