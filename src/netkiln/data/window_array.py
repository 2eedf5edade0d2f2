"""An array of windows that holds only their series, and gathers the rows that are asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netkiln.data.arrays import numeric
from netkiln.data.timeline import Timeline
from netkiln.ir.graph import Array


@dataclass(frozen=True, eq=False, repr=False)
class WindowArray:
    """Each row is the `length` steps from one of the `starts` on or, with None, that step alone.

    The `series` stay as the user holds them until a port has picked their columns.
    """

    series: Sequence[Any]
    starts: Array
    length: int | None
    timeline: Timeline

    @functools.cached_property
    def steps(self) -> Array:
        first, *others = (numeric(x, "The series", nulls=True) for x in self.series)
        return np.concatenate([first, *others]) if others else first

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *([self.length] if self.length else []), *self.steps.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.steps.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.starts)

    def __repr__(self) -> str:
        return f"<{len(self)} windows of {self.length or 1} steps>"

    def __getitem__(self, index: Any) -> Array:
        rows, *others = index if isinstance(index, tuple) else (index,)
        if rows is Ellipsis or rows is None:
            return np.asarray(self[:][index])
        steps, starts = self.steps, self.starts[rows]
        if self.length:
            views = np.lib.stride_tricks.sliding_window_view(steps, self.length, 0)
            steps = np.moveaxis(views, -1, 1)
        found: Array = steps[starts][(*[slice(None)] * np.ndim(starts), *others)]
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def mapped(self, function: Callable[[Any], Any]) -> WindowArray:
        """The same windows over what a function makes of each series."""
        return replace(self, series=list(map(function, self.series)))

    def squeezed(self) -> WindowArray:
        """Without the axis of a lone step or else, if it has one, that of a lone column."""
        if self.length == 1:
            return replace(self, length=None)
        return replace(self, series=[self.steps[..., 0]]) if self.shape[-1] == 1 else self

    def part(self, chosen: Array) -> WindowArray:
        timeline = Timeline(*(x[chosen] for x in self.timeline))
        return replace(self, starts=self.starts[chosen], timeline=timeline)
