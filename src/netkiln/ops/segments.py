"""Sums, means and maxima over the positions that share a number, as a graph's edges share nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from netkiln.data.axes import axis_names, checked_size
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir.dtypes import DTYPE_TABLE, FLOATS, extreme
from netkiln.ir.sizes import Size
from netkiln.ops.elementwise import maximum
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.ops.writes import put
from netkiln.tensor.core import Tensor, as_tensor, broadcast, lined_up, masked_by, where
from netkiln.tensor.factors import partition
from netkiln.tensor.named import joint_extents
from netkiln.tensor.rounding import rounded


@on_tensors
def segment_sum(x: Tensor, segments: Tensor, axis: str, /, **size: Size) -> Tensor:
    """The sum of x over each segment, which is 0 for an empty one. Masked positions are skipped.

    To add to a padded tensor by its own steps, use `put` with mode="add".

    Args:
        segments: For each position along `axis`, in any order, the number of its segment. Other
            axes pair up with those of x. A number out of range is an error when the step runs.
        size: The axis that takes the place of `axis`, with the number of segments, such as V=100.

    >>> total = nk.compile(x="E", to="E")(lambda x, to: nk.ops.segment_sum(x, to, "E", V=3))
    >>> total(np.array([1.0, 2.0, 4.0]), np.array([2, 0, 2]))
    array([2., 0., 5.])
    """
    return _Segments(x, segments, axis, size).sum(x).astype(DTYPE_TABLE[x.dtype].accumulator)


@on_tensors
def segment_mean(
    x: Tensor, segments: Tensor, axis: str, /, *, fill: float = 0, **size: Size
) -> Tensor:
    """The mean of x over each segment.

    Args:
        segments, axis, size: As for `segment_sum`.
        fill: The result for an empty segment.
    """
    groups = _Segments(x, segments, axis, size)
    total, count = groups.sum(x.astype("float64")), groups.count()
    check_fill(fill, total)
    mean = where(count > 0, total / maximum(count, 1), fill)
    if x.dtype in FLOATS:
        return mean.astype(x.dtype)
    return Tensor(rounded(mean.node), mean.axes, mean.factors)


@on_tensors
def segment_max(
    x: Tensor, segments: Tensor, axis: str, /, *, fill: float = 0, **size: Size
) -> Tensor:
    """The largest value of x in each segment. The first of several gets the gradient.

    Args:
        segments, axis, size: As for `segment_sum`.
        fill: The result for an empty segment, such as a node that no edge leads to.
    """
    check_fill(fill, x)
    groups = _Segments(x, segments, axis, size)
    largest = groups.combined(x, "max", extreme(x.dtype, highest=False))
    return where(groups.count() > 0, largest, as_tensor(fill, x.dtype))


class _Segments:
    def __init__(self, x: Tensor, segments: Tensor, axis: str, size: Mapping[str, Size]) -> None:
        x.index(axis), segments.index(axis)
        if len(size) != 1:
            raise ShapeError(
                f"Name the one axis that the segments of {x} lie along, with their number, as in "
                f'segment_sum(x, segments, "{axis}", V=100).'
            )
        ((self.name, count),) = size.items()
        self.axis = axis
        self.segments = segments.astype("int32") if segments.dtype == "bool" else segments
        self.x, self.lined = lined_up([x, segments])
        extents = joint_extents(self.x, self.lined)
        names = axis_names(self.name if name == axis else name for name in extents)
        self.extents = dict(zip(names, (extents | {axis: checked_size(self.name, count)}).values()))

    def sum(self, values: Tensor) -> Tensor:
        """Terms are added one by one, so in float32 a long segment would keep few digits."""
        wide = "float64" if values.dtype in FLOATS else "int64"
        return self.combined(values.astype(wide), "add", 0)

    def count(self) -> Tensor:
        """Over just the axes along which it may vary."""
        varying = {*self.lined.axes, *(axis for factor in self.x.factors for axis in factor.axes)}
        extents = {k: s for k, s in joint_extents(self.x, self.lined).items() if k in varying}
        ones = masked_by(broadcast(as_tensor(1, "int64"), extents), self.x.factors)
        return self.sum(ones)

    def combined(self, values: Tensor, mode: Literal["add", "max"], first: float) -> Tensor:
        values, segments = lined_up([values, self.segments])
        used = {self.name, *values.axes, *segments.axes}
        extents = {axis: size for axis, size in self.extents.items() if axis in used}
        start = Tensor(build.full(tuple(extents.values()), first, values.dtype), tuple(extents))
        _, across = partition((*values.factors, *segments.factors), [self.axis])
        return masked_by(put(start, segments, values, self.name, mode), across)
