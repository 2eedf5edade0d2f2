"""Resize, as an interpolation along one axis after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from netkiln import ops
from netkiln.errors import FormatError
from netkiln.interop.onnx.operators.table import Context, one_of, operator, together
from netkiln.interop.onnx.positional import dim, dims, scalar
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.sizes import Size, ceil_div, symbols_of, total
from netkiln.ops.resizing import repeated
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather, larger, smaller

TIE = 1e-6
"""ONNX Runtime takes a place that is this near to the middle of two pixels for a tie."""
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": ops.floor,
    "ceil": lambda x: -ops.floor(-x),
    "round_prefer_floor": lambda x: -ops.floor(0.5 + TIE - x),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5 + TIE),
}
CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")


def _sources(axis: str, old: Size, new: Size, ratio: Tensor, mode: str) -> Tensor:
    """Where each place of the result lies in the input, worked out in the dtype of `ratio`."""
    places = ops.arange(axis, new).astype(ratio.dtype)
    length, count = scalar(old, ratio.dtype), scalar(new, ratio.dtype)
    if mode == "asymmetric":
        return places / ratio
    if mode == "align_corners":
        return places * (length - 1) / ops.maximum(count - 1, 1)
    if mode == "half_pixel_symmetric":
        offset = length / 2 * (1 - count / (ratio * length))
        return (offset + (places.astype("float64") + 0.5) / ratio - 0.5).astype(ratio.dtype)
    centers = (places + 0.5) / ratio - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
    return ops.where(count > 1, centers, 0) if mode == "pytorch_half_pixel" else centers


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))


def _scaled(length: Size, scale: float, dtype: str) -> Size:
    """The floor of their product, which for 100 * 0.699999988 is 70 in float32."""
    exact, tried = Fraction(real_number("A scale of Resize", scale, 0)), np.arange(2**16)
    if dtype != "float32":
        return length * exact.numerator // exact.denominator
    if isinstance(length, int):
        return math.floor(np.float32(length) * np.float32(scale))
    simple = exact.limit_denominator(1000)
    products = np.floor(tried.astype("float32") * np.float32(scale))
    if np.array_equal(tried * simple.numerator // simple.denominator, products):
        return length * simple.numerator // simple.denominator
    # Rounding adds up to half a unit in the last place, which doubles at each power of two.
    half = 1 + total(2**k * smaller(length // math.ceil(2**k / exact), 1) for k in range(20))
    unit = max(exact.denominator, 2**25)
    return (length * int(exact * unit) + half * (unit // 2**25)) // unit


@operator("Upsample", static="scales")
def upsample(x: Tensor, scales: Sequence[float], *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, scale_dtype="float32", node=Context(opset=10, outputs=1))


@operator("Resize", static="roi scales sizes")
def resize(
    x: Tensor,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[Size] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    scale_dtype: str = "float64",
    node: Context,
) -> Tensor:
    """The import sets `scale_dtype`. A layer saved without it keeps the size that it had."""
    placing, dtype = coordinate_transformation_mode, x.dtype
    if node.opset < 11:
        scales, placing, nearest_mode = roi, "asymmetric", "floor"
    one_of("coordinate_transformation_mode", placing, *CENTERED, "asymmetric", "align_corners")
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("nearest_mode", nearest_mode, *ROUNDINGS)
    names = [dim(x, axis) for axis in axes] if axes else dims(x)
    targets = _targets(x, names, scales, sizes, keep_aspect_ratio_policy, scale_dtype)
    # Which pixel is the nearest can turn on rounding, so that is done in a runtime's precision.
    precision = "float32" if mode == "nearest" else "float64"
    # Scales that change no size copy the input, in ONNX Runtime as in PyTorch.
    changes = scalar(total(_gap(x.extents[a], new) for a, (new, _) in zip(names, targets))) > 0
    for axis, (new, scale) in together("axes and sizes", names, targets):
        old = x.extents[axis]
        if new == old and scale in (None, 1):
            continue
        times = new // old
        repeats = (mode, placing, nearest_mode) == ("nearest", "asymmetric", "floor")
        if repeats and isinstance(times, int) and times * old == new and scale in (None, times):
            x = repeated(x, axis, times)
            continue
        ratio = scalar(new, precision) / scalar(old, precision)
        ratio = ratio if scale is None else ops.constant(scale, "", precision)
        sources = _sources(axis, old, new, ratio, placing).astype("float64")
        sources = ops.where(changes & (ratio != 1), sources, ops.arange(axis, new))
        if mode == "nearest":
            rounding = "ceil" if node.opset < 11 and (scale or 1) < 1 else nearest_mode
            x = gather(x, ROUNDINGS[rounding](sources), axis)
            continue
        # Against aliasing, the filter widens as much as the axis shrinks.
        reach: Size = 2 if mode == "cubic" else 1
        if antialias:
            reach *= math.ceil(1 / scale) if scale else larger(ceil_div(old, new), 1)
        taps = ops.floor(sources) + (ops.arange("Tap", 2 * reach) + 1 - scalar(reach))
        distance = abs(taps - sources) * (ops.minimum(ratio, 1) if antialias else 1)
        weights = _cubic(distance, cubic_coeff_a) if mode == "cubic" else ops.relu(1 - distance)
        if exclude_outside:
            weights = ops.where((taps >= 0) & (taps < scalar(old)), weights, 0)
        weights = weights / weights.sum("Tap")
        x = (gather(x, taps, axis) * weights.astype(dtype if dtype in FLOATS else "float64")).sum(
            "Tap"
        )
    if x.dtype == dtype:
        return x
    # Integers are cut off once, and a whole number may have come out a rounding error short.
    return (ops.round(x) if antialias else x * (1 + 2**-40)).astype(dtype)


def _gap(a: Size, b: Size) -> Size:
    return larger(a - b, b - a)


def _targets(
    x: Tensor,
    names: Sequence[str],
    scales: Sequence[float] | None,
    sizes: Sequence[Size] | None,
    policy: str,
    scale_dtype: str,
) -> list[tuple[Size, float | None]]:
    """The new size of each axis, and its scale unless that is the ratio of the sizes."""
    if scales:
        return [
            (_scaled(x.extents[a], s, scale_dtype), s)
            for a, s in together("axes and scales", names, scales)
        ]
    if not sizes:
        raise FormatError("It has neither scales nor sizes.")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    one_of("keep_aspect_ratio_policy", policy, "not_larger", "not_smaller")
    if symbols_of(*sizes, *(x.extents[axis] for axis in names)):
        raise FormatError(f"keep_aspect_ratio_policy={policy!r} needs sizes that are fixed.")
    ratios = [
        np.float32(whole_number("A size of Resize", size)) / x.size(axis)
        for axis, size in zip(names, sizes)
    ]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(float(scale * x.size(axis)) + 0.5), float(scale)) for axis in names]
