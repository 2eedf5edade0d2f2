"""The column names of the frames that a step is called on, for the models inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from netkiln.data.frames import Names
from netkiln.data.padding import is_list
from netkiln.data.tables import by_name, names_in
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active

_KEY = "columns"


def with_names(value: Any) -> tuple[Any, Names]:
    """An argument and its column names. A list of frames gets the order of its first."""
    names = names_in(value, may_be_row=True)
    if names and is_list(value):
        value = by_name(value, lambda: names, "The argument", strict=False)
    return value, names


def noting(function: Callable[..., Any], columns: Sequence[Names]) -> Callable[..., Any]:
    """The function, for a trace in which the last axes of its arguments have these names."""

    def noted(*tensors: Tensor) -> Any:
        known = {x.node: names for x, names in zip(tensors, columns) if names}
        active("A step").remembered[_KEY] = known
        return function(*tensors)

    return noted if any(columns) else function


def names_of(x: Tensor) -> Names:
    """Those of the argument from which x was computed place by place, if it had any."""
    known: dict[Node, Names] = active("A model").remembered.get(_KEY, {})
    found, pending, seen = set[Names](), [x.node] if known else [], set[Node]()
    while pending:
        if (node := pending.pop()) in known:
            found.add(known[node])
        elif node not in seen and isinstance(node.op, p.Elementwise | p.Cast | p.StopGradient):
            seen.add(node)
            pending += node.operands
    return found.pop() if len(found) == 1 else ()
