"""The first and the last layer of an agent's policy."""

import functools
from dataclasses import dataclass

import numpy as np

from netkiln import ops
from netkiln.ir.dtypes import DTYPES
from netkiln.ir.graph import Array
from netkiln.layers.common import as_float
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.rl.distributions import Categorical
from netkiln.rl.transitions import Observation
from netkiln.support.arguments import NonNegative
from netkiln.tensor.core import Tensor

EPS, LIMIT = 1e-8, 10.0
FARTHEST_BOUND = 1e9  # one beyond it, such as the largest float, stands for none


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
    scores, and perhaps a mask of those allowed. For floats it takes an output that begins with the
    means, which are `squashed` into the bounds, or else clipped after they are perhaps `scaled`.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    squashed: bool = False
    scaled: bool = False

    def forward(self, scope: Scope, x: Tensor, mask: Tensor | None = None) -> Tensor:
        action = self.in_space(self.best(Observation((), mask).allowed(expected(x))))
        if len(self.shape) > 1:
            return action.split("C", **{f"C{axis}": size for axis, size in enumerate(self.shape)})
        return action if self.shape else action.squeeze("C")

    @functools.cached_property
    def is_discrete(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def counts(self) -> list[int]:
        return [int(high - low) + 1 for low, high in zip(self.low, self.high)]

    @functools.cached_property
    def scale(self) -> tuple[Array, Array]:
        """The action that an agent's 0 stands for, and the distance that its 1 does."""
        if self.is_discrete:
            return np.array(self.low, "int64"), np.ones(len(self.low), "int64")
        low, high = np.array(self.low, self.dtype), np.array(self.high, self.dtype)
        farthest = np.inf if self.squashed else FARTHEST_BOUND if self.scaled else 0
        has_low, has_high = abs(np.array(self.low)) < farthest, abs(np.array(self.high)) < farthest
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        radius = np.where(has_low & has_high, high / 2 - low / 2, 1)  # the width may overflow
        return np.where(has_low, low + radius, np.where(has_high, high - radius, 0)), radius

    def best(self, output: Tensor) -> Tensor:
        """The best action as agents hold it."""
        if self.is_discrete:
            return Categorical(output, self.counts).mode()
        mean = ops.slice(output, "C", 0, len(self.low))
        return ops.tanh(mean) if self.squashed else mean

    def in_space(self, action: Tensor) -> Tensor:
        """From there to the environment's own units, still along C."""
        dtype = self.dtype if self.dtype in DTYPES else "int64" if self.is_discrete else "float32"
        low, high = (ops.constant(bound, "C", dtype) for bound in (self.low, self.high))
        if self.is_discrete:
            return action.astype(dtype) + low
        middle, radius = (ops.constant(x, "C", dtype) for x in self.scale)
        return ops.clip(action.astype(dtype) * radius + middle, low, high)


def expected(output: Tensor) -> Tensor:
    """The mean of the quantiles of a `QuantileHead`. Any other output stays as it is."""
    return output.mean("Quantile") if "Quantile" in output.axes else output
