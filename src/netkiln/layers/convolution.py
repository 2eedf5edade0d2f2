"""Convolution and pooling: over sliding windows, and over whole axes."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import extreme
from netkiln.layers import past
from netkiln.layers.common import Counts, as_float, space_or_time
from netkiln.layers.dense import OUT, Affine
from netkiln.module.layer import Layer, Scope
from netkiln.ops.sliding import Padding, PerAxis, per_axis, tap_axis
from netkiln.support.arguments import Count, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

GROUP = "C_group"


@dataclass(frozen=True, kw_only=True)
class Sliding(Affine):
    """What the convolutions have in common."""

    stride: Counts = 1
    padding: Padding = "valid"
    dilation: Counts = 1
    axes: str | None = None

    def _windows(self, scope: Scope, x: Tensor, sizes: Mapping[str, int]) -> Tensor:
        return past.windows(scope, x, sizes, self.stride, self.dilation, self.padding)

    def _kernel(self, scope: Scope, sizes: Mapping[str, int], inputs: int, outputs: int) -> Tensor:
        taps = {tap_axis(axis): size for axis, size in sizes.items()}
        return scope.weight("kernel", self.init, **taps, C=inputs, **{OUT: outputs})

    def _finish(self, scope: Scope, y: Tensor, x: Tensor) -> Tensor:
        return super()._finish(scope, y.merge(**{OUT: [GROUP, OUT]}) if GROUP in y.axes else y, x)


@dataclass(frozen=True)
class Filters(Sliding):
    """A convolution in which each filter sees all channels of its group."""

    filters: Count
    window: Counts
    _: KW_ONLY
    groups: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.filters % self.groups:
            raise UsageError(
                f"The {self.filters} filters of {type(self).__name__} do not divide into "
                f"{self.groups} groups."
            )

    def _operands(self, scope: Scope, x: Tensor, sizes: Mapping[str, int]) -> tuple[Tensor, Tensor]:
        """The input and the kernel, both with an axis of groups if there are several."""
        if self.groups == 1:
            return x, self._kernel(scope, sizes, x.size("C"), self.filters)
        x = in_groups(x, self.groups)
        kernel = self._kernel(scope, sizes, x.size("C"), self.filters)
        return x, kernel.split(OUT, **{GROUP: self.groups, OUT: None})


@dataclass(frozen=True)
class Conv(Filters):
    """Convolution with `kernel` (window..., in / groups, filters), which is not flipped.

    Args:
        filters: The size of C in the output.
        window, stride, dilation: One number, or one for each axis in the input's order.
        padding: "valid", "same", "causal", a number, or for each axis a number or a pair.
        groups: Each of this many runs of filters sees only its own run of channels.
        axes: The axes to slide along. None is D, H and W, or T if the input has none of those.
        activation, bias, init, bias_init: As for `Dense`.

    >>> nk.Conv(16, 3, stride=2, padding="same")(nk.Input(H=28, W=28, C=1)).type
    float32(N, H=14, W=14, C=16)
    """

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, sizes = _with_channels(scope, x), window_sizes(x, self.window, self.axes)
        grouped, kernel = self._operands(scope, x, sizes)
        y = ops.dot(self._windows(scope, grouped, sizes), kernel, [*map(tap_axis, sizes), "C"])
        return self._finish(scope, y, x)


@dataclass(frozen=True)
class DepthwiseConv(Sliding):
    """A convolution of each channel by itself, with `kernel` (window..., in, multiplier).

    Args:
        multiplier: Filters for each channel. Filter j of channel i gives output i * multiplier + j.
        window, stride, padding, dilation, axes, activation, bias, init, bias_init: As for `Conv`.
    """

    window: Counts
    _: KW_ONLY
    multiplier: Count = 1

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, sizes = _with_channels(scope, x), window_sizes(x, self.window, self.axes)
        kernel = self._kernel(scope, sizes, x.size("C"), self.multiplier)
        y = ops.dot(self._windows(scope, x, sizes), kernel, [*map(tap_axis, sizes)])
        return self._finish(scope, y.rename(C=GROUP), x)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Filters):
    """Transposed convolution: each position adds a whole window to the output, `stride` apart.

    It gives a length that `Conv` with the same settings turns into the input's.

    Args:
        output_padding: Added to the shortest such length. "same" and "causal" give input * stride.
        filters, window, stride, padding, dilation, groups, axes: As for `Conv`, as is `kernel`.
        activation, bias, init, bias_init: As for `Dense`.
    """

    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        extras = members(self.output_padding)
        limits = [1] if self.padding in ("same", "causal") else members(self.stride)
        if len({1, len(extras), len(limits)}) > 2:
            raise UsageError(
                f"output_padding of ConvTranspose needs one value for each of the stride "
                f"{self.stride}, but is {self.output_padding}."
            )
        for extra, limit in zip(extras * len(limits), limits * len(extras)):
            if whole_number("output_padding of ConvTranspose", extra, 0) >= limit:
                raise UsageError(
                    'output_padding of ConvTranspose must be below the stride, and 0 for "same" '
                    f'and "causal" padding, but is {self.output_padding} for the stride '
                    f"{self.stride} and the padding {self.padding!r}."
                )

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, sizes = _with_channels(scope, x), window_sizes(x, self.window, self.axes)
        y = ops.overlap_add(
            ops.dot(*self._operands(scope, x, sizes), "C"),
            list(sizes),
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            extra=per_axis("output_padding", self.output_padding, sizes),
        )
        return self._finish(scope, y, x)


@dataclass(frozen=True)
class Pool(Layer):
    """A layer that reduces each window of each channel to one value."""

    window: Counts
    _: KW_ONLY
    stride: Counts | None = None
    padding: Padding = "valid"
    dilation: Counts = 1
    axes: str | None = None

    @property
    def _stride(self) -> PerAxis:
        return self.window if self.stride is None else self.stride

    def _windows(self, scope: Scope, x: Tensor, fill: float = 0) -> tuple[Tensor, list[str]]:
        sizes = window_sizes(x, self.window, self.axes)
        patches = past.windows(scope, x, sizes, self._stride, self.dilation, self.padding, fill)
        margins = members(self.padding) * (1 if isinstance(self.padding, tuple) else len(sizes))
        for (axis, size), margin in zip(sizes.items(), margins):
            if not isinstance(margin, str) and max(members(margin)) >= size:
                raise ShapeError(
                    f"A padding of {margin} along {axis} would fill whole windows of {size}. "
                    "Keep it smaller than the window."
                )
        return patches, [tap_axis(axis) for axis in sizes]


@dataclass(frozen=True)
class MaxPool(Pool):
    """The largest value of each window, in each channel.

    Args:
        window, stride, padding, dilation, axes: As for `Conv`. A stride of None is the window.
    """

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        patches, taps = self._windows(scope, x, extreme(x.dtype, highest=False))
        return patches.max(*taps)


@dataclass(frozen=True)
class MeanPool(Pool):
    """The mean of each window, in each channel. Padding counts as zeros only if `count_padding`.

    Args:
        window, stride, padding, dilation, axes: As for `Conv`. A stride of None is the window.
    """

    _: KW_ONLY
    count_padding: bool = False

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        patches, taps = self._windows(scope, x)
        if self.count_padding or self.padding in ("valid", 0):
            return patches.mean(*taps)
        inside, _ = self._windows(scope, ops.full_like(x, 1))
        return patches.sum(*taps) / inside.sum(*taps)


def window_sizes(x: Tensor, window: PerAxis, axes: str | None) -> dict[str, int]:
    """The axes of x that a window slides along, with its size on each."""
    names = space_or_time(x, axes)
    return dict(zip(names, per_axis("window", window, names)))


def in_groups(x: Tensor, groups: int) -> Tensor:
    """x with its channels cut into equal runs."""
    if x.size("C") % groups:
        raise ShapeError(f"The {x.size('C')} channels of {x} do not divide into {groups} groups.")
    return x.split("C", **{GROUP: groups, "C": None})


def _with_channels(scope: Scope, x: Tensor) -> Tensor:
    return as_float(scope, x if "C" in x.axes else x.expand(C=1))


@dataclass(frozen=True)
class GlobalMeanPool(Layer):
    """The mean of the valid positions of the spatial axes, or of T if there are none, or `axes`."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return as_float(scope, x).mean(*space_or_time(x, self.axes))


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """The largest valid value along the spatial axes, or T if there are none, or `axes`."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return x.max(*space_or_time(x, self.axes))


@dataclass(frozen=True)
class GlobalSumPool(Layer):
    """The sum, as floats, of the valid values along the spatial axes, or else T, or `axes`."""

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return as_float(scope, x).sum(*space_or_time(x, self.axes))
