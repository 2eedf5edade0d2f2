"""Layers that reduce whole axes."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln.layers.shaping import as_float, space_or_time
from netkiln.module.layer import Layer, Scope
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class GlobalMeanPool(Layer):
    """The mean of the valid positions of the spatial axes, or of T if there are none, or `axes`."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return as_float(scope, x).mean(*space_or_time(x, self.axes))


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """The largest valid value along the axes that `GlobalMeanPool` takes."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return x.max(*space_or_time(x, self.axes))


@dataclass(frozen=True)
class GlobalSumPool(Layer):
    """The sum of the valid values along the axes that `GlobalMeanPool` takes, as floats."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return as_float(scope, x).sum(*space_or_time(x, self.axes))
