"""Sliding windows, from which convolution and pooling are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from netkiln.errors import ShapeError
from netkiln.ir import primitives as p
from netkiln.ir.sizes import Size, ceil_div, maximum
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import require
from netkiln.tensor.types import axis_names

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def tap_axis(axis: str) -> str:
    return f"K{axis}"


def windows(
    x: Tensor,
    sizes: Mapping[str, int],
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    fill: float = 0,
) -> Tensor:
    """Slide a window along the axes of `sizes`. Nothing is copied.

    Each such axis, say H, then counts the windows, and a new axis KH runs within one. So a
    convolution is `dot(windows(x, {"H": 3, "W": 3}), kernel, "KH KW C")`, and pooling is a
    reduction over KH and KW.

    `padding` is "valid" (none), "same" (ceil(length / stride) windows, with the odd place after),
    "causal" (all before), a number, or for each axis a number or a (before, after) pair.
    """
    axes = axis_names([*x.axes, *map(tap_axis, sizes)])
    found = []
    for axis, taps, step, spacing, margin in _settings(sizes, stride, dilation, padding):
        length, span = x.node.shape[x.index(axis)], (taps - 1) * spacing + 1
        before, after = margins(margin, length, span, step)
        require(
            length + before + after - span,
            f"The window spans {span} along {axis}, but {x} has only {{length}} there. "
            'Use a smaller window, padding="same" or a larger input.',
            length=length,
        )
        count = (length + before + after - span) // step + 1
        count = ceil_div(length, step) if margin == "same" else count
        found.append(p.Window(x.index(axis), length, count, taps, step, spacing, before))
    return Tensor(p.Windows(tuple(found), fill)(x.node), axes)


def margins(
    padding: str | tuple[int, int], length: Size, span: int, step: int
) -> tuple[Size, Size]:
    """The padding before and after one axis."""
    if padding == "same":
        needed = maximum((ceil_div(length, step) - 1) * step + span - length, 0)
        return needed // 2, needed - needed // 2
    if isinstance(padding, str):
        return (span - 1 if padding == "causal" else 0), 0
    return padding


def _settings(
    sizes: Mapping[str, int], stride: PerAxis, dilation: PerAxis, padding: Padding
) -> list[tuple[str, int, int, int, str | tuple[int, int]]]:
    def per_axis(name: str, value: Any) -> list[Any]:
        if isinstance(value, str) or not isinstance(value, Sequence):
            return [value] * len(sizes)
        if len(value) != len(sizes):
            raise ShapeError(f"{name} needs one value for each of {tuple(sizes)}, but is {value}.")
        return list(value)

    def whole(name: str, value: Any, least: int = 1) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ShapeError(f"{name} must be a whole number from {least} up, but is {value!r}.")
        return int(value)

    def margin(value: Any) -> str | tuple[int, int]:
        if value in ("valid", "same", "causal"):
            return str(value)
        pair = value if isinstance(value, Sequence) else (value, value)
        if isinstance(value, str) or len(pair) != 2:
            raise ShapeError(
                f'padding is "valid", "same", "causal", a number or (before, after), not {value!r}.'
            )
        return whole("padding", pair[0], 0), whole("padding", pair[1], 0)

    return list(
        zip(
            sizes,
            (whole("The window", taps) for taps in sizes.values()),
            (whole("stride", value) for value in per_axis("stride", stride)),
            (whole("dilation", value) for value in per_axis("dilation", dilation)),
            map(margin, per_axis("padding", padding)),
        )
    )
