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
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln import ops
from netkiln.engines.base import Cell
from netkiln.errors import Diverged
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Size, evaluate, product, symbols_of
from netkiln.optim.intervals import Interval, largest_result
from netkiln.optim.rows import PickedRows
from netkiln.tensor.control import assume
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Variable

LARGEST_GRADIENT = 1e15
"""Its square is a float32 with room to spare."""
LARGEST_RATE = 1e3
LARGEST_DELTA = 1e27
"""Times `LARGEST_RATE` it is below half the last place of the largest float32, so no finite weight
can overflow by it."""
TYPICAL_SIZE = 32
"""What a variable axis counts for when two ways to a bound are compared."""


_NOT_SOUND = (
    "{name} would become {{new:g}} in {update}, which was therefore not made. Look for NaN, "
    "infinity or huge numbers in the data, or for a gradient that does not exist, as of sqrt at 0; "
    "lower the rate; or put nk.optim.SkipNonFinite() first in the optimizer."
)


class Bound:
    """How large one weight's delta can be at some point of the chain, and what that rests on."""

    def __init__(self) -> None:
        self.largest, self.premises = LARGEST_GRADIENT, list[Tensor]()
        self.decays: list[Tensor] = []
        """The multiples of the weight that plugins have added to the delta."""
        self.must_be_finite: list[Tensor] = []
        """The deltas that `SkipNonFinite` has seen. A later clip may hide their NaN."""
        self._next_plugin()

    def _next_plugin(self) -> None:
        self.slots: dict[Cell, tuple[Variable, Node, float]] = {}
        """Those that the running plugin uses, each with its old value and its first."""
        self.settings, self.factors = list[Tensor](), list[Tensor]()
        self.is_traced = True
        """Whether all that it writes is in the trace when it returns."""

    def advance(self, stated: float, deltas: Mapping[Node, Interval], result: Tensor) -> None:
        """Go past a plugin. Unless it has stated a bound, its formula gives one."""
        if stated == math.inf > self.largest and self.is_traced:
            floats = [(x, old, fill) for x, old, fill in self.slots.values() if x.dtype in FLOATS]
            given = {**deltas, **{old: (fill, fill) for _, old, fill in floats}}
            given |= {x.node: (0.0, LARGEST_RATE) for x in self.settings}
            given |= {x.node: (-1.0, 1.0) for x in self.factors}
            self.premises += [(x >= 0) & (x <= LARGEST_RATE) for x in self.settings]
            stated = largest_result([result.node], given, {old: x.node for x, old, _ in floats})
        self.largest = max(self.largest, stated)
        self._next_plugin()


class Write(NamedTuple):
    name: str
    variable: Variable
    before: Tensor
    old: Tensor
    new: Tensor
    """The part that may have changed: all of it, or the picked rows."""


def writes_since(
    before: Mapping[Cell, Node],
    variables: Mapping[str, Variable],
    picked: Iterable[PickedRows] = (),
) -> list[Write]:
    """Those whose value is no longer the one `before`, or else the one that the step began with."""
    trace = active("An update")
    rows = {cell: (x.old[cell], new) for x in picked for cell, new in x.new.items()}
    writes = []
    for name, x in variables.items():
        if x.cell in trace.versions:
            old = Tensor(before.get(x.cell, trace.first(x.cell)), x.axes)
            if old.node is not x.node:
                writes.append(Write(name, x, old, *rows.get(x.cell, (old, x.value))))
    return writes


def assume_sound(
    gradients: Collection[Tensor],
    bounds: Sequence[tuple[Bound, Tensor]],
    writes: Sequence[Write],
    deltas: Sequence[Tensor],
    statistics: Sequence[Write],
) -> None:
    """The ordinary program: it looks only at what the `bounds`, each with its rate, leave open."""
    premises = [_are_moderate(gradients)] if gradients else []
    for bound, rate in bounds:
        premises += bound.premises
        if bound.decays:  # it must make the weight smaller
            premises += [rate >= 0, rate * sum(bound.decays[1:], bound.decays[0]) <= 1]
    unknown: list[Tensor] = [x.new for x in statistics]
    if any(bound.largest > LARGEST_DELTA for bound, _ in bounds):
        unknown += [*(x.new for x in writes), *deltas]
    if totals := [_total(abs(x)) for x in unknown if x.dtype in FLOATS]:
        premises.append(sum(totals[1:], totals[0]) <= _room("float32"))
    assume(all_of(premises))


