"""Drawing the rows of a replay in proportion to their priorities."""

from __future__ import annotations

import math

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.transitions import read, write, zeros
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

FAN = 32  # a wide tree has few levels, and a node's children fill a few vectors


class Priorities:
    """A tree of sums. A new row gets the `highest` priority so far, so that it is soon drawn."""

    def __init__(self, capacity: int) -> None:
        self.highest = Variable(1.0)
        sizes = [math.ceil(capacity / FAN)]
        while sizes[-1] > 1:
            sizes.append(math.ceil(sizes[-1] / FAN))
        self.levels = [zeros("float32", Row=size * FAN) for size in sizes]

    def update(self, rows: Tensor, priorities: Tensor) -> None:
        self.highest.set(ops.maximum(self.highest, priorities.max()))
        for level in self.levels:
            write(level, rows, priorities)
            rows = rows // FAN
            priorities = _children(level, rows).sum("Child")

    def sample(self, size: int) -> tuple[Tensor, Tensor]:
        """Rows and their priorities. Each level draws afresh, so rounding never reaches a zero."""
        rows = ops.constant(0, dtype="int64").expand(N=size)
        for level in reversed(self.levels):
            sums = ops.cumsum(_children(level, rows), "Child")
            point = ops.uniform(N=size) * sums.max("Child")
            rows = rows * FAN + (sums < point).sum("Child")
        return rows, read(self.levels[0], rows)

    def restore(self, priorities: Array) -> None:
        for level in self.levels:
            level.cell.array[: len(priorities)] = priorities
            priorities = np.reshape(level.cell.array, (-1, FAN)).sum(1)


def _children(level: Variable, parents: Tensor) -> Tensor:
    return read(level, parents * FAN + ops.arange("Child", FAN))
