"""A run as a picture: each library's speed, relative to the fastest peer's."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.libraries import LIBRARIES
from benchmarks.measure import Results

PEER_COLOURS = ["#4b5563", "#9ca3af", "#d1d5db", "#93c5fd"]


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, libraries = figure.subplots(), list(results.versions)
    width, colours = 0.8 / len(libraries), iter(PEER_COLOURS)
    fastest = [
        min(s for name, s in row.seconds.items() if name != "netkiln") for row in results.rows
    ]
    for number, library in enumerate(libraries):
        speeds = [best / row.seconds[library] for best, row in zip(fastest, results.rows)]
        places = [index - 0.4 + (number + 0.5) * width for index in range(len(speeds))]
        colour = "#d9480f" if library == "netkiln" else next(colours)
        bars = axes.bar(places, speeds, width, label=LIBRARIES[library].title, color=colour)
        if library == "netkiln":
            axes.bar_label(bars, fmt="%.2f", fontsize=9)
    axes.set_xticks(range(len(results.rows)), [row.name for row in results.rows])
    axes.set_ylabel("speed (fastest peer = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(libraries))
    figure.savefig(path, dpi=110)
