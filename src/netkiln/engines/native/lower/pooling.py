"""The gradient of max pooling is zero but for one winner in each window. Its readers skip the rest.

A ReLU before the pooling masks the pooled gradient instead, a bias sums that, and a kernel's
gradient multiplies it with the patch under each winner.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from netkiln.engines.native import tuning
from netkiln.engines.native.lower.storage import Merge, laid_out
from netkiln.engines.native.lower.words import Rounded
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, ordered, rewrite
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import product


class _Routed(NamedTuple):
    """`values`, each at the place of the tap of `source` that gave `pooled`."""

    windows: tuple[p.Window, ...]
    values: Node
    winners: Node
    source: Node
    pooled: Node


def without_pooled_zeros(roots: Sequence[Node], given: Sequence[Node]) -> list[Node]:
    """Equal roots, up to rounding. The windows have no padding by now."""

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        routed = [_as_routed(x) for x in operands]
        match op, routed:
            case Rounded(), _:  # its instructions gain more, and take no looked-up operand
                pass
            case p.Elementwise("where"), [_, _Routed() as found, _]:
                return _masked(found, *operands) or op(*operands)
            case p.Reduce("add", axes), [_Routed() as found] if _sums_windows(found, axes):
                return op(found.values)
            case p.Contract(left, right, result), [_, _Routed() as found]:
                return _at_winners(found, operands[0], left, right, result) or op(*operands)
            case p.Contract(left, right, result), [_Routed() as found, _]:
                return _at_winners(found, operands[1], right, left, result) or op(*operands)
        return op(*operands)

    if not any(map(_as_routed, ordered(roots))):
        return list(roots)
    made = rewrite(roots, dict(zip(given, given)), make)
    return [made[x] for x in roots]


def _as_routed(node: Node) -> _Routed | None:
    """Recognizes just what the gradient rule of `Reduce` makes."""
    if not isinstance(node.op, p.OverlapAdd) or node.dtype not in FLOATS:
        return None
    kept, taps = tuple(range(node.rank)), tuple(range(node.rank, node.operands[0].rank))
    try:
        has_won, spread, zero = _operands(node.operands[0], p.FUNCTIONS["where"])
        numbers, winner = _operands(has_won, p.FUNCTIONS["equal"])
        (winners,) = _operands(winner, p.Broadcast(winner.shape, kept))
        (hits,) = _operands(winners, p.Reduce("minimum", taps))
        is_hit, same_numbers, never = _operands(hits, p.FUNCTIONS["where"])
        is_equal, is_nan = _operands(is_hit, p.FUNCTIONS["or"])
        windows, wanted = _operands(is_equal, p.FUNCTIONS["equal"])
        (source,) = _operands(windows, p.Windows(node.op.windows))
        (pooled,) = _operands(wanted, p.Broadcast(wanted.shape, kept))
        (counted,) = _operands(numbers, p.Broadcast(numbers.shape, taps))
    except LookupError:
        return None
    counter = counted.operands[0] if isinstance(counted.op, p.Reshape) else counted
    is_as_made = (
        (pooled.op, pooled.operands) == (p.Reduce("maximum", taps), (windows,))
        and (is_nan.op, is_nan.operands) == (p.FUNCTIONS["not_equal"], (windows, windows))
        and (same_numbers, type(counter.op)) == (numbers, p.Iota)
        and (literal(zero), literal(never)) == (0, p.identity("minimum", never.dtype))
    )
    if not (is_as_made and isinstance(spread.op, p.Broadcast) and {*spread.op.axes} <= {*kept}):
        return None
    values = build.broadcast(spread.operands[0], pooled.shape, spread.op.axes)
    return _Routed(node.op.windows, values, winners, source, pooled)


def _operands(node: Node, op: Primitive) -> tuple[Node, ...]:
    if node.op != op:
        raise LookupError
    return node.operands


def _masked(routed: _Routed, holds: Node, node: Node, otherwise: Node) -> Node | None:
    """Where a tap has won, the source is the pooled value."""
    if holds.op != p.FUNCTIONS["less"] or holds.operands[1] is not routed.source:
        return None
    if literal(holds.operands[0]) != 0 or literal(otherwise) != 0:
        return None
    values = build.apply("where", build.apply("less", 0, routed.pooled), routed.values, 0)
    has_won, _, zero = node.operands[0].operands
    spread = build.broadcast(values, zero.shape, range(values.rank))
    return node.op(build.apply("where", has_won, spread, zero))


def _sums_windows(routed: _Routed, axes: Sequence[int]) -> bool:
    return all(window.axis in axes for window in routed.windows)


def _at_winners(
    routed: _Routed, other: Node, theirs: Sequence[int], ours: Sequence[int], result: Sequence[int]
) -> Node | None:
    """A contraction that sums over all places, as one over the winners."""
    summed = [axis for axis, label in enumerate(ours) if label not in result]
    own = [label for label in result if label not in ours]
    extents = dict(zip(theirs, other.shape)) | dict(zip(ours, routed.values.shape))
    patch = product(extents[label] for label in own)
    if not (isinstance(patch, int) and _sums_windows(routed, summed)):
        return None
    spared = math.prod(window.stride for window in routed.windows)
    count = math.prod(window.taps for window in routed.windows)
    gathers = patch * spared >= tuning.MIN_GATHERED_TERMS and spared >= tuning.WORTH_GATHERING
    selects = patch <= tuning.MAX_SELECTED_PATCH and count <= min(spared, tuning.MAX_UNROLLED_TAPS)
    if not (gathers or selects):
        return None
    windows = tuple(w._replace(axis=theirs.index(ours[w.axis])) for w in routed.windows)
    taps, rank = tuple(w.taps for w in windows), len(ours)
    front, rest = routed.values.shape, tuple(extents[label] for label in own)
    labels = [*ours, *[None] * len(taps), *own]
    axes = *map(labels.index, theirs), *range(rank, rank + len(taps))
    choices = build.broadcast(p.Windows(windows)(other), (*front, *taps, *rest), axes)
    merged = Merge((*front, count, *rest))(choices)
    patches = (_selected if selects else p.Gather(rank))(merged, routed.winners)
    values = build.broadcast(routed.values, patches.shape, range(rank))
    total = laid_out(build.reduce("add", build.apply("multiply", values, patches), summed))
    made = [label for label in ours if label in result] + own
    return build.transpose(total, [made.index(label) for label in result])


def _selected(choices: Node, indices: Node) -> Node:
    """As `Gather`, from so few choices that vectors can run along the indices."""
    axis, count = indices.rank, choices.shape[indices.rank]
    assert isinstance(count, int)
    shape = (*indices.shape, *choices.shape[axis + 1 :])
    wanted = build.broadcast(indices, shape, range(axis))
    chosen, *others = (Merge(shape)(p.Slice(axis, n, 1, 1)(choices)) for n in range(count))
    for number, other in enumerate(others, 1):
        chosen = build.apply("where", build.apply("equal", wanted, number), other, chosen)
    return chosen
