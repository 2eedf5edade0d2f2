"""The mask of an imported model, whose own layers compute on padding as on any values.

The layers that a user adds see an ordinary mask. The model's own outputs keep the values that its
file gives at the padding.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from netkiln.data.padding import Role
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, ordered
from netkiln.tensor.core import Tensor
from netkiln.tensor.factors import Factor, Factors, new_factor
from netkiln.tensor.trace import once_per_trace


@dataclass
class _Notes:
    behind: dict[Node, Factors] = field(default_factory=dict)
    """The mask of the inputs that each value follows from. Its last factor is the marks."""
    factors: set[Node] = field(default_factory=set)
    whole: dict[Node, Factor] = field(default_factory=dict)
    """The results of imported layers, with the marks that hide nothing of them."""


@once_per_trace
def _notes() -> _Notes:
    return _Notes()


def note_imported_mask(inputs: Iterable[Tensor], is_step: Tensor, padding: Factors) -> None:
    """`padding` is the mask that the marks came with, as they do from a list of sequences."""
    factors = (*padding, new_factor(is_step.node, is_step.axes, role=Role.HOLES))
    _notes().behind |= {x.node: factors for x in inputs}
    _notes().factors |= {factor.node for factor in factors}


def with_imported_mask(y: Tensor) -> Tensor:
    """The result of an imported layer, masked if it has the axes of a mask that it follows from."""
    notes = _notes()
    if not notes.behind or y.dtype not in FLOATS:
        return y
    for node in ordered([y.node], stop=notes.behind):
        found = filter(None, map(notes.behind.get, node.operands))
        notes.behind.setdefault(node, next(found, ()))
    factors = notes.behind[y.node]
    if not factors or not factors[-1].extents.items() <= y.extents.items():
        return y
    notes.whole[y.node] = factors[-1]
    return Tensor(y.node, y.axes, factors)


def without_imported_mask(x: Tensor) -> Tensor:
    """x as an imported layer takes it."""
    kept = tuple(factor for factor in x.factors if factor.node not in _notes().factors)
    return x if kept == x.factors else Tensor(x.node, x.axes, kept)


def as_imported(y: Tensor) -> Tensor:
    """An output of a model, with its values at the marked padding if an imported layer gave it."""
    if (marks := _notes().whole.get(y.node)) is None:
        return y
    return Tensor(y.node, y.axes, tuple(x for x in y.factors if x.node is not marks.node))
