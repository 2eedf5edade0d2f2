"""Running statistics of observations, kept inside the network so that a policy carries them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.arguments import real_number
from netkiln.ir.graph import Array
from netkiln.layers.base import Layer, Scope
from netkiln.layers.shaping import as_float
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

EPS = 1e-8


@dataclass(frozen=True)
class Normalize(Layer):
    """(x - mean) / sqrt(variance) along C, held within `limit`. An agent sets the statistics."""

    limit: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("limit of Normalize", self.limit, 0)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        scope.state("count", 0, dtype="int64")
        mean = scope.state("mean", 0, C=x.size("C"))
        variance = scope.state("variance", 1, C=x.size("C"))
        y = (as_float(scope, x) - mean) / ops.sqrt(variance + EPS)
        return ops.clip(y, -self.limit, self.limit)


def absorb(variables: Mapping[str, Variable], layer: str, rows: Array) -> None:
    """Merge a batch into the statistics of the `Normalize` of this name."""
    count, mean, variance = (variables[f"{layer}.{x}"] for x in ("count", "mean", "variance"))
    rows = rows.reshape(len(rows), -1).astype("float64")
    total = count.numpy() + len(rows)
    share, shift = len(rows) / total, rows.mean(0) - mean.numpy()
    variance.assign((1 - share) * (variance.numpy() + share * shift**2) + share * rows.var(0))
    mean.assign(mean.numpy() + share * shift)
    count.assign(total)