def refuse_unsound(writes: Sequence[Write], step: Tensor | None) -> None:
    """The fallback program of a chain without `SkipNonFinite`."""
    update, number = ("this update", {}) if step is None else ("step {step}", {"step": step})
    for name, _, _, old, new in (x for x in writes if x.variable.dtype in FLOATS):
        message = _NOT_SOUND.format(name=quoted(name), update=update)
        ops.check(is_sound(new, old), message, Diverged, new=new, **number)


def undo_unsound(writes: Sequence[Write], deltas: Sequence[Tensor]) -> Tensor:
    """The fallback program of a chain with it. It gives whether the writes stand."""
    sound = [is_sound(x.new, x.old) for x in writes if x.new.dtype in FLOATS]
    is_made = all_of(x.all() for x in [*sound, *map(ops.isfinite, deltas)])
    trace = active("An update")
    trace.gradients.add(is_made.node)  # so it is computed outside of any lock
    for x in writes:
        undone = ops.where(is_made, x.variable, x.before)
        if x.old is x.before:
            x.variable.set(undone)
        else:  # the step's condition is in the write already, and once more would copy the table
            trace.advance(x.variable.cell, undone.node)
    return is_made


def quoted(name: str) -> str:
    """A name for the message of a check, which is a format string."""
    return repr(name).replace("{", "{{").replace("}", "}}")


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


def _room(dtype: str) -> float:
    info = np.finfo(dtype)
    return float(info.max * info.eps / 4)


def _are_moderate(gradients: Iterable[Tensor]) -> Tensor:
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
            case _ if (terms := _summands(x)) and _cost(terms) <= stored:
                count = Tensor(p.SizeOf(_elements(terms))(), ())
                return count.astype(x.dtype) * sum_of_squares(terms)
            case p.Reduce("add") if sum(map(_cost, _parts(x.operands[0]))) <= stored:  # a distance
                count = Tensor(p.SizeOf(_elements(x.operands[0]) // _elements(x))(), ())
                return count.astype(x.dtype) ** 2 * _by_parts(x.operands[0])
            case p.Elementwise("multiply") if any(map(_is_one_number, x.operands)):
                return _largest_square(x.operands[0]) * _largest_square(x.operands[1])
            case p.Broadcast() if _is_one_number(x):
                return sum_of_squares(x.operands[0])
            case p.Elementwise("negative"):
                return _largest_square(x.operands[0])
            case p.Elementwise("add"):
                return 2 * (_largest_square(x.operands[0]) + _largest_square(x.operands[1]))
    return sum_of_squares(x)


def _is_one_number(x: Node) -> bool:
    return isinstance(x.op, p.Broadcast) and not x.operands[0].rank


def _is_polynomial(x: Node) -> bool:
    functions = "add", "subtract", "multiply", "negative"
    return isinstance(x.op, p.Elementwise) and x.op.function in functions


def _parts(x: Node) -> set[Node]:
    """The smaller values that x is a polynomial of, or else x itself."""
    if isinstance(x.op, p.Broadcast):
        return {x.operands[0]}
    return set().union(*map(_parts, x.operands)) if _is_polynomial(x) else {x}


def _by_parts(x: Node) -> Tensor:
    """An upper bound of x² from its `_parts`."""
    if not _is_polynomial(x):
        return sum_of_squares(*_parts(x))
    first, *others = map(_by_parts, x.operands)
    if not others:
        return first
    return first * others[0] if x.op == p.Elementwise("multiply") else 2 * (first + others[0])


def _summands(x: Node) -> Node | None:
    """The node whose elements x adds up, each at most once."""
    match x.op:
        case p.Reduce("add"):
            return x.operands[0]
        case p.Scatter("add") if literal(x.operands[0]) == 0:
            return x.operands[2]
    return None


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
