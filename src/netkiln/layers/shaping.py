"""Preprocessors that rearrange, lengthen or shorten axes. Masked rows go by their own steps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Annotated, TypeAlias

from netkiln import ops
from netkiln.data.axes import BATCH, axis_names
from netkiln.errors import ShapeError, UsageError
from netkiln.layers.common import (
    SPACE,
    AxisName,
    AxisNames,
    Counts,
    as_float,
    space_or_time,
    spatial_axes,
)
from netkiln.module.layer import Preprocessor, Scope, context_of
from netkiln.ops.sliding import Padding, per_axis
from netkiln.ops.structure import repeated
from netkiln.support.arguments import Count, Finite, Rule, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

OUTER = "_outer"
"""Ends the name of an axis that a nested model does not declare, and so repeats over."""


@dataclass(frozen=True)
class Flatten(Preprocessor):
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
        return x.merge(C=[axis for axis in x.axes if axis != BATCH and not axis.endswith(OUTER)])


@dataclass(frozen=True, init=False)
class Unflatten(Preprocessor):
    """Split `axis` into axes of the given sizes, the last running fastest. One size may be None.

    Args:
        named, sizes: The sizes as keywords, or as (axis, size) pairs.
        positional: Refused, since a size needs a name.

    >>> nk.Unflatten(H=7, W=7, C=None)(nk.Input(C=392)).type
    float32(N, H=7, W=7, C=8)
    """

    sizes: tuple[tuple[str, int | None], ...]
    axis: AxisName = "C"

    def __init__(
        self,
        *positional: object,
        axis: str = "C",
        name: str | None = None,
        sizes: Sequence[tuple[str, int | None]] = (),
        **named: int | None,
    ) -> None:
        if positional or not (sizes or named):
            raise UsageError("Unflatten takes its sizes by axis name: Unflatten(H=7, W=7, C=8).")
        object.__setattr__(self, "sizes", (*sizes, *named.items()))
        object.__setattr__(self, "axis", axis)
        super().__init__(name=name)

    def __post_init__(self) -> None:
        super().__post_init__()
        axis_names(axis for axis, _ in self.sizes)
        for axis, size in self.sizes:
            if size is not None:
                whole_number(f"{axis} of Unflatten", size)

    def __repr__(self) -> str:
        options = {"axis": self.axis != "C" and self.axis, "name": self.name}
        shown = [*self.sizes, *((key, value) for key, value in options.items() if value)]
        return f"Unflatten({', '.join(f'{key}={value!r}' for key, value in shown)})"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return x.split(self.axis, **dict(self.sizes))


@dataclass(frozen=True)
class Permute(Preprocessor):
    """Put `axes` in this order, in the places that they hold: "C H W" makes channels first."""

    axes: AxisNames

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        names = axis_names(self.axes)
        by_place = dict(zip(sorted(map(x.index, names)), names))
        return x.transpose(*(by_place.get(place, axis) for place, axis in enumerate(x.axes)))


@dataclass(frozen=True)
class FoldTime(Preprocessor):
    """Make each step an example: step t of example n is row n * T + t, and keeps its mask.

    With `time_major` it is row t * N + n, as in DL4J.
    """

    _: KW_ONLY
    time_major: bool = False

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        order = ("T", BATCH) if self.time_major else (BATCH, "T")
        folded = x.merge(**{BATCH: order}).transpose(BATCH, ...)
        sizes = {axis: x.extents[axis] for axis in order}
        context_of(scope).run.folds[folded.extents[BATCH], self.time_major] = sizes
        return folded


@dataclass(frozen=True)
class UnfoldTime(Preprocessor):
    """Undo a `FoldTime` with the same `time_major`, mask included. T comes right after N.

    For rows that enter the model folded, `steps` gives the size of T.
    """

    steps: Count | None = None
    _: KW_ONLY
    time_major: bool = False

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        key, folds = (x.node.shape[x.index(BATCH)], self.time_major), context_of(scope).run.folds
        if self.steps is not None:
            order = ("T", BATCH) if self.time_major else (BATCH, "T")
            sizes = dict.fromkeys(order) | {"T": self.steps}
            return x.split(BATCH, **sizes).transpose(BATCH, "T", ...)
        if key not in folds:
            raise ShapeError(
                f"No FoldTime(time_major={self.time_major}) made the rows of {x}. Put one before "
                "it, or say how many rows make a sequence with steps=."
            )
        return x.split(BATCH, **folds[key]).transpose(BATCH, "T", ...)


def _check_margins(what: str, margins: Padding) -> None:
    for margin in members(margins):
        if len(members(margin)) not in (1, 2):
            raise UsageError(f"{what} are numbers or (before, after) pairs, but hold {margin!r}.")
        for number in members(margin):
            whole_number(what, number, 0)


Margins: TypeAlias = Annotated[int | Sequence[int | Sequence[int]], Rule(_check_margins)]


@dataclass(frozen=True)
class Pad(Preprocessor):
    """Add `fill` at the ends of axes.

    Args:
        margins: One number, or for each axis a number or a (before, after) pair.
        axes: The axes to pad. None is D, H and W, or T if the input has none of those.
    """

    margins: Margins
    _: KW_ONLY
    fill: Finite = 0
    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = x if self.fill == 0 else as_float(scope, x)
        for axis, (before, after) in _margins(x, self.axes, self.margins).items():
            x = ops.pad(x, axis, before, after, self.fill)
        return x


@dataclass(frozen=True)
class Crop(Preprocessor):
    """Drop `margins` steps from the ends of `axes`. Both settings are as for `Pad`."""

    margins: Margins
    _: KW_ONLY
    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        for axis, (before, after) in _margins(x, self.axes, self.margins).items():
            x = ops.slice(x, axis, before or None, -after or None)
        return x


@dataclass(frozen=True)
class Upsample(Preprocessor):
    """Repeat each step `factor` times: one number, or one for each of `axes`, as in `Pad`."""

    factor: Counts
    _: KW_ONLY
    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        axes = space_or_time(x, self.axes)
        for axis, factor in zip(axes, per_axis("factor", self.factor, axes)):
            x = repeated(x, axis, factor)
        return x


@dataclass(frozen=True)
class Slice(Preprocessor):
    """A part of one `axis`: `Slice("C", 0, 4)` keeps four features.

    Args:
        start, stop, step: As in Python's [start:stop:step].
    """

    axis: AxisName
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = self.start, self.stop, self.step
        if not self.step or not all(x is None or isinstance(x, Integral) for x in bounds):
            raise UsageError(
                f"start, stop and step of Slice must be whole numbers, and the step other than 0, "
                f"but are {bounds}."
            )

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.slice(x, self.axis, self.start, self.stop, self.step)


def _margins(x: Tensor, axes: str | None, margins: Margins) -> dict[str, tuple[int, int]]:
    names = space_or_time(x, axes)
    is_one_pair = len(names) == 1 and [type(margin) for margin in members(margins)] == [int, int]
    pairs = map(members, per_axis("margins", (margins,) if is_one_pair else margins, names))
    return {axis: (pair[0], pair[-1]) for axis, pair in zip(names, pairs)}
