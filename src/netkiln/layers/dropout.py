"""Layers that add noise while training."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Dropout(Layer):
    """While training, zero each value with probability `rate`, and divide the rest by 1 - rate."""

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("rate of Dropout", self.rate, 0, below=1)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        if not scope.training or self.rate == 0:
            return x
        return ops.where(ops.uniform(x) < self.rate, 0, x * (1 / (1 - self.rate)))
