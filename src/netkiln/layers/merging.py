"""Layers that make one tensor of several."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.layers.base import Layer, Scope
from netkiln.layers.shaping import as_float
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Concat(Layer):
    """Join the inputs along an axis. Their other axes must agree."""

    axis: str = "C"

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return ops.concat([first, *others], self.axis)


@dataclass(frozen=True)
class Add(Layer):
    """The sum of the inputs, as floats. One that lacks an axis is repeated along it."""

    def forward(self, scope: Scope, first: Tensor, *others: Tensor) -> Tensor:
        return sum(others, as_float(scope, first))
