"""Action spaces, and the way from a network's output to an action that lies in one."""

from __future__ import annotations

from typing import Any

import numpy as np

from netkiln.ir.graph import Array
from netkiln.rl.layers import BestAction


class Actions:
    """Agents hold an action as a row: choices from 0, or floats, in [-1, 1] if squashed."""

    def __init__(self, best: BestAction) -> None:
        self.best, self.size, self.is_discrete = best, len(best.low), best.is_discrete
        self.distribution = best.distribution
        self.dtype = "int32" if self.is_discrete else "float32"
        self.outputs = sum(best.counts) if self.is_discrete else 2 * self.size
        """The size of a head's output."""
        self._low, self._high = np.array(best.low, best.dtype), np.array(best.high, best.dtype)
        self._shape = (-1, *best.shape)
        self._is_index = self.is_discrete and not best.shape and not best.low[0]
        if best.squashed:
            self._radius = self._high / 2 - self._low / 2
            self._middle = self._low + self._radius

    def in_space(self, rows: Array) -> Array:
        """The actions as the environment takes them, with the shape and dtype of its space."""
        if self._is_index:
            rows = rows.ravel()
        elif self.is_discrete:
            rows = (rows + self._low.astype("int64")).reshape(self._shape)
        else:
            rows = rows * self._radius + self._middle if self.best.squashed else rows
            rows = np.minimum(np.maximum(rows, self._low), self._high).reshape(self._shape)
        return rows.astype(self._low.dtype, copy=False)

    def one_by_one(self, rows: Array) -> Any:
        """The same for separate environments, which check a Python int fastest."""
        return rows.ravel().tolist() if self._is_index else self.in_space(rows)
