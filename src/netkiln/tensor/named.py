"""What a tensor is before any operation: a node, axis names and a mask. How operands agree."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Formula, Size
from netkiln.tensor.factors import Factors
from netkiln.tensor.types import TensorType, axis_names, describe, promote


class Named:
    """A node whose axes have names. A position is valid where all of `factors` hold.

    Masked positions may hold anything, and so may their cotangents, unless `zeroed` says that the
    values there are zero. So an operation selects wherever it would mix them with valid ones.
    """

    node: Node
    factors: Factors = ()
    zeroed = False

    def __init__(
        self, node: Node, axes: Sequence[str], factors: Factors = (), zeroed: bool = False
    ) -> None:
        assert node.rank == len(axes), (node, axes)
        self.node, self.axes, self.factors, self.zeroed = node, tuple(axes), factors, zeroed

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def extents(self) -> dict[str, Size]:
        """Each axis with its allocated size, which may be symbolic."""
        return dict(zip(self.axes, self.node.shape))

    @property
    def type(self) -> TensorType:
        shape = tuple(size if isinstance(size, int) else None for size in self.extents.values())
        return TensorType(self.axes, shape, self.dtype)

    def __repr__(self) -> str:
        return describe(self.extents, self.dtype)

    def index(self, axis: str) -> int:
        """The position of an axis."""
        if axis not in self.axes:
            axis_names([axis])
            raise ShapeError(f"Expected an axis {axis}, but got {self}.")
        return self.axes.index(axis)

    def size(self, axis: str) -> int:
        """The size of an axis that does not vary."""
        size = self.node.shape[self.index(axis)]
        if not isinstance(size, int):
            raise ShapeError(
                f"The axis {axis} of {self} has no fixed size. Give it one, or use "
                f'x.count("{axis}"), which is a tensor.'
            )
        return size

    def _chosen(self, axes: Sequence[str]) -> tuple[str, ...]:
        """The axes that a reduction names, or all."""
        names = axis_names(" ".join(map(str, axes))) if axes else self.axes
        return tuple(self.axes[self.index(name)] for name in names)


def joint_extents(*tensors: Named) -> dict[str, Size]:
    """The axes of all, in order of first appearance."""
    extents: dict[str, Size] = {}
    for x in tensors:
        for axis, size in x.extents.items():
            if extents.setdefault(axis, size) != size:
                first = next(other for other in tensors if axis in other.axes)
                symbolic = isinstance(size, Formula) or isinstance(extents[axis], Formula)
                raise ShapeError(
                    f"The axis {axis} has two sizes in one operation: {first} and {x}"
                    + (f", where it is {extents[axis]} and {size}" if symbolic else "")
                    + ". Make them agree, or rename one if they are different axes."
                )
    return extents


def common_dtype(*operands: Named | float) -> str:
    """Scalars do not widen an array of their own kind, and Python numbers widen nothing."""
    for x in operands:
        if not isinstance(x, Named | int | float | np.integer | np.floating | np.bool_):
            raise UsageError(
                f"Expected a tensor or a number, but got a {type(x).__name__}. Pass an array as "
                "an argument of the step, or name its axes with nk.ops.constant(array, axes)."
            )
    tensors = [x for x in operands if isinstance(x, Named)]
    kinds = [np.dtype(x.dtype).kind if isinstance(x, Named) else _kind(x) for x in operands]
    kind = max(kinds, key="biuf".index)
    peers = [x for x in tensors if np.dtype(x.dtype).kind in {"f": "f", "b": "b"}.get(kind, "iu")]
    if kind == "f":
        peers = [x for x in peers if x.axes] or peers
    default = {"f": "float32", "b": "bool"}.get(kind, "int32")
    dtype = promote(x.dtype for x in peers) if peers else default
    if kind in "iu":
        numbers = [int(x) for x in operands if not isinstance(x, Named)]
        if any(not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in numbers):
            return "int64"
    return dtype


def _kind(number: float) -> str:
    if isinstance(number, bool | np.bool_):
        return "b"
    return "i" if isinstance(number, int | np.integer) else "f"
