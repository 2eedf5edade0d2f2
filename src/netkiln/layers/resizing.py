"""Preprocessors that lengthen or shorten axes. On a masked axis they go by each row's own steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TypeAlias

from netkiln import ops
from netkiln.data.axes import axis_names
from netkiln.errors import UsageError
from netkiln.layers.shaping import as_float, space_or_time
from netkiln.module.layer import Preprocessor, Scope
from netkiln.ops.resizing import repeated
from netkiln.ops.sliding import per_axis
from netkiln.support.arguments import real_number, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

Margins: TypeAlias = int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Pad(Preprocessor):
    """Add `fill` at the ends of the spatial axes, or of T if there are none, or of `axes`.

    `margins` is one number, or for each axis a number or a (before, after) pair.
    """

    margins: Margins
    _: KW_ONLY
    fill: float = 0
    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_margins("margins of Pad", self.margins)
        real_number("fill of Pad", self.fill)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = x if self.fill == 0 else as_float(scope, x)
        for axis, (before, after) in _margins(x, self.axes, self.margins).items():
            x = ops.pad(x, axis, before, after, self.fill)
        return x


@dataclass(frozen=True)
class Crop(Preprocessor):
    """Drop `margins` steps from the ends of axes. The settings are those of `Pad`."""

    margins: Margins
    _: KW_ONLY
    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_margins("margins of Crop", self.margins)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        for axis, (before, after) in _margins(x, self.axes, self.margins).items():
            x = ops.slice(x, axis, before or None, -after or None)
        return x


@dataclass(frozen=True)
class Upsample(Preprocessor):
    """Repeat each step `factor` times: one number, or one for each of the axes that `Pad` takes."""

    factor: int | Sequence[int]
    _: KW_ONLY
    axes: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for factor in members(self.factor):
            whole_number("factor of Upsample", factor)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        axes = space_or_time(x, self.axes)
        for axis, factor in zip(axes, per_axis("factor", self.factor, axes)):
            x = repeated(x, axis, factor)
        return x


@dataclass(frozen=True)
class Slice(Preprocessor):
    """Python's [start:stop:step] along an axis: `Slice("C", 0, 4)` keeps four features."""

    axis: str
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        axis_names([self.axis])
        bounds = self.start, self.stop, self.step
        if not self.step or not all(x is None or isinstance(x, Integral) for x in bounds):
            raise UsageError(
                f"start, stop and step of Slice must be whole numbers, and the step other than 0, "
                f"but are {bounds}."
            )

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.slice(x, self.axis, self.start, self.stop, self.step)


def _check_margins(what: str, margins: Margins) -> None:
    for margin in members(margins):
        if len(members(margin)) not in (1, 2):
            raise UsageError(f"{what} are numbers or (before, after) pairs, but hold {margin!r}.")
        for number in members(margin):
            whole_number(what, number, 0)


def _margins(x: Tensor, axes: str | None, margins: Margins) -> dict[str, tuple[int, int]]:
    names = space_or_time(x, axes)
    is_one_pair = len(names) == 1 and [type(margin) for margin in members(margins)] == [int, int]
    pairs = map(members, per_axis("margins", (margins,) if is_one_pair else margins, names))
    return {axis: (pair[0], pair[-1]) for axis, pair in zip(names, pairs)}
