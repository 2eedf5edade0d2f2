"""Normalizations. `stash_type` asks for statistics in float32 at least, which they always are."""

from __future__ import annotations

from netkiln import ops
from netkiln.interop.onnx.dtypes import dtype_of
from netkiln.interop.onnx.operators.reductions import REDUCTIONS
from netkiln.interop.onnx.operators.table import one_of, operator
from netkiln.interop.onnx.positional import (
    dim,
    dims,
    expanded,
    joint_size,
    matched,
    named,
    position,
    shape_of,
)
from netkiln.tensor.core import Tensor

AFFINE = {1: "scale", 2: "bias"}


def _standardized(x: Tensor, axes: list[str], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse of the deviation."""
    mean = x.mean(*axes)
    centered = x - mean
    inverse = ((centered**2).mean(*axes) + epsilon) ** -0.5
    return centered * inverse, mean, inverse


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """x and the vectors, which lie along its channels, with one size for those."""
    tensors = [x, *(named(vector, ["Dim1"]) for vector in vectors)]
    size = joint_size(y.extents["Dim1"] for y in tensors)
    return [matched(y, "Dim1", size) for y in tensors]


def _axes_from(x: Tensor, axis: int) -> list[str]:
    return dims(x)[position(axis, len(dims(x))) :]


@operator("BatchNormalization", weights=AFFINE)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    one_of("spatial", spatial, 1)
    one_of("training_mode", training_mode, 0)
    x, scale, bias, mean, variance = _by_channel(x, scale, bias, mean, variance)
    return (x - mean) * (scale * (variance + epsilon) ** -0.5) + bias


@operator("InstanceNormalization", weights=AFFINE)
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    x, scale, bias = _by_channel(x, scale, bias)
    return _standardized(x, dims(x)[2:], epsilon)[0] * scale + bias


@operator("GroupNormalization", weights=AFFINE)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21 the scale and the bias had one value for each group."""
    by_group = shape_of(scale) == [num_groups]
    if not by_group:
        x, scale, bias = _by_channel(x, scale, bias)
    y = _standardized(x.split("Dim1", Group=num_groups, Dim1=None), dims(x)[1:], epsilon)[0]
    if by_group:
        return (y * named(scale, ["Group"]) + named(bias, ["Group"])).merge(Dim1="Group Dim1")
    return y.merge(Dim1="Group Dim1") * scale + bias


@operator("LayerNormalization", weights=AFFINE)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = _axes_from(x, axis)
    y, *statistics = _standardized(x, axes, epsilon)
    y = y * expanded(scale, shape_of(x))
    y = y if bias is None else y + expanded(bias, shape_of(x))
    kept = dict.fromkeys(axes, 1)
    return [y, *(value.astype(dtype_of(stash_type)).expand(**kept) for value in statistics)]


@operator("RMSNormalization", weights=AFFINE)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x * ((x**2).mean(*_axes_from(x, axis)) + epsilon) ** -0.5 * expanded(scale, shape_of(x))


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    norm = REDUCTIONS[f"L{p}"](x, [dim(x, axis)])
    return x / ops.where(norm == 0, 1, norm)


@operator("LRN")
def lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    energy = ops.windows(x * x, {"Dim1": size}, padding="same").sum("KDim1")
    return x * (bias + alpha / size * energy) ** -beta
