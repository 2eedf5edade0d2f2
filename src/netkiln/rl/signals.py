"""The means of what an agent's updates report, such as losses."""

from __future__ import annotations

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.rl.transitions import zeros
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable


class Signals:
    """A sum and a count for each name, which compiled steps add to."""

    def __init__(self) -> None:
        self.totals: dict[str, Variable] = {}

    def total(self, name: str) -> Variable:
        return self.totals.setdefault(name, zeros("float64", Part=2))

    def add(self, name: str, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise UsageError(f"The signal {name!r} must be a tensor, but is {values!r}.")
        mean = ops.stop_gradient(values.mean()).astype("float64")
        total = self.total(name)
        total.set(total + ops.where(ops.arange("Part", 2) == 0, mean, 1))

    def take_means(self) -> dict[str, float]:
        """Those since the last call."""
        means = {}
        for name, variable in self.totals.items():
            total, count = variable.cell.read().tolist()
            if count:
                means[name] = total / count
                variable.cell.array[:] = 0
        return means
