"""The base of `Tensor`: an IR node with axis names and a mask, and broadcasting by axis name.

Everything here goes by position. `alignment` builds on it, and `Tensor` on both.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.data.axes import TensorType, axis_names, describe
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, INTEGERS, itemsize, promote
from netkiln.ir.graph import Node
from netkiln.ir.operators import ARITHMETIC, OPERATORS
from netkiln.ir.sizes import Formula, Size
from netkiln.tensor.factors import Factors, missing, selected, union
from netkiln.tensor.rounding import is_rounded, rounded, unrounded
from netkiln.tensor.trace import note_tensor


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
        assert len(node.shape) == len(axes), (node, axes)
        self.node, self.axes, self.factors, self.zeroed = node, tuple(axes), factors, zeroed
        note_tensor(self)

    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
        return self.node.dtype

    @property
    def extents(self) -> dict[str, Size]:
        """Each axis with its allocated size, which may be symbolic."""
        return dict(zip(self.axes, self.node.shape))

    @property
    def type(self) -> TensorType:
        """The axes, their sizes and the dtype."""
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
        """The size of `axis`, which must not vary. `count` serves for one that does."""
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
        for axis, size in zip(x.axes, x.node.shape):
            if extents.setdefault(axis, size) != size:
                first = next(other for other in tensors if axis in other.axes)
                symbolic = isinstance(size, Formula) or isinstance(extents[axis], Formula)
                raise ShapeError(
                    f"The axis {axis} has two sizes in one operation: {first} and {x}"
                    + (f", where it is {extents[axis]} and {size}" if symbolic else "")
                    + ". Make them agree, or rename one if they are different axes."
                )
    return extents


def broadcast_node(x: Named, extents: Mapping[str, Size]) -> Node:
    """The node of x in the order of `extents`, repeated along the axes that it lacks."""
    return build.broadcast(x.node, tuple(extents.values()), map(tuple(extents).index, x.axes))


def apply_by_position(
    function: str, operands: Sequence[Named | float], swap: bool = False
) -> tuple[Node, tuple[str, ...], Factors]:
    """The node, axes and mask of an elementwise function. `swap` reverses only its operands."""
    dtype = common_dtype(*operands)
    takes = p.NUMBERS if function in ARITHMETIC else p.ELEMENTWISE[function]
    if dtype not in takes:
        if dtype in FLOATS:
            raise ShapeError(f"{function} takes integers or bools, but got {dtype}. Use astype.")
        dtype = "int32" if "int32" in takes else "float32"
    tensors = [x for x in operands if isinstance(x, Named)]
    keeps_digits = dtype == "float32" and function in _EXACT and _stem_from_integers(tensors)
    is_exact = keeps_digits or (dtype == "float32" and _needs_float64(function, tensors))
    exact = "float64" if is_exact else dtype
    if keeps_digits:
        operands = [
            Named(unrounded(x.node), x.axes, x.factors) if isinstance(x, Named) else x
            for x in operands
        ]
    extents, factors = joint_extents(*tensors), union([f for x in tensors for f in x.factors])
    nodes = [_operand(x, exact, extents, factors) for x in operands]
    node = (OPERATORS.get(function) or p.FUNCTIONS[function])(*(nodes[::-1] if swap else nodes))
    if node.dtype != "bool":
        node = rounded(node) if keeps_digits else build.cast(node, dtype)
    return node, tuple(extents), factors


def where_by_position(
    condition: Named, a: Named | float, b: Named | float
) -> tuple[Node, tuple[str, ...], Factors]:
    """The node, axes and mask of a choice between a and b."""
    dtype, choices = common_dtype(a, b), [x for x in (a, b) if isinstance(x, Named)]
    extents = joint_extents(*choices, condition)
    if len(extents) == len(condition.axes) and all(len(x.axes) < len(extents) for x in choices):
        extents = condition.extents
    factors = union(factor for x in (*choices, condition) for factor in x.factors)
    nodes = (_operand(x, dtype, extents, factors) for x in (a, b))
    return build.apply("where", broadcast_node(condition, extents), *nodes), tuple(extents), factors


def _operand(x: Named | float, dtype: str, extents: Mapping[str, Size], factors: Factors) -> Node:
    """x as an operand of an elementwise function whose result has these axes and this mask."""
    axes, shape = tuple(extents), tuple(extents.values())
    if not isinstance(x, Named):
        return build.full(shape, x, dtype)
    node = build.cast(x.node, dtype)
    if x.axes != axes:
        node = build.broadcast(node, shape, map(axes.index, x.axes))
    if factors and x.dtype in FLOATS:
        return selected(node, axes, missing(factors, x.factors))
    return node


_EXACT = frozenset(
    ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "abs"]
).union(["maximum", "minimum", "floor", "round"], p.COMPARISONS)
"""The functions that keep all digits of what is computed from integers alone."""


def _is_wide(x: Named) -> bool:
    return x.dtype in INTEGERS and itemsize(x.dtype) >= 4


def _stem_from_integers(tensors: Sequence[Named]) -> bool:
    """Whether they are integers or results on such, and float32 may lack digits for one."""
    floats = [x for x in tensors if x.dtype in FLOATS]
    return all(is_rounded(x.node) for x in floats) if floats else any(map(_is_wide, tensors))


def _needs_float64(function: str, tensors: Sequence[Named]) -> bool:
    """Whether float32 operands would change more than the last digit of a result on integers."""
    if function in ("floor_divide", "remainder") and all(x.dtype not in FLOATS for x in tensors):
        return True
    is_wide = any(map(_is_wide, tensors))
    return is_wide and function in ("add", "subtract", "sin", "cos", *ARITHMETIC, *p.COMPARISONS)


def common_dtype(*operands: Named | float) -> str:
    """Float scalars do not widen an array, and Python numbers widen only integers they exceed."""
    tensors = [(x.dtype, not x.axes) for x in operands if isinstance(x, Named)]
    numbers = [x for x in operands if not isinstance(x, Named)]
    dtype = _promoted(tuple(tensors), *map(type, numbers))
    if dtype in INTEGERS and numbers:
        typed = (type(x) for x in numbers if isinstance(x, np.integer))
        least = np.result_type(dtype, *typed)
        dtype = least.name if least.name in INTEGERS else "int32" if least.itemsize < 4 else "int64"
        for wider in (dtype, "int64"):
            low, high = _limits(wider)
            if all(low <= int(x) <= high for x in numbers):
                return wider
        return "float64"
    return dtype


@functools.lru_cache(1024)
def _promoted(tensors: tuple[tuple[str, bool], ...], *numbers: type) -> str:
    """For the dtype of each tensor, with whether it is a scalar, and the type of each number."""
    kinds = [np.dtype(dtype).kind for dtype, _ in tensors]
    kind = max([*kinds, *map(_kind, numbers)], key="biuf".index)
    peers = [x for x, own in zip(tensors, kinds) if own in {"f": "f", "b": "b"}.get(kind, "iu")]
    if kind == "f":
        peers = [(dtype, is_scalar) for dtype, is_scalar in peers if not is_scalar] or peers
    default = {"f": "float32", "b": "bool"}.get(kind, "int64")
    return promote(dtype for dtype, _ in peers) if peers else default


@functools.cache
def _limits(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _kind(number: type) -> str:
    if not issubclass(number, int | float | np.integer | np.floating | np.bool_):
        raise UsageError(
            f"Expected a tensor or a number, but got a {number.__name__}. Pass an array as "
            "an argument of the step, or name its axes with nk.ops.constant(array, axes)."
        )
    if issubclass(number, bool | np.bool_):
        return "b"
    return "i" if issubclass(number, int | np.integer) else "f"
