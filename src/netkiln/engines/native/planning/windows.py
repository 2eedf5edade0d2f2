"""Put windows into the forms that lower well."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, rewrite
from netkiln.ir.sizes import maximum


def with_plain_windows(roots: Sequence[Node], parameters: Sequence[Node]) -> Mapping[Node, Node]:
    """Maps each root to an equal node.

    Padded windows get a padded copy to slide over, so that inner loops test no bounds. A transposed
    convolution's product comes to stand right before its taps, so that it is never stored.
    """
    made: dict[tuple[Primitive, Node], Node] = {}

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        if isinstance(op, p.OverlapAdd):
            return op(_as_contraction(operands[0]))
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


def _as_contraction(x: Node) -> Node:
    match x.op, *(y.op for y in x.operands):
        case p.Broadcast(_, axes), p.Contract(left, right, result) if len(axes) == x.rank:
            moved = tuple(label for _, label in sorted(zip(axes, result)))
            return p.Contract(left, right, moved)(*x.operands[0].operands)
    return x
