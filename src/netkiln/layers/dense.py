"""The layers of a multilayer perceptron: the fully connected one, and dropout."""

from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.init import Init
from netkiln.layers.activations import Activation, activate
from netkiln.layers.common import as_float, spatial_axes
from netkiln.layers.shaping import Flatten
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import Count, Probability
from netkiln.tensor.core import Tensor

OUT = "C_out"


@dataclass(frozen=True, kw_only=True)
class Affine(Layer):
    """A layer that computes activation(x . kernel + bias)."""

    activation: Activation = None
    bias: bool = True
    init: Init = "glorot_uniform"
    bias_init: Init = 0

    def _finish(self, scope: Scope, y: Tensor, x: Tensor) -> Tensor:
        """Put the outputs where the C of x stands, add the bias, and activate."""
        y = y.rename(**{OUT: "C"}).transpose(*x.axes)
        if self.bias:
            y = y + scope.weight("bias", self.bias_init, C=y.size("C"))
        return activate(self.activation, scope, y)


@dataclass(frozen=True)
class Dense(Affine):
    """A fully connected layer: activation(x . kernel + bias) over C, with `kernel` (in, units).

    Args:
        units: The size of C in the output. Other axes are kept.
        activation: A name such as "relu", a layer, or a function on tensors. None is linear.
        bias: Whether to add a learned bias.
        init, bias_init: The first values of the kernel and the bias; see `nk.init`.
        flatten: Whether D, H and W are first flattened into C.

    >>> nk.Dense(10, activation="relu")(nk.Input(T=None, C=3)).type
    float32(N, T, C=10)
    """

    units: Count
    _: KW_ONLY
    flatten: bool = True

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self.flatten and spatial_axes(x):
            for axis in spatial_axes(x):
                x.size(axis)  # fails under the name of the axis that varies, not under C
            x = scope.layer("flatten", Flatten())(x)
        kernel = scope.weight("kernel", self.init, C=x.size("C"), **{OUT: self.units})
        return self._finish(scope, ops.dot(x, kernel, "C"), x)


@dataclass(frozen=True)
class Dropout(Layer):
    """While training, zero each value with probability `rate`, and divide the rest by 1 - rate."""

    rate: Probability

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return dropped(scope, x, "rate", self.rate)


def dropped(scope: Scope, x: Tensor, name: str, initial: float) -> Tensor:
    """Dropout at the rate in the layer's setting of this name. A rate of 0 leaves no trace."""
    x = as_float(scope, x)
    if not scope.training or initial == 0:
        return x
    rate, draws = scope.setting(name, initial, least=0, below=1), ops.uniform(x)
    return ops.where(draws < rate.astype(draws.dtype), 0, x * (1 / (1 - rate)).astype(x.dtype))
