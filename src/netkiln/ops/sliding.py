"""Sliding windows, from which convolution and pooling are made."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from netkiln.data.axes import Axes, axis_names
from netkiln.errors import ShapeError
from netkiln.ir import primitives as p
from netkiln.ir.sizes import Size, ceil_div, maximum
from netkiln.ops import elementwise as functions
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.tensor.core import Tensor, fill_masked, masked_by
from netkiln.tensor.factors import eliminated, partition
from netkiln.tensor.rows import RaggedRows, has_steps, iota, larger, map_along
from netkiln.tensor.trace import require

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def tap_axis(axis: str) -> str:
    return f"K{axis}"


class _Window(NamedTuple):
    """A window along one axis. Lengths and counts are sizes, or tensors with one for each row."""

    axis: str
    taps: int
    stride: int
    dilation: int
    padding: str | tuple[int, int]

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def margins(self, length: Any) -> tuple[Any, Any]:
        """The padding before and after."""
        if self.padding == "same":
            at_least: Any = functions.maximum if isinstance(length, Tensor) else maximum
            needed = at_least((self.count(length) - 1) * self.stride + self.span - length, 0)
            return needed // 2, needed - needed // 2
        if isinstance(self.padding, str):
            return (self.span - 1 if self.padding == "causal" else 0), 0
        return self.padding

    def count(self, length: Any) -> Any:
        """The number of windows, which is below one if none fits."""
        if self.padding == "same":
            return ceil_div(length, self.stride)
        return (length + sum(self.margins(length)) - self.span) // self.stride + 1

    def length(self, count: Any, extra: int) -> Any:
        """A length that has this many windows."""
        if self.padding in ("same", "causal"):
            return count * self.stride
        return (count - 1) * self.stride + self.span - sum(self.margins(count)) + extra

    def window(self, x: Tensor, length: Size, count: Size, before: Size) -> p.Window:
        index = x.index(self.axis)
        return p.Window(index, length, count, self.taps, self.stride, self.dilation, before)


@on_tensors
def windows(
    x: Tensor,
    sizes: Mapping[str, int],
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    fill: float = 0,
) -> Tensor:
    """Slide a window over x. Each such axis, say H, then counts windows, and KH runs within one.

    Nothing is copied. A convolution is `dot(windows(x, {"H": 3, "W": 3}), kernel, "KH KW C")`.

    Args:
        sizes: The window's size by axis.
        stride, dilation: One number, or one for each of those axes.
        padding, fill: "valid" (none), "same" (ceil(length / stride) windows, the odd place after),
            "causal" (all before), a number, or for each axis a number or a pair; and its value.
    """
    check_fill(fill, x)
    axes = axis_names([*x.axes, *map(tap_axis, sizes)])
    plain = []
    for slide in _settings(sizes, stride, dilation, padding):
        if has_steps(x, slide.axis):
            x = _row_windows(RaggedRows(x, slide.axis), slide, fill)
            continue
        length = x.node.shape[x.index(slide.axis)]
        require(
            length + sum(slide.margins(length)) - slide.span,
            f"The window spans {slide.span} along {slide.axis}, but {x} has only {{length}} there. "
            'Use a smaller window, padding="same" or a larger input.',
            length=length,
        )
        if partition(x.factors, [slide.axis])[0]:
            x = map_along(x, slide.axis, functools.partial(_plain_windows, [slide]), fill)
        else:
            plain.append(slide)
    if plain:
        found = _plain_windows(plain, x, fill)
        x = Tensor(found.node, found.axes, x.factors, x.zeroed and fill == 0)
    return x.transpose(*axes)


def _plain_windows(slides: Sequence[_Window], x: Tensor, fill: float) -> Tensor:
    found = []
    for slide in slides:
        length = x.extents[slide.axis]
        found.append(slide.window(x, length, slide.count(length), slide.margins(length)[0]))
    taps = (tap_axis(slide.axis) for slide in slides)
    return Tensor(p.Windows(tuple(found), fill)(x.node), (*x.axes, *taps))


def _row_windows(rows: RaggedRows, slide: _Window, fill: float) -> Tensor:
    room = slide.count(rows.room)
    count = larger(room, 1)
    if slide.padding == "same" and slide.stride > 1 and slide.span > 2:
        # The padding before depends on the length of the row, so each is shifted by its own.
        reach, before = (count - 1) * slide.stride + slide.span, 0
        x = rows.read(iota(slide.axis, reach) - slide.margins(rows.count)[0], fill)
    else:
        x, before = rows.at_front(fill), slide.margins(1)[0]
    window = slide.window(x, x.extents[slide.axis], count, before)
    found = Tensor(p.Windows((window,), fill)(x.node), (*x.axes, tap_axis(slide.axis)))
    if slide.stride == 1 and slide.count(1) == 1:
        return rows.same_length(found)
    return rows.new_length(found, slide.count(rows.count), room)


@on_tensors
def overlap_add(
    x: Tensor,
    axes: Axes,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    extra: PerAxis = 0,
) -> Tensor:
    """The transpose of `windows`: for each of the `axes` of x, say H, add up the taps KH in place.

    A transposed convolution is `overlap_add(dot(x, kernel, "C"), "H W", stride=2)`.

    Args:
        stride, dilation, padding: As for `windows`. "same" and "causal" give length * stride.
        extra: Otherwise, how much to add to the shortest length that fits, below the stride.
    """
    sizes = {axis: x.size(tap_axis(axis)) for axis in axis_names(axes)}
    slides = _settings(sizes, stride, dilation, padding)
    plain = []
    for slide, more in zip(slides, per_axis("extra", extra, sizes)):
        if _whole("extra", more, 0) >= (1 if slide.padding in ("same", "causal") else slide.stride):
            raise ShapeError(
                f'extra must be below the stride, and 0 for "same" and "causal" padding, but is '
                f"{more} for a stride of {slide.stride} and {slide.padding!r} along {slide.axis}."
            )
        count = x.node.shape[x.index(slide.axis)]
        x = _summable(x, [tap_axis(slide.axis)])
        if has_steps(x, slide.axis):
            x = _row_overlap_add(RaggedRows(x, slide.axis), slide, more)
            continue
        length = slide.length(count, more)
        message = f"The padding {slide.padding} leaves nothing of {slide.axis}={{count}} windows."
        require(length - 1, message, count=count)
        x = _summable(x, [slide.axis])
        plain.append((slide, length))
    found = _added_up(x, plain)
    return Tensor(found.node, found.axes, x.factors)


def _summable(x: Tensor, axes: Sequence[str]) -> Tensor:
    """x with zeros in place of a mask along the axes."""
    touching, _ = partition(x.factors, axes)
    return masked_by(fill_masked(x), eliminated(x.factors, axes)) if touching else x


def _added_up(x: Tensor, lengths: Sequence[tuple[_Window, Size]]) -> Tensor:
    if not lengths:
        return x
    x = x.transpose(..., *(tap_axis(slide.axis) for slide, _ in lengths))
    found = tuple(
        slide.window(x, length, x.extents[slide.axis], slide.margins(slide.stride)[0])
        for slide, length in lengths
    )
    return Tensor(p.OverlapAdd(found)(x.node), x.axes[: -len(found)])


def _row_overlap_add(rows: RaggedRows, slide: _Window, extra: int) -> Tensor:
    room = slide.length(rows.room, extra)
    found = _added_up(rows.at_front(), [(slide, larger(room, 1))])
    if slide.stride == 1 and slide.count(1) == 1:
        return rows.same_length(found)
    return rows.new_length(found, slide.length(rows.count, extra), room)


def per_axis(name: str, value: Any, axes: Collection[str]) -> list[Any]:
    """A setting that is one value for all of the axes, or one for each, as the latter."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * len(axes)
    if len(value) != len(axes):
        raise ShapeError(f"{name} needs one value for each of ({', '.join(axes)}), but is {value}.")
    return list(value)


def _whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ShapeError(f"{name} must be a whole number from {least} up, but is {value!r}.")
    return int(value)


def _margin(value: Any) -> str | tuple[int, int]:
    if isinstance(value, str) and value in ("valid", "same", "causal"):
        return value
    pair = value if isinstance(value, Sequence) else (value, value)
    if isinstance(value, str) or len(pair) != 2:
        raise ShapeError(
            f'padding is "valid", "same", "causal", a number or (before, after), not {value!r}.'
        )
    return _whole("padding", pair[0], 0), _whole("padding", pair[1], 0)


def _settings(
    sizes: Mapping[str, int], stride: PerAxis, dilation: PerAxis, padding: Padding
) -> list[_Window]:
    columns = (
        sizes,
        (_whole("The window", taps) for taps in sizes.values()),
        (_whole("stride", value) for value in per_axis("stride", stride, sizes)),
        (_whole("dilation", value) for value in per_axis("dilation", dilation, sizes)),
        map(_margin, per_axis("padding", padding, sizes)),
    )
    return list(map(_Window, *columns))
