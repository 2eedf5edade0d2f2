"""Action spaces, and the way from a network's output to an action that lies in one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.ir.graph import DTYPES, Array
from netkiln.layers.base import Preprocessor, Scope
from netkiln.rl.distributions import Categorical, Gaussian
from netkiln.tensor.core import Tensor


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
        dtype = self.dtype if self.dtype in DTYPES else "int64" if self._is_discrete else "float32"
        low, high = (ops.constant(bound, "C", dtype) for bound in (self.low, self.high))
        action = self._distribution(x).mode().astype(dtype)
        if self.squashed:
            action = (ops.tanh(action) + 1) * 0.5 * (high - low) + low
        action = action + low if self._is_discrete else ops.clip(action, low, high)
        action = action.transpose(*x.axes)
        if len(self.shape) > 1:
            return action.split("C", **{f"C{axis}": size for axis, size in enumerate(self.shape)})
        return action if self.shape else action.squeeze("C")

    @functools.cached_property
    def _is_discrete(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def _counts(self) -> list[int]:
        return [int(high - low) + 1 for low, high in zip(self.low, self.high)]

    def _distribution(self, parameters: Tensor) -> Categorical | Gaussian:
        return Categorical(parameters, self._counts) if self._is_discrete else Gaussian(parameters)


class Actions:
    """Agents hold an action as a row: choices from 0, or floats, in [-1, 1] if squashed."""

    def __init__(self, best: BestAction) -> None:
        self.best, self.size, self.is_discrete = best, len(best.low), best._is_discrete
        self.distribution = best._distribution
        self.dtype = "int32" if self.is_discrete else "float32"
        self.outputs = sum(best._counts) if self.is_discrete else 2 * self.size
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
