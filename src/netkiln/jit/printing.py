"""Running a program whose last results are what `ops.print` is to show."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsInt

import numpy as np

from netkiln.engines.base import CheckFailed, Profile, Runner, call_each
from netkiln.ir.graph import Array
from netkiln.tensor.printouts import Printout


class PrintingRunner:
    """It stands in for the runner of any engine, and takes each call by itself."""

    def __init__(self, runner: Runner, printouts: Sequence[Printout]) -> None:
        self._runner, self._printouts = runner, printouts
        self._count = sum(len(x.nodes) for x in printouts)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        results = self._runner(arguments)
        show(self._printouts, results[-self._count :])
        return results[: -self._count]

    def series(self, calls: Iterable[Sequence[Array]]) -> None:
        call_each(self, calls)

    def sweep(self, arrays: Sequence[Array], count: int) -> None:
        self.series(zip(*(np.split(x, count) for x in arrays)))

    def start(self, arguments: Sequence[Array], after: SupportsInt | None) -> SupportsInt:
        if after is not None and int(after):
            return after
        try:
            self(arguments)
        except CheckFailed as failed:
            return failed.index + 1
        return 0

    def profile(self, arguments: Sequence[Array]) -> Profile:
        return self._runner.profile(arguments)

    def stage_texts(self, stages: Sequence[str]) -> tuple[str, dict[str, str]]:
        return self._runner.stage_texts(stages)


def show(printouts: Sequence[Printout], arrays: Iterable[Array]) -> None:
    """Print the lines of one call in running order, from the values of all their nodes."""
    lines: list[tuple[list[int], str]] = []
    found, left_out = iter(arrays), 0
    for printout in printouts:
        total, shown, *rows = itertools.islice(found, len(printout.nodes))
        *loops, place = printout.places
        for row in np.flatnonzero(shown):
            values = (x[row, ...] for x in rows)
            moment = [int(x) for pair in zip(loops, values) for x in pair]
            lines.append(([*moment, place], _line(printout.parts, values)))
        left_out += int(total) - int(shown.sum())
    texts = [text for _, text in sorted(lines)]
    if left_out:
        texts.append(
            f"... and {left_out:,} later lines of a loop. Print fewer, with nk.ops.only_if."
        )
    if texts:
        print("\n".join(texts))


def _line(parts: Sequence[str | int], values: Iterator[Array]) -> str:
    """An array of several lines starts on a line of its own."""
    line = ""
    for part in parts:
        value: Any = part if isinstance(part, str) else next(values)
        if part == 2:
            value = np.ma.array(value, mask=~next(values))
        text = str(value)
        line += ("\n" if "\n" in text and value is not part else " ") * bool(line) + text
    return line
