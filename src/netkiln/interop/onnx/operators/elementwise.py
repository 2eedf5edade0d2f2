"""Arithmetic, comparisons, logic, casts, activations and dropout."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable

import numpy as np

from netkiln import ops
from netkiln.interop.onnx.operators.table import NodeInfo, one_of, operator
from netkiln.interop.onnx.positional import (
    broadcast_together,
    constant_value,
    dim,
    dims,
    position,
    reshaped,
    shape_of,
)
from netkiln.interop.onnx.source import dtype_of
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.sizes import product
from netkiln.tensor.core import Tensor


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    if a.dtype in FLOATS:
        return a / b
    whole = abs(a) // abs(b)
    return ops.where((a < 0) ^ (b < 0), -whole, whole)


def _sinh(x: Tensor) -> Tensor:
    """It overflows before sinh does, so it is given half of the argument."""
    return (ops.expm1(x) - ops.expm1(-x)) / 2


UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": abs,
    "Ceil": lambda x: -ops.floor(-x),
    "Cos": ops.cos,
    "Cosh": lambda x: 2 * _sinh(x / 2) ** 2 + 1,
    "Erf": ops.erf,
    "Erfc": lambda x: 1 - ops.erf(x),  # not in the standard, but Keras writes its GELU with it
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Identity": lambda x: x,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Neg": python.neg,
    "Not": python.invert,
    "BitwiseNot": python.invert,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": lambda x: _sinh(x / 2) * (ops.exp(x / 2) + ops.exp(-x / 2)),
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}

COMBINING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": _divide,
    "Sum": python.add,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
    "BitwiseAnd": python.and_,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _combining(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, broadcast_together(*operands))


for _name, _function in UNARY.items():
    operator(_name)(_unary(_function))
for _name, _pairwise in COMBINING.items():
    operator(_name)(_combining(_pairwise))


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, broadcast_together(*operands)) / len(operands)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    known = constant_value(exponent)
    base, exponent = broadcast_together(x, exponent)
    if x.dtype in FLOATS:
        return base ** (exponent.astype(x.dtype) if known is None else known)
    if exponent.dtype not in FLOATS:
        whole = (base ** abs(exponent)).astype(x.dtype)
        return ops.where((exponent < 0) & (abs(base) != 1), 0, whole)
    exact = base.astype("float64") ** exponent.astype("float64")
    # A power that is a whole number may come out a rounding error short of it.
    is_whole = abs(ops.round(exact) - exact) <= abs(exact) * 2**-48
    return ops.where(is_whole, ops.round(exact), exact).astype(x.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    a, b = broadcast_together(a, b)
    if not fmod:
        return a % b
    rest = abs(a) % abs(b)
    return ops.where(a < 0, -rest, rest)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(*broadcast_together(condition, a, b))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if x.dtype in FLOATS:  # a bound that is left out is the largest finite number
        largest = float(np.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    return ops.clip(x, *(b.squeeze() if isinstance(b, Tensor) else b for b in (min, max)))


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x == math.inf) & bool(detect_positive) | (x == -math.inf) & bool(detect_negative)


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)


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
def prelu(x: Tensor, slope: Tensor, *, node: NodeInfo) -> Tensor:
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
    def apply(x: Tensor, *, axis: int | None = None, node: NodeInfo) -> Tensor:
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
    node: NodeInfo,
) -> tuple[Tensor, Tensor]:
    """It drops only while the model trains, with the trainer's seed."""
    ratio = 0.5 if ratio is None else ratio
    if not (training_mode and node.training and ratio):
        return x, ops.full_like(x, 1).astype("bool")
    kept = ops.uniform(x) >= ratio
    return ops.where(kept, x / (1 - ratio), 0), kept
