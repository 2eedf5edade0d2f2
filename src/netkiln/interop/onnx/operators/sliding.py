"""Convolution and pooling. Their inputs are (batch, channels, space...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.interop.onnx.operators.table import one_of, operator
from netkiln.interop.onnx.positional import dims, matched, named, padded, shape_of
from netkiln.ir.dtypes import extreme
from netkiln.ir.sizes import Size
from netkiln.ops.sliding import tap_axis
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import larger

Ints = Sequence[int] | None


class Slide(NamedTuple):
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
) -> list[Slide]:
    rank = len(dims(x)) - 2
    pads = pads or [0] * 2 * rank
    columns = taps, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    if rank < 1 or any(len(column) != rank for column in columns):
        raise ShapeError(f"A window of {list(taps)} does not fit the shape {shape_of(x)}.")
    slides = [Slide(*row) for row in zip(dims(x)[2:], *columns)]
    if not ceil_mode:
        return slides
    # A last window may hang over the end, but never starts beyond the input.
    spare = [min(s.stride - 1, s.span - 1 - after) for s, after in zip(slides, pads[rank:])]
    return [s._replace(overhang=max(more, 0)) for s, more in zip(slides, spare)]


def _with_total(slide: Slide, total: Size, auto_pad: str) -> Slide:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before, overhang=0)


def _auto_padded(x: Tensor, slides: list[Slide], auto_pad: str) -> list[Slide]:
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if not auto_pad.startswith("SAME"):
        return slides
    totals = [s.span - 1 - (x.extents[s.axis] - 1) % s.stride for s in slides]
    return [_with_total(s, larger(total, 0), auto_pad) for s, total in zip(slides, totals)]


def _windows(x: Tensor, slides: Sequence[Slide], fill: float = 0) -> Tensor:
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
) -> list[Slide]:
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
