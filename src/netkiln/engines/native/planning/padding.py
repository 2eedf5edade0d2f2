"""Give padded windows a padded copy to slide over, so that inner loops test no bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, rewrite
from netkiln.ir.sizes import maximum


def with_explicit_padding(roots: Sequence[Node], parameters: Sequence[Node]) -> Mapping[Node, Node]:
    """Maps each root to an equal node in whose graph every window lies inside its operand."""
    made: dict[tuple[Primitive, Node], Node] = {}

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        if not isinstance(op, p.Windows):
            return op(*operands)
        (x,), inside = operands, []
        for window in op.windows:
            if not _lies_inside(window):
                length = maximum(window.reach, window.before + window.length)
                pad = p.Pad(window.axis, window.before, 1, length, op.fill)
                x = made.setdefault((pad, x), pad(x))
                window = window._replace(length=length, before=0)
            inside.append(window)
        return p.Windows(tuple(inside))(x)

    return rewrite(roots, {x: x for x in parameters}, make)


def _lies_inside(window: p.Window) -> bool:
    span = (window.taps - 1) * window.dilation + 1
    spare = (window.length - span) // window.stride + 1 - window.positions
    return window.before == 0 and isinstance(spare, int) and spare >= 0
