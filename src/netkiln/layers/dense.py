"""The fully connected layer, and what it has in common with convolution."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.init import Init, resolve
from netkiln.layers.activations import Activation, activate, check_activation
from netkiln.layers.shaping import Flatten, spatial_axes
from netkiln.module.layer import Layer, Scope
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor

OUT = "C_out"


@dataclass(frozen=True, kw_only=True)
class Affine(Layer):
    """A layer that computes activation(x . kernel + bias)."""

    activation: Activation = None
    bias: bool = True
    init: Init = "glorot_uniform"
    bias_init: Init = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)
        resolve(self.init)
        resolve(self.bias_init)

    def _finish(self, scope: Scope, y: Tensor, x: Tensor) -> Tensor:
        """Put the outputs where the C of x stands, add the bias, and activate."""
        y = y.rename(**{OUT: "C"}).transpose(*x.axes)
        if self.bias:
            y = y + scope.weight("bias", self.bias_init, C=y.size("C"))
        return activate(self.activation, scope, y)


@dataclass(frozen=True)
class Dense(Affine):
    """activation(x . kernel + bias) over C, with `kernel` (in, units).

    Spatial axes are first flattened into C, unless `flatten` is false. It repeats over other axes.
    """

    units: int
    _: KW_ONLY
    flatten: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("units of Dense", self.units)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self.flatten and spatial_axes(x):
            for axis in spatial_axes(x):
                x.size(axis)  # fails under the name of the axis that varies, not under C
            x = scope.layer("flatten", Flatten())(x)
        kernel = scope.weight("kernel", self.init, C=x.size("C"), **{OUT: self.units})
        return self._finish(scope, ops.dot(x, kernel, "C"), x)
