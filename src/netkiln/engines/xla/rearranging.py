"""Equal nodes for reductions of elementwise work that XLA would run badly as they stand."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from netkiln.engines.xla.windows import MAX_SLICED_TAPS
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, rewrite
from netkiln.ir.sizes import Size, product

LARGE_TERMS = 2**18
MIN_REPEATS = 8


def along_channels(node: Node) -> Node | None:
    """For work on small windows, such as the gradient of max pooling.

    In the IR the taps come last, and XLA would run its inner loop over those few.
    """
    if not node.operands or not _is_elementwise(node.operands[0]):
        return None
    match node.op:
        case p.OverlapAdd(windows):
            return node.op(_interleaved(node.operands[0], windows))
        case p.Reduce(function, axes) if min(axes) == node.rank:
            return _tap_by_tap(function, node.operands[0], len(axes))
    return None


def as_loop(node: Node, size: Callable[[Size], int]) -> Node | None:
    """For terms that far outnumber what they are made from, as in pairwise distances.

    XLA's CPU backend would store them all, and so it gets one slice of them at a time.
    """
    if not isinstance(node.op, p.Reduce) or not _is_elementwise(terms := node.operands[0]):
        return None
    count, sources = size(product(terms.shape)), _sources(terms)
    views = {x: x.op.axes for x in sources if isinstance(x.op, p.Broadcast)}
    if count < LARGE_TERMS or len(views) < len(sources):
        return None
    if any(MIN_REPEATS * size(product(x.operands[0].shape)) > count for x in views):
        return None
    along = max(node.op.axes, key=lambda axis: size(terms.shape[axis]))
    kept = [axis for axis in range(terms.rank) if axis != along]
    shape, slices, sequences = tuple(terms.shape[axis] for axis in kept), {}, {}
    for view, axes in views.items():
        (x,) = view.operands
        if along in axes:
            whole = build.transpose(x, sorted(range(x.rank), key=lambda i: axes[i] != along))
            x = build.parameter(whole.shape[1:], x.dtype)
            sequences[x] = whole
        slices[view] = build.broadcast(x, shape, (kept.index(a) for a in axes if a != along))
    function, total = node.op.function, build.parameter(*node.type)
    others = [kept.index(axis) for axis in node.op.axes if axis != along]
    part = build.reduce(function, rewrite([terms], slices)[terms], others)
    body, shared = build.close_over([total, *sequences], [build.apply(function, total, part)])
    start = build.full(node.shape, p.identity(function, node.dtype), node.dtype)
    loop = p.Scan(body, terms.shape[along], 1, len(sequences))
    return loop.results(start, *sequences.values(), *shared)[0]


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
