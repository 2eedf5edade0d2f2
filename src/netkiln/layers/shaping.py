"""Layers without weights that bring data into shape."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln.arguments import real_number
from netkiln.layers.base import Layer, Scope
from netkiln.tensor.core import Tensor
from netkiln.tensor.types import BATCH, axis_names

SPACE = ("D", "H", "W")


def spatial_axes(x: Tensor) -> tuple[str, ...]:
    return tuple(axis for axis in x.axes if axis in SPACE)


def as_float(scope: Scope, x: Tensor) -> Tensor:
    """Integers and bools in the model's dtype, so that float64 loses no digits on the way."""
    return x if x.dtype.startswith("float") else x.astype(scope.dtype)


@dataclass(frozen=True)
class Flatten(Layer):
    """Join `axes` into C, the last running fastest.

    By default these are the spatial axes and C, in the input's order, so a video is flattened frame
    by frame. Without spatial axes they are all but N.
    """

    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self.axes is not None:
            return x.merge(C=axis_names(self.axes))
        if spatial_axes(x):
            return x.merge(C=[axis for axis in x.axes if axis in (*SPACE, "C")])
        return x.merge(C=[axis for axis in x.axes if axis != BATCH])


@dataclass(frozen=True)
class Rescale(Layer):
    """x * scale + offset, as floats."""

    scale: float
    offset: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("scale of Rescale", self.scale)
        real_number("offset of Rescale", self.offset)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return as_float(scope, x) * self.scale + self.offset
