"""Where windows lie in time, so that two sets of them can be kept from sharing a step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from netkiln.ir.graph import Array

PROBES, LEAST_PROBES = 32, 8
"""Pairs of neighbouring rows by which an array is known for windows."""
MAX_SHIFTS = 4
"""How many of the shifts that one pair allows are tried on the others."""


class Timeline(NamedTuple):
    """For each window, in order: its series, and its first and last step, with those of its target.

    Steps are counted through all series, so windows of two series never overlap.
    """

    series: Array
    first: Array
    last: Array

    def split(self, share: float) -> tuple[Array, Array]:
        """Which windows are early and which late. Those that would link the two are neither.

        Each series gives its last windows. One that is too short for that goes whole to one side.
        """
        _, starts, counts = np.unique(self.series, return_index=True, return_counts=True)
        cuts = starts + counts - np.round(share * counts).astype("int64")
        borders = self.first[np.minimum(cuts, starts + counts - 1)]
        is_short = (cuts == starts + counts) | (self.last[starts] >= borders)
        turns = np.floor(share * np.cumsum(is_short) + 0.5)
        is_late = is_short & (np.diff(turns, prepend=0) > 0)
        borders = np.where(is_short, np.where(is_late, -1, np.iinfo("int64").max), borders)
        borders = borders.repeat(counts)
        return self.last < borders, self.first >= borders

    def touching(self, chosen: Array) -> Array:
        """Which windows share a step with any of those chosen."""
        begun = np.searchsorted(self.first[chosen], self.last, "right")
        ended = np.searchsorted(self.last[chosen], self.first)
        return begun > ended

    def reach(self) -> int:
        """How many windows overlap the middle one."""
        return int(self.touching(np.arange(len(self.first)) == len(self.first) // 2).sum())


def timeline_in(rows: Array) -> Timeline | None:
    """If the rows of an array are overlapping windows, in order, such as NumPy's sliding view.

    Their steps may lie along the first axis or the last, and run either way, as lags do. In a table
    they may stand among other columns.
    """
    if len(rows) <= LEAST_PROBES or math.prod(rows.shape[1:]) < 2:
        return None
    layouts = [rows, rows[:, ::-1]]
    layouts += [np.moveaxis(rows, -1, 1)] if rows.ndim > 2 else list(map(_lags, layouts))
    return next(filter(None, map(_as_windows, layouts)), None)


def _probes(rows: Array) -> list[Array]:
    """Some rows, flattened, and those that follow them."""
    places = np.unique(np.linspace(0, len(rows) - 2, PROBES).astype("int64"))
    return [rows[places + n].reshape(len(places), -1) for n in (0, 1)]


def _lags(table: Array) -> Array:
    """The longest run of columns in which values change, and move one place left with each row."""
    earlier, later = _probes(table)
    moves = _same(earlier[:, 1:], later[:, :-1]).mean(0) >= 0.9
    moves &= _same(earlier, later)[:, 1:].mean(0) < 0.75
    ends = np.flatnonzero(np.r_[True, ~moves, True])
    longest = np.diff(ends).argmax()
    return table[:, ends[longest] : ends[longest + 1]]


def _as_windows(rows: Array) -> Timeline | None:
    earlier, later = _probes(rows)
    count, size = earlier.shape
    tried = (_shifts(earlier[n], later[n]) for n in range(0, count, count // 4))
    shifts = sorted({shift for found in tried for shift in found})
    shift = next((x for x in shifts if _is_shifted(earlier, later, x)), None)
    if shift is None:
        return None
    # Where two shared values differ, another series begins.
    ends = np.array([shift, size - 1])
    columns: list[Any] = [np.unravel_index(x, rows.shape[1:]) for x in (ends, ends - shift)]
    before, after = (rows[:, *x] for x in columns)
    series = np.r_[0, np.cumsum(~_same(before[:-1], after[1:]).all(1))]
    first = shift * np.arange(len(rows)) + size * series
    return Timeline(series, first, first + size - 1)


def _shifts(earlier: Array, later: Array) -> list[int]:
    """Those at which the later row starts, and first changes, as the earlier one does."""
    change = int(np.argmax(~_same(later, later[0])))
    is_like = _same(earlier[change:], later[change])
    is_like &= _same(earlier[: len(is_like)], later[0])
    found: list[int] = (np.flatnonzero(is_like[1:])[:MAX_SHIFTS] + 1).tolist()
    return found


def _is_shifted(earlier: Array, later: Array, shift: int) -> bool:
    """Copies of a row, and rows that are all but one value, as one-hot ones are, prove nothing."""
    shared = earlier[:, shift:]
    changes = (~_same(shared[:, 1:], shared[:, :-1])).sum(1)
    counts = ~_same(earlier, later).all(1) & (changes >= np.clip(shared.shape[1] - 1, 1, 3))
    agrees = _same(shared, later[:, :-shift])[counts].all(1)
    return bool(agrees.size >= LEAST_PROBES and agrees.mean() >= 0.75)


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | ((a != a) & (b != b))
    return same
