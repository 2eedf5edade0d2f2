"""The first and the last layer of an agent's policy."""

import functools
from dataclasses import dataclass

import numpy as np

from netkiln import ops
from netkiln.ir.dtypes import DTYPES
from netkiln.layers.common import as_float
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.rl.distributions import Categorical, Gaussian
from netkiln.support.arguments import NonNegative
from netkiln.tensor.core import Tensor

EPS, LIMIT = 1e-8, 10.0


@dataclass(frozen=True)
class Normalize(Layer):
    """(x - mean) / sqrt(variance) along C, held within `limit`. An agent sets the statistics."""

    limit: NonNegative = LIMIT

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        scope.state("count", 0, dtype="int64")
        mean = scope.state("mean", 0, C=x.size("C"))
        variance = scope.state("variance", 1, C=x.size("C"))
        y = (as_float(scope, x) - mean) / ops.sqrt(variance + EPS)
        return ops.clip(y, -self.limit, self.limit)


@dataclass(frozen=True)
class BestAction(Preprocessor):
    """The last layer of `agent.policy`: the likeliest or most valuable action, within its bounds.

    `low` and `high` bound each element of an action of this `shape`. For a whole `dtype` it takes
    scores, and for floats the output of a Gaussian head, which is `squashed` or else clipped.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    squashed: bool = False

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        dtype = self.dtype if self.dtype in DTYPES else "int64" if self.is_discrete else "float32"
        low, high = (ops.constant(bound, "C", dtype) for bound in (self.low, self.high))
        action = self.distribution(x).mode().astype(dtype)
        if self.squashed:
            radius = high / 2 - low / 2  # the whole width may overflow
            action = ops.tanh(action) * radius + (low + radius)
        action = action + low if self.is_discrete else ops.clip(action, low, high)
        if len(self.shape) > 1:
            return action.split("C", **{f"C{axis}": size for axis, size in enumerate(self.shape)})
        return action if self.shape else action.squeeze("C")

    @functools.cached_property
    def is_discrete(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def counts(self) -> list[int]:
        return [int(high - low) + 1 for low, high in zip(self.low, self.high)]

    def distribution(self, parameters: Tensor) -> Categorical | Gaussian:
        return Categorical(parameters, self.counts) if self.is_discrete else Gaussian(parameters)
