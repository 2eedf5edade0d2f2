"""The table of a run, for a terminal or as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.libraries import LIBRARIES
from benchmarks.measure import Results, Row

MISSING = "-"
# Wide enough that no cell is ever cut short, whatever the terminal.
_CONSOLE = Console(width=200, markup=False, highlight=False, soft_wrap=True)


def show(title: str, results: Results, *, markdown: bool) -> None:
    _CONSOLE.print(f"{title} The ratio is the fastest peer's time over netkiln's.")
    _CONSOLE.print(_table(results, box.MARKDOWN if markdown else box.SIMPLE))
    _CONSOLE.print("\n\n".join(_notes(results)))


def show_rows(headers: Sequence[str], rows: Iterable[Sequence[str]], *notes: str) -> None:
    """Any other measurements as Markdown, with the hardware under them."""
    table = Table(*headers, box=box.MARKDOWN, header_style="")
    for row in rows:
        table.add_row(*row)
    _CONSOLE.print(table, *notes, f"Hardware: {machine.description()}.", sep="\n")


def ratio(row: Row) -> float | None:
    """The fastest peer's time over netkiln's, where both ran."""
    peers = [seconds for library, seconds in row.seconds.items() if library != "netkiln"]
    return min(peers) / row.seconds["netkiln"] if peers and "netkiln" in row.seconds else None


def _table(results: Results, style: box.Box) -> Table:
    table = Table("workload", box=style, header_style="")
    titles = [LIBRARIES[library].title for library in results.versions]
    for header in [*titles, "ratio", *(["share of peak"] if results.peak else [])]:
        table.add_column(header, justify="right")
    for row in results.rows:
        cells = [_duration(row.seconds.get(library)) for library in results.versions]
        cells.append(f"{value:.2f}" if (value := ratio(row)) else MISSING)
        if row.flops is not None and results.peak:
            ours = row.seconds.get("netkiln")
            cells.append(f"{row.flops / ours / results.peak:.0%}" if ours else MISSING)
        table.add_row(row.name, *cells)
    return table


def _notes(results: Results) -> list[str]:
    notes = []
    ratios = [value for row in results.rows if row.flops and (value := ratio(row))]
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios)
        notes.append(f"Ratio: geometric mean {mean:.2f}, worst {min(ratios):.2f}.")
    peak = f" FMA peak on all cores: {results.peak / 1e9:.0f} GFLOP/s." if results.peak else ""
    notes.append(f"Hardware: {machine.description()}.{peak}")
    versions = (f"{LIBRARIES[name].title} {version}" for name, version in results.versions.items())
    notes.append(f"Libraries: {', '.join(versions)}.")
    return notes


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
