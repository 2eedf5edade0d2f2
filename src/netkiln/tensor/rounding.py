"""The digits that float32 results of arithmetic on wide integers have lost.

The mean of int64 timestamps is a float32 tensor, yet `x - x.mean("C")` must not be off by 64. So a
trace remembers the float64 value behind such a result, and further arithmetic on it uses that.
"""

from __future__ import annotations

import math

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.simplify import literal
from netkiln.tensor.trace import once_per_trace


@once_per_trace
def _originals() -> dict[Node, Node | None]:
    return {}


def rounded(x: Node) -> Node:
    """A float64 node as float32, in a way that `unrounded` undoes."""
    node = build.cast(x, "float32")
    _originals()[node] = x
    return node


def is_rounded(x: Node) -> bool:
    return _original(x) is not None


def unrounded(x: Node) -> Node:
    """The float64 value behind x, or else x. It depends on x, so a gradient can be taken there."""
    original = _original(x)
    if original is None:
        return x
    wide = build.cast(x, "float64")
    is_finite = build.apply("less", build.apply("abs", wide), math.inf)
    lost = build.apply("where", is_finite, build.apply("subtract", original, wide), 0)
    return build.apply("add", wide, p.StopGradient()(lost))


def _original(x: Node) -> Node | None:
    """It is followed through changes of axes, reductions and the filling of masked places."""
    known = _originals()
    if known and x not in known and x.dtype == "float32":
        known[x] = None
        if isinstance(x.op, p.Broadcast | p.Reshape | p.Slice | p.Reduce):
            source = _original(x.operands[0])
            known[x] = source and x.op(source)
        elif x.op == p.FUNCTIONS["where"] and (fill := literal(x.operands[2])) is not None:
            source = _original(x.operands[1])
            known[x] = source and build.apply("where", x.operands[0], source, fill)
    return known.get(x)
