"""Activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable

from netkiln import ops
from netkiln.interop.onnx.operators.table import Context, one_of, operator
from netkiln.interop.onnx.positional import (
    broadcast_together,
    dim,
    dims,
    position,
    reshaped,
    shape_of,
)
from netkiln.ir.sizes import product
from netkiln.tensor.core import Tensor

operator("Sigmoid")(ops.sigmoid)
operator("Tanh")(ops.tanh)
operator("Softplus")(ops.softplus)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return ops.relu(x) if x.dtype.startswith("float") else ops.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.where(x > 0, x, alpha * x)


@operator("PRelu", weights={1: "slope"})
def prelu(x: Tensor, slope: Tensor, *, node: Context) -> Tensor:
    if node.opset < 7 and len(dims(slope)) == 1:  # it lay along the channels
        slope = reshaped(slope, [*shape_of(slope), *[1] * (len(dims(x)) - 2)])
    x, slope = broadcast_together(x, slope)
    return ops.where(x > 0, x, slope * x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # Without the clip, exp overflows on the unused side and turns its zero gradient to NaN.
    return ops.where(x > 0, x, alpha * ops.expm1(ops.clip(x, high=0)))


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > 0, x, alpha * ops.expm1(ops.clip(x, high=0) / alpha))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ops.sigmoid(alpha * x)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x * ops.tanh(ops.softplus(x))


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    y = x if x.dtype.startswith("float") else x.astype("float64")
    return ops.where(y < -lambd, y + bias, ops.where(y > lambd, y - bias, 0)).astype(x.dtype)


def _along_an_axis(function: Callable[[Tensor, str], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int | None = None, node: Context) -> Tensor:
        if node.opset >= 13:
            return function(x, dim(x, -1 if axis is None else axis))
        # Until then it ran over all axes from this one on.
        shape, first = shape_of(x), position(1 if axis is None else axis, len(dims(x)))
        rows = reshaped(x, [*shape[:first], product(shape[first:])])
        return reshaped(function(rows, dim(rows, -1)), shape)

    return apply


def _log_softmax(x: Tensor, axis: str) -> Tensor:
    """The largest term stays out of the sum, or a class that is almost sure would get just 0."""
    shifted = x - ops.stop_gradient(x).max(axis)
    others = ops.where(shifted == 0, ops.expm1(shifted), ops.exp(shifted)).sum(axis)
    return shifted - ops.log1p(others + ((shifted == 0).sum(axis) - 1))


def _hardmax(x: Tensor, axis: str) -> Tensor:
    return (ops.positions(x, axis) == x.argmax(axis)).astype(x.dtype).transpose(*x.axes)


operator("Softmax")(_along_an_axis(ops.softmax))
operator("LogSoftmax")(_along_an_axis(_log_softmax))
operator("Hardmax")(_along_an_axis(_hardmax))


@operator("Dropout", static="ratio training_mode")
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: bool | None = None,
    *,
    seed: int = 0,
    node: Context,
) -> tuple[Tensor, Tensor]:
    """It drops only while the model trains, with the trainer's seed."""
    ratio = 0.5 if ratio is None else ratio
    if not (training_mode and node.training and ratio):
        return x, ops.full_like(x, 1).astype("bool")
    kept = ops.uniform(x) >= ratio
    return ops.where(kept, x / (1 - ratio), 0), kept
