"""Activations, as layers and by the names that `activation=` takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeAlias, cast

from netkiln import ops
from netkiln.data.axes import axis_names
from netkiln.init import Init
from netkiln.layers.common import AxisNames, as_float, refuse_one_value
from netkiln.module.layer import Layer, Scope, checked_layer
from netkiln.support.arguments import Finite, Rule, look_up
from netkiln.tensor.core import Tensor

Activation: TypeAlias = Annotated[
    str | Layer | Callable[[Tensor], Tensor] | None, Rule(lambda _, x: check_activation(x))
]


@dataclass(frozen=True)
class ReLU(Layer):
    """max(x, 0)."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.relu(x)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """x where it is positive, else slope * x."""

    slope: Finite = 0.01

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        return ops.where(x > 0, x, self.slope * x)


@dataclass(frozen=True)
class PReLU(Layer):
    """x where it is positive, else slope * x, with a `slope` along `axes` that starts at `init`."""

    axes: AxisNames = "C"
    init: Init = 0.25

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        sizes = {axis: x.size(axis) for axis in axis_names(self.axes)}
        return ops.where(x > 0, x, x * scope.weight("slope", self.init, **sizes))


@dataclass(frozen=True)
class ELU(Layer):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    alpha: Finite = 1.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        # Without the clip, exp overflows on the unused side and turns its zero gradient to NaN.
        return ops.where(x > 0, x, self.alpha * ops.expm1(ops.clip(x, high=0)))


@dataclass(frozen=True)
class GELU(Layer):
    """x * P(Z < x) for a standard normal Z. `approximate` takes the tanh formula."""

    approximate: bool = False

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        if self.approximate:
            return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


@dataclass(frozen=True)
class SiLU(Layer):
    """x * sigmoid(x), also called swish."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return x * ops.sigmoid(as_float(scope, x))


@dataclass(frozen=True)
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.sigmoid(as_float(scope, x))


@dataclass(frozen=True)
class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.tanh(as_float(scope, x))


@dataclass(frozen=True)
class Softplus(Layer):
    """log(1 + exp(x))."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.softplus(as_float(scope, x))


@dataclass(frozen=True)
class Softmax(Layer):
    """exp(x), scaled to sum to one over `axis`."""

    axis: str = "C"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.softmax(_classes(scope, x, self.axis), self.axis)


@dataclass(frozen=True)
class LogSoftmax(Layer):
    """The logarithm of the softmax over `axis`."""

    axis: str = "C"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.log_softmax(_classes(scope, x, self.axis), self.axis)


def _classes(scope: Scope, x: Tensor, axis: str) -> Tensor:
    if axis == "C":
        refuse_one_value(scope, x, [axis], "For one output, use a sigmoid in place of the softmax.")
    return as_float(scope, x)


NAMED: dict[str, Layer | None] = {
    "linear": None,
    "relu": ReLU(),
    "leaky_relu": LeakyReLU(),
    "elu": ELU(),
    "gelu": GELU(),
    "silu": SiLU(),
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
    "softplus": Softplus(),
    "softmax": Softmax(),
    "log_softmax": LogSoftmax(),
}


def check_activation(activation: Activation) -> None:
    if isinstance(activation, type):
        checked_layer(activation)
    if activation is not None and not callable(activation):
        look_up("activation", activation, NAMED)


def activate(activation: Activation, scope: Scope, x: Tensor, name: str = "activation") -> Tensor:
    """Apply what a layer was given as `activation=`. A layer becomes the sub-layer `name`."""
    if isinstance(activation, str):
        named = look_up("activation", activation, NAMED)
        return cast(Tensor, named.forward(scope, x)) if named else x
    function = scope.layer(name, activation) if isinstance(activation, Layer) else activation
    return function(x) if function else x
