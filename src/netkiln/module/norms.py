"""What layers, optimizers and trainers all know of a batch norm's running statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from netkiln.tensor.variables import Variable

MASS, UNSEEN = "mean#mass", 1e-30
"""The total share of the batches in a batch norm's statistics, and that before the first batch.

It is zero for statistics that a file or a user gave, which just move by the momentum.
"""
FAR = 5
"""Means of so many standard deviations let the weights outrun the average."""
OUTRUN = 0.5
"""Below this mass, one batch knows more than the average."""


class NormStatistics(NamedTuple):
    mean: Variable
    variance: Variable
    mass: Variable

    @property
    def frozen(self) -> bool:
        return self.mean.frozen or self.variance.frozen

    @property
    def is_new(self) -> bool:
        """Whether it has yet to see a batch."""
        return bool(0 < self.mass.cell.item() < 2 * UNSEEN)

    @property
    def is_outrun(self) -> bool:
        """Between steps, whether one step of the weights may have left it far behind."""
        mass = self.mass.cell.item()
        return mass < OUTRUN and bool(outrun(self.mean.numpy(), self.variance.numpy(), mass))


def outrun(mean: Any, variance: Any, mass: Any) -> Any:
    """`NormStatistics.is_outrun`, on tensors and arrays alike."""
    return (mass > 2 * UNSEEN) & (mass < OUTRUN) & ((mean**2).sum() > FAR**2 * variance.sum())


def norms_among(variables: Mapping[str, Variable]) -> list[NormStatistics]:
    paths = [name.removesuffix(MASS) for name in variables if name.endswith(MASS)]
    names = ([path + name for name in ("mean", "variance", MASS)] for path in paths)
    return [
        NormStatistics(*(variables[x] for x in own)) for own in names if variables.keys() >= {*own}
    ]
