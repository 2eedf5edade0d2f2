"""`Exchange`: where each variable lies in what the workers sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.ir.graph import Array
from netkiln.tensor.variables import Variable
from netkiln.training.parallel.group import Group

_ALIGNMENT = 16


class _Views(NamedTuple):
    numbers: Array
    weights: Array
    parts: dict[str, Array]


class Exchange:
    """The one flat buffer that workers sum.

    It has some numbers, then how much weight each variable was given, then an array for each.
    A worker gives what it has. One without rows cannot even know which weights have a gradient.
    All workers must make theirs at the same point.
    """

    def __init__(self, group: Group, variables: Mapping[str, Variable], numbers: int) -> None:
        self.variables = variables
        shapes = [(numbers,), (len(variables),), *(x.cell.shape for x in variables.values())]
        rooms = (math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes)
        *starts, end = itertools.accumulate(rooms, initial=0)
        is_double = any(x.dtype == "float64" for x in variables.values())
        self._sum = group.repeated_sum(end, "float64" if is_double else "float32")

        def views(buffer: Array) -> _Views:
            numbers, weights, *parts = (
                buffer[start : start + math.prod(shape)].reshape(shape)
                for start, shape in zip(starts, shapes)
            )
            return _Views(numbers, weights, dict(zip(variables, parts)))

        self._own, self._total = views(self._sum.own), views(self._sum.total)
        self._given: dict[str, float] = {}

    def give(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._own.parts[name][...], self._given[name] = array, 1.0

    def give_changes(self, before: Mapping[str, Array], weight: float) -> None:
        """Counters go as their change, since the buffer may not hold their value exactly."""
        for name, old in before.items() if weight else ():
            new = self.variables[name].cell.array
            if (new != old).any():
                value = new if new.dtype.kind == "f" else new.astype("int64") - old
                np.multiply(value, weight, out=self._own.parts[name])
                self._given[name] = weight

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Add up all that was given, and these numbers."""
        own, given, self._given = self._own, self._given, {}
        own.numbers[...] = numbers
        own.weights[...] = [given.get(name, 0) for name in own.parts]
        for name in own.parts.keys() - given.keys():
            own.parts[name].fill(0)
        self._sum.add()
        return list(self._total.numbers.tolist())

    def sums(self) -> dict[str, Array]:
        """Those that any worker gave. They hold until the next `give`."""
        return dict(itertools.compress(self._total.parts.items(), self._total.weights.tolist()))

    def assign_means(self, before: Mapping[str, Array], total: float) -> None:
        """After `give_changes`. What no worker changed keeps its bits."""
        weights = dict(zip(self.variables, self._total.weights.tolist()))
        for name, old in before.items():
            part, weight = self._total.parts[name], weights[name]
            if not weight:
                value = old
            elif old.dtype.kind != "f":
                value = old + np.rint(part / total).astype("int64")
            elif weight < total:  # the other workers still have the old value
                value = (part + (total - weight) * old) / total
            else:
                value = part / total
            self.variables[name].cell.write(value)
