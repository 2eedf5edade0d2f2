"""Resize, as an interpolation along one axis after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from netkiln import ops
from netkiln.arguments import real_number, whole_number
from netkiln.errors import FormatError
from netkiln.formats.onnx.operators.table import Context, one_of, operator, together
from netkiln.formats.onnx.positional import dim, dims, scalar
from netkiln.ir.sizes import Size
from netkiln.tensor.core import Tensor
from netkiln.tensor.resizing import repeated
from netkiln.tensor.rows import gather

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": ops.floor,
    "ceil": lambda x: -ops.floor(-x),
    "round_prefer_floor": lambda x: -ops.floor(0.5 - x),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
}
CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


def _sources(axis: str, old: Size, new: Size, scale: float | None, mode: str) -> Tensor:
    """Where each place of the result lies in the input."""
    places = ops.arange(axis, new).astype("float64")
    length, count = scalar(old, "float64"), scalar(new, "float64")
    ratio = count / length if scale is None else ops.constant(scale, "", "float64")
    if mode == "asymmetric":
        return places / ratio
    if mode == "align_corners":
        return places * (length - 1) / ops.maximum(count - 1, 1)
    centers = (places + 0.5) / ratio - 0.5
    if mode == "half_pixel_symmetric":
        return centers + (length - count / ratio) / 2
    return ops.where(count > 1, centers, 0) if mode == "pytorch_half_pixel" else centers


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))


def _scaled(length: Size, scale: float) -> Size:
    real_number("A scale of Resize", scale, 0)
    if isinstance(length, int):
        return math.floor(length * scale)
    return length * Fraction(scale).numerator // Fraction(scale).denominator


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
    node: Context,
) -> Tensor:
    placing = coordinate_transformation_mode
    if node.opset < 11:
        scales, placing, nearest_mode = roi, "asymmetric", "floor"
    one_of("coordinate_transformation_mode", placing, *CENTERED, "asymmetric", "align_corners")
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("nearest_mode", nearest_mode, *ROUNDINGS)
    names = [dim(x, axis) for axis in axes] if axes else dims(x)
    targets = _targets(x, names, scales, sizes, keep_aspect_ratio_policy)
    for axis, (new, scale) in together("axes and sizes", names, targets):
        old = x.extents[axis]
        if new == old and scale in (None, 1):
            continue
        times = new // old
        repeats = (mode, placing, nearest_mode) == ("nearest", "asymmetric", "floor")
        if repeats and isinstance(times, int) and times * old == new and scale in (None, times):
            x = repeated(x, axis, times)
            continue
        sources = _sources(axis, old, new, scale, placing)
        if mode == "nearest":
            x = gather(x, ROUNDINGS[nearest_mode](sources), axis)
            continue
        # Against aliasing, the filter widens as much as the axis shrinks.
        shrink = min(scale or sources.size(axis) / x.size(axis), 1) if antialias else 1
        reach = math.ceil((2 if mode == "cubic" else 1) / shrink)
        taps = ops.floor(sources) + (ops.arange("Tap", 2 * reach) + 1 - reach)
        distance = abs(taps - sources) * shrink
        weights = _cubic(distance, cubic_coeff_a) if mode == "cubic" else ops.relu(1 - distance)
        if exclude_outside:
            weights = ops.where((taps >= 0) & (taps < scalar(old)), weights, 0)
        weights = weights / weights.sum("Tap")
        y = gather(x, taps, axis) * weights.astype(x.dtype if "float" in x.dtype else "float32")
        x = y.sum("Tap").astype(x.dtype)
    return x


def _targets(
    x: Tensor,
    names: Sequence[str],
    scales: Sequence[float] | None,
    sizes: Sequence[Size] | None,
    policy: str,
) -> list[tuple[Size, float | None]]:
    """The new size of each axis, and its scale unless that is the ratio of the sizes."""
    if scales:
        return [
            (_scaled(x.extents[a], s), s) for a, s in together("axes and scales", names, scales)
        ]
    if not sizes:
        raise FormatError("It has neither scales nor sizes.")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    one_of("keep_aspect_ratio_policy", policy, "not_larger", "not_smaller")
    ratios = [
        whole_number("A size of Resize", size) / x.size(axis) for axis, size in zip(names, sizes)
    ]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(scale * x.size(axis) + 0.5), scale) for axis in names]
