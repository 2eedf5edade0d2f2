"""`Windows`: examples for forecasting and for sensors, cut from long series without a copy."""

from __future__ import annotations

import copy
from typing import Any, NoReturn, Self

import numpy as np

from netkiln.data.arrays import numeric
from netkiln.data.frames import as_python, column_names, is_null, labels, mixed_columns
from netkiln.data.tables import by_name
from netkiln.data.timeline import Timeline
from netkiln.data.window_array import WindowArray
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import real_number, true_or_false, whole_number


class Windows:
    """Sliding windows `x` over a series, and their targets `y`. Both go wherever an array does.

    A validation share of them is the latest windows, and has no step in common with the rest.

    Args:
        series: An array or a frame with a row for each step, oldest first. Or a list of such
            recordings; no window reaches from one into the next.
        length, stride: The steps in a window, and from the start of one to that of the next.
        targets: Like `series`, or for a list one value for each recording. None is `series` itself.
        horizon: `y` is so many steps that follow the window. With 0 it is the window's last step.
        dropna: Whether to leave out the windows that have a missing value, in `x` or in `y`.

    >>> windows = nk.Windows(np.arange(10), 3, horizon=2)
    >>> windows.x.shape, windows.x[1].tolist(), windows.y[1].tolist()
    ((6, 3), [1, 2, 3], [4, 5])
    """

    def __init__(
        self,
        series: Any,
        length: int,
        targets: Any = None,
        *,
        horizon: int = 0,
        stride: int = 1,
        dropna: bool = False,
    ) -> None:
        length, stride = whole_number("length", length), whole_number("stride", stride)
        span = length + (horizon := whole_number("horizon", horizon, 0))
        inputs = _recordings(series, "series")
        counts = np.array(list(map(len, inputs)))
        outputs = inputs if targets is None else _targets(targets, counts, _is_several(series))
        each = np.maximum((counts - span) // stride + 1, 0)
        if not each.any():
            raise ShapeError(
                f"A window and its horizon span {span} steps, but the longest series has "
                f"{counts.max()}. Its steps must lie along the first axis."
            )
        numbers = np.arange(len(counts)).repeat(each)
        places = np.arange(each.sum()) - (each.cumsum() - each)[numbers]
        starts = (counts.cumsum() - counts)[numbers] + stride * places
        timeline = Timeline(numbers, starts, starts + span - 1)
        self.x = WindowArray(inputs, starts, length, timeline)
        self.y = WindowArray(outputs, starts + length - (not horizon), horizon or None, timeline)
        if true_or_false("dropna", dropna):
            if not (is_whole := ~(_has_gaps(self.x) | _has_gaps(self.y))).any():
                raise DataError("Every window has a missing value. Fill them, or drop a column.")
            self.x, self.y = self.x.part(is_whole), self.y.part(is_whole)

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return repr(self.x)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise UsageError("Windows hold inputs and targets. Pass windows.x, and windows.y.")

    @property
    def starts(self) -> Array:
        """The first step of each window, counted through all recordings."""
        return self.x.starts.copy()

    def split(self, share: float) -> tuple[Self, Self]:
        """The earlier windows, and the latest `share` of each recording. They share no step."""
        sides = self.x.timeline.split(real_number("share", share, 0, below=1))
        if not all(side.any() for side in sides):
            raise UsageError(
                f"A share of {share} of {self} leaves one side empty, as the two may have no step "
                "in common. Take another share, shorter windows or a longer series."
            )
        early, late = copy.copy(self), copy.copy(self)
        for part, side in zip((early, late), sides):
            part.x, part.y = self.x.part(side), self.y.part(side)
        return early, late


def _is_several(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple) and len(value) > 0
    return is_listed and all(hasattr(x, "__array__") and hasattr(x, "__len__") for x in value)


def _recordings(given: Any, what: str) -> list[Any]:
    found = list(given) if _is_several(given) else [given]
    found = [x if hasattr(x, "__array__") else numeric(x, what, nulls=True) for x in found]
    if column_names(found[0]) is not None:
        found = [by_name(x, lambda: labels(found[0]), what) for x in found]
    shapes = [tuple(x.shape) if hasattr(x, "shape") else (len(x),) for x in found]
    if () in shapes or len({shape[1:] for shape in shapes}) > 1:
        raise ShapeError(
            f"{what} needs a row for each step, of one shape in all recordings, but has the shapes "
            f"{list(dict.fromkeys(shapes))[:4]}."
        )
    for x in found:
        _check_order(x, what)
    return found


def _targets(given: Any, counts: Array, is_several: bool) -> list[Any]:
    if isinstance(given, str):
        raise UsageError(f"targets holds the values, not their name. Pass series[{given!r}].")
    if is_several and not _is_several(given):
        values = numeric(given, "targets")
        if values.shape[:1] != counts.shape:
            raise ShapeError(
                f"For {len(counts)} recordings, targets has one value or one series for each, but "
                f"its shape is {values.shape}."
            )
        return [np.broadcast_to(x, (count, *x.shape)) for x, count in zip(values, counts)]
    found = _recordings(given, "targets")
    if (lengths := list(map(len, found))) != counts.tolist():
        raise ShapeError(
            f"targets needs a row for each step of the series, {counts.tolist()[:8]}, but has "
            f"{lengths[:8]}. Pass it unshifted: horizon= looks ahead."
        )
    return found


def _check_order(series: Any, what: str) -> None:
    """If it has dates, as its index or as columns, then some must rise."""
    columns = [x for _, x in mixed_columns(series)]
    if hasattr(type(series), "iloc"):
        columns += map(series.index.get_level_values, range(series.index.nlevels))
    kinds = (str(getattr(x, "dtype", getattr(x, "type", ""))).lower() for x in columns)
    dated = [
        x for x, kind in zip(columns, kinds) if kind.startswith(("date", "timestamp", "period"))
    ]
    times = [x.array if hasattr(x, "array") else np.asarray(x) for x in dated]
    if times and all((x[1:] <= x[:-1]).any() for x in times):
        raise DataError(
            f"The dates of {what} do not rise with each row. Sort it, oldest first, and pass "
            "several series as a list. If its rows are in order as they are, leave out the dates."
        )


def _has_gaps(windows: WindowArray) -> Array:
    gaps = np.concatenate([_missing(x) for x in windows.series])
    so_far = np.r_[0, gaps.cumsum()]
    found: Array = so_far[windows.starts + (windows.length or 1)] > so_far[windows.starts]
    return found


def _missing(series: Any) -> Array:
    """Whether each step lacks a value."""
    if columns := mixed_columns(series):
        return np.asarray(np.any([_missing(x) for _, x in columns], 0))
    try:
        values = numeric(series, "series", nulls=True)
    except DataError:  # text or dates
        return np.array([is_null(x) or x != x for x in as_python(series)], bool)
    return np.asarray(np.isnan(values).any(tuple(range(1, values.ndim))))
