"""What the families of layers share: kinds of settings, default axes, dtypes and checks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, TypeAlias

from netkiln import ops
from netkiln.data.axes import axis_names
from netkiln.errors import ShapeError
from netkiln.ir.dtypes import itemsize
from netkiln.module.layer import Scope, context_of
from netkiln.ops.sliding import PerAxis
from netkiln.support.arguments import Rule, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

SPACE = ("D", "H", "W")


def _check_counts(what: str, values: PerAxis) -> None:
    for value in members(values):
        whole_number(what, value)


Counts: TypeAlias = Annotated[PerAxis, Rule(_check_counts)]
AxisName: TypeAlias = Annotated[str, Rule(lambda _, name: axis_names([name]))]
AxisNames: TypeAlias = Annotated[str, Rule(lambda _, names: axis_names(names))]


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
    if x.dtype.startswith("float"):
        return x
    is_wide = context_of(scope).run.keeps_digits and itemsize(x.dtype) >= 4
    return x.astype("float64" if is_wide else scope.dtype)


def refuse_one_value(scope: Scope, x: Tensor, axes: Iterable[str], way_out: str) -> None:
    """Refuse to train through a normalization over one value. The model can still be run."""
    if all(x.extents.get(axis) == 1 for axis in axes) and scope.training:
        message = f"It normalizes over one value, so nothing can be learned through it. {way_out}"
        ops.check(ops.constant(False), message, ShapeError)
