"""Rearranging elementwise work on small windows, such as the gradient of max pooling.

In the IR the taps come last, and XLA would run its inner loop over those few, not the channels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from netkiln.engines.xla.windows import MAX_SLICED_TAPS
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, rewrite


def rearranged(node: Node) -> Node | None:
    """An equal node that is faster, if this one combines taps that elementwise work has made."""
    if not node.operands or not _is_elementwise(node.operands[0]):
        return None
    match node.op:
        case p.OverlapAdd(windows):
            return node.op(_interleaved(node.operands[0], windows))
        case p.Reduce(function, axes) if min(axes) == node.rank:
            return _tap_by_tap(function, node.operands[0], len(axes))
    return None


def _interleaved(terms: Node, windows: Sequence[p.Window]) -> Node:
    """The terms, computed with each axis of taps beside its positions, as the image has them."""
    beside = [*range(terms.rank - len(windows)), *(window.axis for window in windows)]
    order = sorted(range(terms.rank), key=beside.__getitem__)
    moved = _on_views(terms, lambda x: build.transpose(x, order))
    return p.Broadcast(terms.shape, tuple(order))(moved)


def _tap_by_tap(function: str, terms: Node, count: int) -> Node | None:
    slid = (x.op.windows for x in _sources(terms) if isinstance(x.op, p.Windows))
    sizes = next(([w.taps for w in windows] for windows in slid if len(windows) == count), None)
    if sizes is None or math.prod(sizes) > MAX_SLICED_TAPS:
        return None
    every_tap = itertools.product(*map(range, sizes))
    parts = [_on_views(terms, functools.partial(_at, taps)) for taps in every_tap]
    return functools.reduce(p.Elementwise(function), parts)


def _at(taps: Sequence[int], x: Node) -> Node:
    rank = x.rank - len(taps)
    for axis, tap in enumerate(taps, rank):
        x = p.Slice(axis, tap, 1, 1)(x)
    return build.reshape(x, x.shape[:rank])


def _on_views(x: Node, view: Callable[[Node], Node]) -> Node:
    """A view of x, taken before the elementwise work that gives it."""
    return rewrite([x], {source: view(source) for source in _sources(x)})[x]


def _sources(x: Node) -> list[Node]:
    """Where the elementwise work that gives x begins."""
    found, seen = [x], {x}
    for node in found:
        if _is_elementwise(node):
            fresh = [y for y in dict.fromkeys(node.operands) if y not in seen]
            seen.update(fresh)
            found += fresh
    return [node for node in found if not _is_elementwise(node)]


def _is_elementwise(x: Node) -> bool:
    return isinstance(x.op, p.Elementwise | p.Cast)
