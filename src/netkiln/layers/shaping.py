"""Preprocessors that rearrange axes. They move no data, unless a later layer gains by it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from netkiln.data.axes import BATCH, axis_names
from netkiln.errors import ShapeError, UsageError
from netkiln.module.layer import Preprocessor, Scope
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor

SPACE = ("D", "H", "W")
OUTER = "_outer"
"""Ends the name of an axis that a nested model does not declare, and so repeats over."""


def spatial_axes(x: Tensor) -> tuple[str, ...]:
    return tuple(axis for axis in x.axes if axis in SPACE)


def space_or_time(x: Tensor, axes: str | None) -> tuple[str, ...]:
    """`axes`, or by default the spatial axes of x, or else T."""
    usual = spatial_axes(x) or tuple({"T"}.intersection(x.axes))
    names = usual if axes is None else axis_names(axes)
    if not names:
        raise ShapeError(
            f"It works along D, H and W, or else T, but the input is {x}. Give the input such an "
            "axis, or choose another with axes=."
        )
    return tuple(x.axes[x.index(name)] for name in names)


def as_float(scope: Scope, x: Tensor) -> Tensor:
    """Integers and bools in the model's dtype, so that float64 loses no digits on the way."""
    return x if x.dtype.startswith("float") else x.astype(scope.dtype)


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
    """`Unflatten(H=7, W=7, C=8)` splits `axis` into these, the last running fastest.

    One size may be None, which stands for what the others leave.
    """

    sizes: tuple[tuple[str, int | None], ...]
    axis: str = "C"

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
        axis_names([self.axis])
        for axis, size in zip(
            axis_names(axis for axis, _ in self.sizes), dict(self.sizes).values()
        ):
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

    axes: str

    def __post_init__(self) -> None:
        super().__post_init__()
        axis_names(self.axes)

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
        scope._run.folds[folded.extents[BATCH], self.time_major] = sizes
        return folded


@dataclass(frozen=True)
class UnfoldTime(Preprocessor):
    """Undo a `FoldTime` with the same `time_major`, mask included. T comes right after N.

    For rows that enter the model folded, `steps` gives the size of T.
    """

    steps: int | None = None
    _: KW_ONLY
    time_major: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None:
            whole_number("steps of UnfoldTime", self.steps)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        rows = x.node.shape[x.index(BATCH)]
        if self.steps is not None:
            sizes = (
                {"T": self.steps, BATCH: None}
                if self.time_major
                else {BATCH: None, "T": self.steps}
            )
            return x.split(BATCH, **sizes).transpose(BATCH, "T", ...)
        if (rows, self.time_major) not in scope._run.folds:
            raise ShapeError(
                f"No FoldTime(time_major={self.time_major}) made the rows of {x}. Put one before "
                "it, or say how many rows make a sequence with steps=."
            )
        return x.split(BATCH, **scope._run.folds[rows, self.time_major]).transpose(BATCH, "T", ...)
