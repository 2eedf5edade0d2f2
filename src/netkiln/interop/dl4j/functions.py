"""The functions without weights that only DL4J has, and its axes by position."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from netkiln import ops
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Preprocessor, Scope
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import require

TINY = 1e-20
"""In place of an epsilon of zero."""


def _relu(x: Tensor, threshold: float, slope: float) -> Tensor:
    return ops.where(x >= threshold, x, slope * (x - threshold))


def _selu(x: Tensor) -> Tensor:
    below = 1.6732632423543772 * ops.expm1(ops.clip(x, high=0))
    return 1.0507009873554805 * ops.where(x > 0, x, below)


def _rational_tanh(x: Tensor) -> Tensor:
    y = 2 / 3 * x
    rest = abs(y) + y**2 + 1.41645 * y**4
    return 1.7159 * ops.sign(y) * (1 - 1 / (1 + rest))


def _precise_gelu(x: Tensor) -> Tensor:
    """DL4J cubes the coefficient too, and its weights were trained with that."""
    return x / 2 * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + (0.044715 * x) ** 3)))


def _power(x: Tensor, exponent: float) -> Tensor:
    """|x|^exponent, with a gradient of zero at zero."""
    return ops.where(x == 0, 0, ops.where(x == 0, 1, abs(x)) ** exponent)


def _rows(x: Tensor) -> list[str]:
    return [axis for axis in x.axes if axis != "C"]


def _zero_mean(x: Tensor) -> Tensor:
    return x - ops.stop_gradient(x.mean(*_rows(x)))


def _unit_variance(x: Tensor) -> Tensor:
    squares = (_zero_mean(x) ** 2).sum(*_rows(x))
    deviation = ops.sqrt(squares / ops.maximum(x.count(*_rows(x)) - 1, 1).astype(x.dtype))
    return in_place_of(x, x / (deviation + 1e-5))


def in_place_of(x: Tensor, y: Tensor) -> Tensor:
    """The values of y, through which the gradient passes to x untouched."""
    return ops.stop_gradient(y) + (x - ops.stop_gradient(x))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "binomial_sampling": lambda x: in_place_of(x, (ops.uniform(x) < x).astype(x.dtype)),
    "cube": lambda x: x**3,
    "gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "hard_sigmoid": lambda x: ops.clip(0.2 * x + 0.5, 0, 1),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "power": _power,
    "precise_gelu": _precise_gelu,
    "rational_tanh": _rational_tanh,
    "rectified_tanh": lambda x: ops.relu(ops.tanh(x)),
    "relu": _relu,
    "selu": _selu,
    "softsign": lambda x: x / (1 + abs(x)),
    "thresholded_relu": lambda x, theta: ops.where(x > theta, x, 0),
    "unit_variance": _unit_variance,
    "zero_mean": _zero_mean,
}


@dataclass(frozen=True)
class Function(Preprocessor):
    """An activation or a preprocessor of DL4J that no other layer computes, by its name."""

    kind: str
    settings: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        look_up("DL4J function", self.kind, FUNCTIONS)
        for setting in self.settings:
            real_number(f"A setting of {self.kind}", setting)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return FUNCTIONS[self.kind](as_float(scope, x), *self.settings)


@dataclass(frozen=True)
class Shaped(Preprocessor):
    """Name the last axes by position, as DL4J knows them, and insist on the given sizes."""

    sizes: tuple[tuple[str, int | None], ...]

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = x.rename(**dict(zip(x.axes[-len(self.sizes) :], dict(self.sizes))))
        for axis, size in self.sizes:
            if size is not None:
                given = x.extents[axis]
                message = (
                    f"The weights need {axis}={size} here, but this input leads to {{given}}. Give "
                    "the model inputs of the size that it was trained on."
                )
                for slack in (given - size, size - given):
                    require(slack, message, given=given)
                x = x.split(axis, **{axis: size})
        return x
