"""Convolution and pooling, whose inputs are (batch, channels, space...), and Resize."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.errors import FormatError, ShapeError
from netkiln.interop.onnx.operators.table import NodeInfo, one_of, operator, together
from netkiln.interop.onnx.positional import dim, dims, matched, named, padded, scalar, shape_of
from netkiln.ir.dtypes import FLOATS, extreme
from netkiln.ir.sizes import Size, ceil_div, symbols_of, total
from netkiln.ops.sliding import tap_axis
from netkiln.ops.structure import repeated
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather, larger, smaller

Ints = Sequence[int] | None


class AxisWindow(NamedTuple):
    """The window along one axis. `overhang` is the further padding that rounding up needs."""

    axis: str
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    overhang: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _slides(
    x: Tensor, taps: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int = 0
) -> list[AxisWindow]:
    rank = len(dims(x)) - 2
    pads = pads or [0] * 2 * rank
    columns = taps, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    if rank < 1 or any(len(column) != rank for column in columns):
        raise ShapeError(f"A window of {list(taps)} does not fit the shape {shape_of(x)}.")
    slides = [AxisWindow(*row) for row in zip(dims(x)[2:], *columns)]
    if not ceil_mode:
        return slides
    # A last window may hang over the end, but never starts beyond the input.
    spare = [min(s.stride - 1, s.span - 1 - after) for s, after in zip(slides, pads[rank:])]
    return [s._replace(overhang=max(more, 0)) for s, more in zip(slides, spare)]


def _with_total(slide: AxisWindow, total: Size, auto_pad: str) -> AxisWindow:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before, overhang=0)


def _auto_padded(x: Tensor, slides: list[AxisWindow], auto_pad: str) -> list[AxisWindow]:
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if not auto_pad.startswith("SAME"):
        return slides
    totals = [s.span - 1 - (x.extents[s.axis] - 1) % s.stride for s in slides]
    return [_with_total(s, larger(total, 0), auto_pad) for s, total in zip(slides, totals)]


def _windows(x: Tensor, slides: Sequence[AxisWindow], fill: float = 0) -> Tensor:
    margins = []
    for slide in slides:
        before, after = slide.before, slide.after + slide.overhang
        if isinstance(before, int) and isinstance(after, int):
            margins.append((before, after))
        else:
            x = padded(x, slide.axis, before, after, fill)
            margins.append((0, 0))
    return ops.windows(
        x,
        {slide.axis: slide.taps for slide in slides},
        stride=[slide.stride for slide in slides],
        dilation=[slide.dilation for slide in slides],
        padding=margins,
        fill=fill,
    )


def _taps(x: Tensor) -> list[str]:
    return [tap_axis(axis) for axis in dims(x)[2:]]


def _window_of(kernel: Tensor, taps: Sequence[str], stated: Ints) -> list[int]:
    sizes = list(map(kernel.size, taps))
    one_of("kernel_shape", list(stated or sizes), sizes)
    return sizes


def _finished(y: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    y = y.merge(Dim1=[axis for axis in ("Group", "Out") if axis in y.axes]).transpose(..., *dims(x))
    return y if bias is None else y + named(bias, ["Dim1"])


@operator("Conv", weights={1: "kernel", 2: "bias"})
def conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    taps = _taps(x)
    kernel = named(kernel, ["Out", "Dim1", *taps])
    slides = _slides(x, _window_of(kernel, taps, kernel_shape), strides, dilations, pads)
    patches = matched(x, "Dim1", kernel.size("Dim1") * group)
    if group > 1:
        patches = patches.split("Dim1", Group=group, Dim1=None)
        kernel = kernel.split("Out", Group=group, Out=None)
    patches = _windows(patches, _auto_padded(x, slides, auto_pad))
    return _finished(ops.dot(patches, kernel, [*taps, "Dim1"]), x, bias)


@operator("ConvTranspose", weights={1: "kernel", 2: "bias"})
def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    kernel = named(kernel, ["Dim1", "Out", *_taps(x)])
    slides = _slides(x, _window_of(kernel, _taps(x), kernel_shape), strides, dilations, pads)
    y = matched(x, "Dim1", kernel.size("Dim1"))
    if group > 1:
        y, kernel = (t.split("Dim1", Group=group, Dim1=None) for t in (y, kernel))
    y = ops.overlap_add(
        ops.dot(y, kernel, "Dim1"),
        dims(x)[2:],
        stride=[slide.stride for slide in slides],
        dilation=[slide.dilation for slide in slides],
    )
    for index, slide in enumerate(slides):
        extra: Size = output_padding[index] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            length = x.extents[slide.axis] * slide.stride
            length = output_shape[index - len(slides)] if output_shape else length
            excess = y.extents[slide.axis] + extra - length
            slide = _with_total(slide, larger(excess, 0), auto_pad)
            extra = length - (y.extents[slide.axis] - slide.before - slide.after)
        y = padded(y, slide.axis, -slide.before, extra - slide.after)
    return _finished(y, x, bias)


def _pool_slides(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> list[AxisWindow]:
    return _auto_padded(x, _slides(x, kernel_shape, strides, dilations, pads, ceil_mode), auto_pad)


@operator("MaxPool", shared=_pool_slides)
def max_pool(x: Tensor, *, storage_order: int = 0, **settings: Any) -> Tensor:
    return _windows(x, _pool_slides(x, **settings), extreme(x.dtype, highest=False)).max(*_taps(x))


@operator("AveragePool", shared=_pool_slides)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **settings: Any) -> Tensor:
    slides = _pool_slides(x, **settings)
    patches = _windows(x, slides)
    counted = {slide.axis: x.extents[slide.axis] for slide in slides}
    if count_include_pad:
        counted = {s.axis: counted[s.axis] + s.before + s.after for s in slides}
        slides = [slide._replace(before=0, after=0) for slide in slides]
    if all(slide.before == slide.after == slide.overhang == 0 for slide in slides):
        return patches.mean(*_taps(x))
    ones = ops.constant(1, "", x.dtype).expand(**counted)
    return patches.sum(*_taps(x)) / _windows(ones, slides).sum(*_taps(x))


@operator("LpPool", shared=_pool_slides)
def lp_pool(x: Tensor, *, p: int = 2, **settings: Any) -> Tensor:
    root = 1 / whole_number("Its p", p)
    return _windows(abs(x) ** p, _pool_slides(x, **settings)).sum(*_taps(x)) ** root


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
    return resize(x, scales, mode=mode, scale_dtype="float32", node=NodeInfo(opset=10, outputs=1))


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
    node: NodeInfo,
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
