"""The NaN guard: an update leaves every variable finite, or is not made at all.

Looking at each new value before the first is written would double the optimizer's work, since a
gradient goes straight into its weight. So a step *assumes* that its gradients are below
`LARGEST_GRADIENT`, which is cheap to check, and each plugin says how large its result can then be.
Only a call in which that fails runs the fallback program, which looks at every value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from netkiln import ops
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Size, evaluate, product, symbols_of
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active

LARGEST_GRADIENT = 1e15
"""Its square is a float32 with room to spare."""
LARGEST_RATE = 1e3
LARGEST_DELTA = 1e27
"""Times `LARGEST_RATE` it is below half the last place of the largest float32, so no finite weight
can overflow by it."""
TYPICAL_SIZE = 32
"""What a variable axis counts for when two ways to a bound are compared."""


def all_of(conditions: Iterable[Tensor]) -> Tensor:
    found = list(conditions)
    return functools.reduce(operator.and_, found) if found else ops.constant(True)


def is_sound(new: Tensor, old: Tensor) -> Tensor:
    """Whether each new value is finite with room to spare. One that was not, as in a mask, passes.

    The room is what lets the next step go by its gradients alone.
    """
    room = _room(new.dtype)
    was_large = (abs(old) > room) & ops.isfinite(new)
    return (abs(new) <= room) | was_large | ~ops.isfinite(old)


def are_surely_sound(values: Sequence[Tensor]) -> Tensor:
    """If this holds, so does `is_sound` for each, which costs more."""
    totals = [_total(abs(x)) for x in values]
    return sum(totals[1:], totals[0]) <= _room("float32") if values else ops.constant(True)


def _room(dtype: str) -> float:
    info = np.finfo(dtype)
    return float(info.max * info.eps / 4)


def are_moderate(gradients: Iterable[Tensor]) -> Tensor:
    """If this holds, no element is beyond `LARGEST_GRADIENT`, or NaN."""
    by_rank = sorted(gradients, key=lambda x: -len(x.axes))  # a bias shares its kernel's factor
    first, *others = (_largest_square(x.node) for x in by_rank)
    return sum(others, first) <= LARGEST_GRADIENT**2


def sum_of_squares(x: Node) -> Tensor:
    """Computed once for each value, however many ask."""
    x, known = _rearranged(x), active("A norm").remembered
    if (sum_of_squares, x) not in known:
        values = Tensor(x, [f"Axis{axis}" for axis in range(x.rank)])
        known[sum_of_squares, x] = _total(values * values)
    found: Tensor = known[sum_of_squares, x]
    return found


def _total(x: Tensor) -> Tensor:
    """Columns first, which needs no sums across the lanes of a vector."""
    return (x.sum(*x.axes[:-1]) if x.axes[:-1] else x).sum()


def _largest_square(x: Node) -> Tensor:
    """An upper bound of x², where possible from what x is made of, so that it is never stored."""
    x = _rearranged(x)
    if _cost(x):
        stored = 3 * _cost(x)  # it would be written, read here, and read by the optimizer
        match x.op:
            case p.Contract() if sum(map(_cost, x.operands)) <= stored:  # Cauchy-Schwarz
                return sum_of_squares(x.operands[0]) * sum_of_squares(x.operands[1])
            case p.Reduce("add") | p.ScatterAdd() if _cost(x.operands[0]) <= stored:
                terms = Tensor(p.SizeOf(_elements(x.operands[0]))(), ())
                return terms.astype(x.dtype) * sum_of_squares(x.operands[0])
            case p.Elementwise("add"):
                return 2 * (_largest_square(x.operands[0]) + _largest_square(x.operands[1]))
    return sum_of_squares(x)


def _rearranged(x: Node) -> Node:
    """The node whose elements x holds in another order."""
    is_view = isinstance(x.op, p.StopGradient | p.Reshape | p.Broadcast)
    is_same = is_view and _elements(x) == _elements(x.operands[0])
    return _rearranged(x.operands[0]) if is_same else x


def _elements(x: Node) -> Size:
    return product(x.shape)


def _cost(x: Node) -> float:
    """The elements that `sum_of_squares` would have to read."""
    if (sum_of_squares, _rearranged(x)) in active("A norm").remembered:
        return 0
    sizes = dict.fromkeys(symbols_of(*x.shape), TYPICAL_SIZE)
    return math.prod(max(1, evaluate(size, sizes)) for size in x.shape)
