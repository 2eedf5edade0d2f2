"""What DL4J draws at random while training, other than plain dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Preprocessor, Scope
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor


def _alpha_dropout(x: Tensor, keep: float, alpha: float, scale: float) -> Tensor:
    low = -alpha * scale
    y = ops.where(ops.uniform(x) < keep, x, low) - (1 - keep) * low
    return y / math.sqrt(keep + low**2 * keep * (1 - keep))


def _spatial_dropout(x: Tensor, keep: float) -> Tensor:
    draws = ops.uniform(**{axis: x.extents[axis] for axis in x.axes if axis in (BATCH, "C")})
    return ops.where(draws >= keep, 0, x / keep).transpose(*x.axes)


NOISES: dict[str, Callable[..., Tensor]] = {
    "alpha_dropout": _alpha_dropout,
    "gaussian_dropout": lambda x, rate: x * (1 + math.sqrt(rate / (1 - rate)) * ops.normal(x)),
    "gaussian_noise": lambda x, deviation: x + deviation * ops.normal(x),
    "spatial_dropout": _spatial_dropout,
}


@dataclass(frozen=True)
class Noise(Preprocessor):
    """A kind of dropout of DL4J, by its name. It acts only while training."""

    kind: str
    settings: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        look_up("DL4J noise", self.kind, NOISES)
        for setting in self.settings:
            real_number(f"A setting of {self.kind}", setting, 0)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        return NOISES[self.kind](x, *self.settings) if scope.training else x


@dataclass(frozen=True)
class RReLU(Preprocessor):
    """A leaky ReLU whose slope is drawn for each value while training, and else is their mean."""

    low: float
    high: float

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        share = ops.uniform(x) if scope.training else 0.5
        return ops.where(x < 0, x * (self.low + (self.high - self.low) * share), x)
