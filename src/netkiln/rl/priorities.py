"""Drawing slots in proportion to their priorities."""

from __future__ import annotations

import math

import numpy as np

from netkiln.ir.graph import Array

FAN = 32  # a wide tree has few levels, and each level costs a few NumPy calls


class Priorities:
    """A tree of sums. A new slot gets the `highest` priority so far, so that it is soon drawn."""

    def __init__(self, capacity: int) -> None:
        self.highest = 1.0
        self._changes: dict[int, float] = {}
        self._levels = [np.zeros((math.ceil(capacity / FAN), FAN))]
        while len(self._levels[-1]) > 1:
            self._levels.append(np.zeros((math.ceil(len(self._levels[-1]) / FAN), FAN)))

    def insert(self, slot: int) -> None:
        self._changes[slot] = self.highest

    def remove(self, slot: int) -> None:
        self._changes[slot] = 0.0

    def values(self) -> Array:
        if self._changes:
            changes, self._changes = self._changes, {}
            self.update(np.array(list(changes)), np.array(list(changes.values())))
        return self._levels[0].ravel()

    def update(self, slots: Array, values: Array) -> None:
        self.highest = float(values.max(initial=self.highest))
        for level in self._levels:
            level.ravel()[slots] = values
            slots = np.unique(slots // FAN)
            values = level[slots].sum(1)

    def sample(self, rng: np.random.Generator, size: int) -> Array:
        """Each level draws afresh among one node's children, so rounding never reaches a zero."""
        self.values()
        slots = np.zeros(size, "int64")
        for level in reversed(self._levels):
            sums = level[slots].cumsum(1)
            slots = slots * FAN + (sums <= rng.random((size, 1)) * sums[:, -1:]).sum(1)
        return slots
