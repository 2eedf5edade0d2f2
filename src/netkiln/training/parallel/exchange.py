"""The one flat buffer that workers sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.engines.base import aligned_empty
from netkiln.ir.graph import Array
from netkiln.tensor.variables import Variable
from netkiln.training.parallel.group import Group

_ALIGNMENT = 16


class Exchange:
    """Some numbers, then how much weight each variable was given, then an array for each.

    A worker gives what it has. One without rows cannot even know which weights have a gradient.
    """

    def __init__(self, group: Group, variables: Mapping[str, Variable], numbers: int) -> None:
        self.variables, self._group = variables, group
        shapes = [(numbers,), (len(variables),), *(x.cell.shape for x in variables.values())]
        rooms = (math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes)
        *starts, end = itertools.accumulate(rooms, initial=0)
        is_double = any(x.dtype == "float64" for x in variables.values())
        self._buffer = aligned_empty((end,), "float64" if is_double else "float32")
        self._buffer.fill(0)
        self._numbers, self._weights, *parts = (
            self._buffer[start : start + math.prod(shape)].reshape(shape)
            for start, shape in zip(starts, shapes)
        )
        self._parts = dict(zip(variables, parts))
        self._given: dict[str, float] = {}

    def give(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._parts[name][...], self._given[name] = array, 1.0

    def give_changes(self, before: Mapping[str, Array], weight: float) -> None:
        """Counters go as their change, since the buffer may not hold their value exactly."""
        for name, old in before.items() if weight else ():
            new = self.variables[name].cell.array
            if (new != old).any():
                value = new if new.dtype.kind == "f" else new.astype("int64") - old
                np.multiply(value, weight, out=self._parts[name])
                self._given[name] = weight

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Add up all that was given, and these numbers."""
        given, self._given = self._given, {}
        self._numbers[...] = numbers
        self._weights[...] = [given.get(name, 0) for name in self._parts]
        for name in self._parts.keys() - given.keys():
            self._parts[name].fill(0)
        self._group.sum(self._buffer)
        return [float(x) for x in self._numbers.tolist()]

    def sums(self) -> dict[str, Array]:
        """Those that any worker gave. They hold until the next `give`."""
        return dict(itertools.compress(self._parts.items(), self._weights.tolist()))

    def assign_means(self, before: Mapping[str, Array], total: float) -> None:
        """After `give_changes`. What no worker changed keeps its bits."""
        for (name, part), weight in zip(self._parts.items(), self._weights.tolist()):
            if (old := before.get(name)) is None:
                continue
            if not weight:
                value = old
            elif old.dtype.kind != "f":
                value = old + np.rint(part / total).astype("int64")
            else:
                if weight < total:  # the other workers still have the old value
                    part += (total - weight) * old
                value = np.divide(part, total, out=part)
            self.variables[name].cell.write(value)
