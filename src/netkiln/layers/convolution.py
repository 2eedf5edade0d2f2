"""Convolution and pooling: layers that slide a window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.arguments import whole_number
from netkiln.errors import ShapeError
from netkiln.ir.graph import extreme
from netkiln.layers.base import Layer, Scope
from netkiln.layers.dense import Affine
from netkiln.layers.node import leaves
from netkiln.layers.shaping import as_float, spatial_axes
from netkiln.tensor.core import Tensor
from netkiln.tensor.types import axis_names
from netkiln.tensor.windows import Padding, PerAxis, tap_axis


@dataclass(frozen=True)
class Conv(Affine):
    """Convolution over the spatial axes, or over T if there are none, or over `axes`.

    `kernel` is (window..., in, filters), and is not flipped. `window`, `stride` and `dilation` are
    one number, or one for each axis in the input's order. `padding` is "valid", "same", "causal",
    a number of zeros, or for each axis a number or a (before, after) pair.
    """

    filters: int
    window: PerAxis
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = "valid"
    dilation: PerAxis = 1
    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("filters of Conv", self.filters)
        _check_counts(self, window=self.window, stride=self.stride, dilation=self.dilation)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        sizes = window_sizes(x, self.window, self.axes)
        x = as_float(scope, x if "C" in x.axes else x.expand(C=1))
        patches = ops.windows(
            x, sizes, stride=self.stride, dilation=self.dilation, padding=self.padding
        )
        taps = {tap_axis(axis): size for axis, size in sizes.items()}
        return self._project(scope, patches, taps, self.filters)


@dataclass(frozen=True)
class Pool(Layer):
    """A layer that reduces each window of each channel to one value."""

    window: PerAxis
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = "valid"
    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_counts(self, window=self.window, stride=self._stride)

    @property
    def _stride(self) -> PerAxis:
        return self.window if self.stride is None else self.stride

    def _windows(self, x: Tensor, fill: float = 0) -> tuple[Tensor, list[str]]:
        sizes = window_sizes(x, self.window, self.axes)
        patches = ops.windows(x, sizes, stride=self._stride, padding=self.padding, fill=fill)
        margins = leaves(self.padding) * (1 if isinstance(self.padding, tuple) else len(sizes))
        for (axis, size), margin in zip(sizes.items(), margins):
            if not isinstance(margin, str) and max(leaves(margin)) >= size:
                raise ShapeError(
                    f"A padding of {margin} along {axis} would fill whole windows of {size}. "
                    "Keep it smaller than the window."
                )
        return patches, [tap_axis(axis) for axis in sizes]


@dataclass(frozen=True)
class MaxPool(Pool):
    """The largest value of each window. The stride is the window by default; the rest as `Conv`."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        patches, taps = self._windows(x, extreme(x.dtype, highest=False))
        return patches.max(*taps)


@dataclass(frozen=True)
class MeanPool(Pool):
    """The mean of each window, padding not counted. The settings are those of `MaxPool`."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        patches, taps = self._windows(x)
        if self.padding in ("valid", 0):
            return patches.mean(*taps)
        inside, _ = self._windows(ops.full_like(x, 1))
        return patches.sum(*taps) / inside.sum(*taps)


def window_sizes(x: Tensor, window: PerAxis, axes: str | None) -> dict[str, int]:
    """The axes of x that a window slides along, with its size on each."""
    names = axis_names(axes) if axes else spatial_axes(x) or tuple({"T"}.intersection(x.axes))
    if not names:
        raise ShapeError(
            f"A window slides along D, H and W, or else T, but the input is {x}. Give the input "
            "such an axis, or choose another with axes=."
        )
    if not isinstance(window, Sequence):
        return dict.fromkeys(names, window)
    if len(window) != len(names):
        raise ShapeError(f"The window {window} needs one size for each of {names} in {x}.")
    return dict(zip(names, window))


def _check_counts(layer: Layer, **settings: PerAxis) -> None:
    for name, values in settings.items():
        for value in leaves(values):
            whole_number(f"{name} of {type(layer).__name__}", value)
