"""Rewrites of the IR around sliding windows, before it is lowered.

Pooling 11 rows by 2 ignores the last one. Neither that row nor its gradient, which is zero, needs
computing, and trimming it reaches back through the layers before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, ordered, origin, rewrite
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Shape, Size, maximum


def trimmed(roots: Sequence[Node]) -> list[Node]:
    """Equal roots. Each node is computed on the leading box in which it is read and not zero."""
    nodes = ordered(roots)
    if not any(isinstance(node.op, p.Windows) for node in nodes):
        return list(roots)
    support: dict[Node, Shape] = {}
    for node in nodes:
        support[node] = _support(node, [support[x] for x in node.operands])

    demand = {x: x.shape for x in roots}
    plans: dict[Node, tuple[Primitive, list[Shape]]] = {}
    for node in reversed(nodes):
        box = tuple(map(_smaller, demand[node], support[node]))
        plans[node] = _on_box(node, box, support)
        for x, needed in zip(node.operands, plans[node][1]):
            demand[x] = tuple(map(_larger, needed, demand.get(x, needed)))

    made: dict[Node, Node] = {}
    fits: dict[tuple[Node, Shape], Node] = {}

    def fitted(x: Node, shape: Shape) -> Node:
        return fits.setdefault((x, shape), _resized(made[x], shape))

    for node in nodes:
        op, shapes = plans[node]
        with origin(node.origin):
            is_given = isinstance(op, p.Parameter)
            made[node] = node if is_given else op(*map(fitted, node.operands, shapes))
    return [fitted(x, x.shape) for x in roots]


def _smaller(a: Size, b: Size) -> Size:
    """Only fixed sizes are ever trimmed, so symbolic ones are equal."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else a


def _larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else a


def _covered(window: p.Window, positions: Size) -> Size:
    """The part of the axis that the first windows reach."""
    end = window._replace(positions=positions).reach - window.before
    return _smaller(window.length, max(end, 1)) if isinstance(end, int) else window.length


def _label_support(op: p.Contract, left: Shape, right: Shape) -> dict[int, Size]:
    extents = dict(zip(op.left, left))
    return extents | {k: _smaller(size, extents.get(k, size)) for k, size in zip(op.right, right)}


def _support(node: Node, operands: Sequence[Shape]) -> Shape:
    """The box outside which a value is zero."""
    match node.op:
        case p.Elementwise("where") if literal(node.operands[2]) == 0:
            return operands[1]
        case p.Elementwise("multiply"):
            return tuple(map(_smaller, *operands))
        case p.Broadcast(shape, axes):
            inner = dict(zip(axes, operands[0]))
            return tuple(inner.get(axis, size) for axis, size in enumerate(shape))
        case p.Contract() as op:
            return tuple(map(_label_support(op, *operands).__getitem__, op.result))
        case p.OverlapAdd(windows):
            box = operands[0][: node.rank]
            for window in windows:
                box = p.replaced(box, window.axis, _covered(window, box[window.axis]))
            return box
    return node.shape


def _on_box(node: Node, box: Shape, support: Mapping[Node, Shape]) -> tuple[Primitive, list[Shape]]:
    """The primitive that computes just this box of a node, and the boxes of its operands."""
    op = node.op
    x = node.operands[0] if node.operands else node
    match op:
        case p.Elementwise() | p.Cast():
            return op, [box] * len(node.operands)
        case p.Broadcast(_, axes):
            return p.Broadcast(box, axes), [tuple(box[axis] for axis in axes)]
        case p.Reduce(function, axes):
            whole, kept = support[x] if function == "add" else x.shape, iter(box)
            return op, [tuple(s if axis in axes else next(kept) for axis, s in enumerate(whole))]
        case p.Contract(left, right, result):
            extents = _label_support(op, *(support[y] for y in node.operands))
            extents |= zip(result, box)
            return op, [tuple(extents[label] for label in side) for side in (left, right)]
        case p.Windows(windows):
            shape, cut = box[: x.rank], []
            for w in windows:
                cut.append(w._replace(positions=box[w.axis], length=_covered(w, box[w.axis])))
                shape = p.replaced(shape, w.axis, cut[-1].length)
            return replace(op, windows=tuple(cut)), [shape]
        case p.OverlapAdd(windows):
            shape, cut = (*box, *x.shape[node.rank :]), []
            for w in windows:
                cut.append(w._replace(positions=support[x][w.axis], length=box[w.axis]))
                shape = p.replaced(shape, w.axis, cut[-1].positions)
            return p.OverlapAdd(tuple(cut)), [shape]
    return op, [y.shape for y in node.operands]


def _resized(x: Node, shape: Shape) -> Node:
    for axis, (have, want) in enumerate(zip(x.shape, shape)):
        if have != want:
            x = (p.Slice if _smaller(have, want) == want else p.Pad)(axis, 0, 1, want)(x)
    return x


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
        case p.Broadcast(_, axes), p.Contract(result=result) as op if len(axes) == x.rank:
            moved = tuple(label for _, label in sorted(zip(axes, result)))
            return replace(op, result=moved)(*x.operands[0].operands)
    return x
