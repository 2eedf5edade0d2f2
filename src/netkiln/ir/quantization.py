"""Weights in int8, and products with them, as formulas that every engine runs alike.

A weight is `levels * scale`, with one scale for each channel. What it is multiplied by is rounded
on the fly to 128 levels between its least and its greatest value. With seven bits it is both a
signed and an unsigned byte, and no sum of two products overflows 16 bits, so each CPU's
instruction for bytes gives the exact result.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.build import apply
from netkiln.ir.graph import Array, Node, ordered
from netkiln.ir.sizes import Size, maximum, product

Viewed: TypeAlias = tuple[Node, list[Node]]
"""What a node is a view of, and the views that lead from there to it."""

TOP = 127
"""The highest level, of weights and of what they are multiplied by."""
MAX_TERMS = 2**31 // TOP**2
"""A longer sum could overflow int32."""
MIN_RAW_TERMS = 32
"""A product of fewer of a model's own inputs keeps its floats: they may differ widely in size."""


@dataclass(frozen=True)
class ByteContract(p.Contract):
    """A `Contract` of int32 whose left values lie in 0..127, and whose right ones fit int8."""


def to_levels(weight: Array, axis: int) -> tuple[Array, Array]:
    """A weight in int8, and the scale of each place along an axis, which broadcasts against it."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    with np.errstate(all="ignore"):
        scale = np.abs(weight).max(others, keepdims=True) / TOP
        levels = np.nan_to_num(np.rint(weight / scale)).clip(-TOP, TOP)
    return levels.astype("int8"), scale


def from_levels(levels: Node, scale: Node) -> Node:
    """The weight as floats, in the form in which `contract` knows it."""
    axes = [axis for axis, size in enumerate(scale.shape) if size != 1]
    short = build.reshape(scale, tuple(scale.shape[axis] for axis in axes))
    return apply(
        "multiply", p.Cast(scale.dtype)(levels), p.Broadcast(levels.shape, (*axes,))(short)
    )


def is_quantized(x: Node) -> bool:
    """Whether it is a result of `from_levels`."""
    if x.op != p.FUNCTIONS["multiply"]:
        return False
    return is_levels(x.operands[0]) and isinstance(x.operands[1].op, p.Broadcast)


def is_levels(x: Node) -> bool:
    return isinstance(x.op, p.Cast) and x.operands[0].dtype == "int8"


def contract(op: p.Contract, left: Node, right: Node) -> Node:
    """The product, in integers if one side is a weight in int8. Its gradient is that of floats."""
    exact = op(left, right)
    for own, x, weight in ((op, left, right), (_swapped(op), right, left)):
        root, views = _viewed(weight)
        if not is_quantized(root):
            continue
        (levels,), scale = root.operands[0].operands, root.operands[1]
        assert isinstance(scale.op, p.Broadcast)
        sizes = own.sizes(x, weight)
        terms = product(size for label, size in sizes.items() if label not in own.result)
        columns = product(size for label, size in sizes.items() if label not in own.left)
        fits = isinstance(terms, int) and 1 < terms <= MAX_TERMS and columns != 1
        if fits and _followed(scale.op.axes, views).isdisjoint(_summed(own.right, own)):
            levels = build.cast(levels, "int32")
            for view in views:
                levels, scale = view.op(levels), view.op(scale)
            return p.StopGradient()(_in_integers(own, x, levels, scale), exact)
    return exact


def channel_axes(roots: Sequence[Node], weights: Collection[Node]) -> dict[Node, int]:
    """The weights that products and look-ups read, each with the axis that gets the scales."""
    found: dict[Node, int] = {}
    for weight, axis in _uses(roots, {x: (x, []) for x in weights if x.rank > 1}, set()):
        found.setdefault(weight, axis)
    return found


def _uses(
    roots: Sequence[Node], weights: Mapping[Node, Viewed], mixed: set[Node]
) -> Iterator[tuple[Node, int]]:
    """`weights` has the parameters that are views of one. `mixed` gains what follows from any."""

    def weight_in(x: Node) -> Viewed | None:
        root, views = _viewed(x)
        return (weights[root][0], weights[root][1] + views) if root in weights else None

    for node in ordered(roots):
        if node in weights or not mixed.isdisjoint(node.operands):
            mixed.add(node)
        match node.op:
            case p.Contract() as op:
                for own, (x, y) in ((op, node.operands), (_swapped(op), node.operands[::-1])):
                    summed = _summed(own.right, own)
                    terms = product(y.shape[axis] for axis in summed)
                    is_raw = x not in mixed and isinstance(terms, int) and terms < MIN_RAW_TERMS
                    if (found := weight_in(y)) and not is_raw:
                        root, views = found
                        axes = sorted(range(root.rank), key=lambda a: (root.shape[a] == 1, -a))
                        yield from (
                            (root, a) for a in axes if not _followed([a], views) & {*summed}
                        )
            case p.Gather(0) if (found := weight_in(node.operands[0])) and not found[1]:
                yield found[0], 0
            case p.MultiResult(body=body):
                pairs = list(zip(body.parameters, node.operands))
                inner = {a: found for a, b in pairs if a.type == b.type and (found := weight_in(b))}
                mixed.update(a for a, b in pairs if b in mixed)
                mixed.update(body.parameters[: getattr(node.op, "carries", 0)])
                yield from _uses(body.results, inner, mixed)


def _swapped(op: p.Contract) -> p.Contract:
    return p.Contract(op.right, op.left, op.result)


def _summed(labels: Sequence[int], op: p.Contract) -> list[int]:
    return [axis for axis, label in enumerate(labels) if label not in op.result]


def _viewed(x: Node) -> Viewed:
    views: list[Node] = []
    while isinstance(x.op, p.Broadcast | p.Reshape | p.Slice):
        views.insert(0, x)
        (x,) = x.operands
    return x, views


def _followed(axes: Collection[int], views: Sequence[Node]) -> set[int]:
    """The axes of the last view along which one moves along these axes of the first's operand."""
    found = set(axes)
    for view in views:
        old, new = view.operands[0].shape, view.shape
        if isinstance(view.op, p.Broadcast):
            found = {view.op.axes[axis] for axis in found}
        elif isinstance(view.op, p.Reshape):
            found = {b for b in range(len(new)) for a in found if _overlap(old, a, new, b)}
    return found


def _overlap(old: Sequence[Size], a: int, new: Sequence[Size], b: int) -> bool:
    """Whether a step along axis b of a reshaped array can be one along its old axis a."""
    sizes = [product(x[start:]) for x, at in ((old, a), (new, b)) for start in (at, at + 1)]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) < len(sizes):
        return True
    whole, step, new_whole, new_step = known
    return 1 not in (old[a], new[b]) and new_step % whole != 0 and step % new_whole != 0


def _in_integers(op: p.Contract, x: Node, levels: Node, scale: Node) -> Node:
    """With x = step * (rounded - zero), the product is step * scale * (sums - zero * totals)."""
    summed, shape = _summed(op.left, op), op(x, scale).shape
    source, views = x, list[Node]()
    while isinstance(source.op, p.Broadcast) and len(source.op.axes) == x.rank:
        views.insert(0, source)
        (source,) = source.operands
    labels = [op.left[_followed([axis], views).pop()] for axis in range(x.rank)]
    sliding = source.op if isinstance(source.op, p.Windows) and _is_image(source.op) else None
    if sliding:  # windows overlap, so each pixel is rounded once, by the range of its whole image
        (source,) = source.operands
        space = {window.axis for window in sliding.windows}
        summed = [a for a in range(source.rank) if a in space or labels[a] not in op.result]
    else:
        source, labels = x, list(op.left)
    kept = [axis for axis in range(source.rank) if axis not in summed]
    step, zero = _range(source, summed)
    if sliding:
        source, sliding = _padded(source, sliding)

    scaled = apply(
        "multiply", source, build.broadcast(apply("divide", 1, step), source.shape, kept)
    )
    shift = build.broadcast(apply("add", zero, 0.5), source.shape, kept) if zero else 0.5
    rounded = build.cast(apply("add", scaled, shift), "int32")
    rounded = apply("minimum", apply("maximum", rounded, 0), TOP)
    if sliding:
        rounded = sliding(rounded)
        for view in views:
            rounded = view.op(rounded)

    def by_row(y: Node) -> Node:
        return build.broadcast(y, shape, (op.result.index(labels[axis]) for axis in kept))

    def by_column(y: Node) -> Node:
        return build.broadcast(y, shape, (op.result.index(a) for a in op.right if a in op.result))

    sums, terms = ByteContract(op.left, op.right, op.result)(rounded, levels), _summed(op.right, op)
    if zero:
        totals = by_column(build.reduce("add", levels, terms))
        sums = apply("subtract", sums, apply("multiply", by_row(build.cast(zero, "int32")), totals))
    for axis in reversed(terms):
        scale = p.Slice(axis, 0, 1, 1)(scale)
        scale = build.reshape(scale, scale.shape[:axis] + scale.shape[axis + 1 :])
    unscaled = apply("multiply", build.cast(sums, x.dtype), by_column(scale))
    return apply("multiply", unscaled, by_row(step))


def _is_image(sliding: p.Windows) -> bool:
    """Each window of a sequence gets its own range, so that no step depends on those outside it."""
    windows = sliding.windows
    is_fixed = all(isinstance(window.length, int) for window in windows)
    return is_fixed and sliding.fill == 0 and len({x.axis for x in windows}) == len(windows) > 1


def _padded(x: Node, sliding: p.Windows) -> tuple[Node, p.Windows]:
    """Zeros are put in before the rounding, which gives them their level."""
    inside = []
    for window in sliding.windows:
        length = maximum(window.reach, window.before + window.length)
        x = p.Pad(window.axis, window.before, 1, length)(x)
        inside.append(window._replace(length=length, before=0))
    return x, p.Windows(tuple(inside))


def _range(x: Node, axes: Sequence[int]) -> tuple[Node, Node | None]:
    """The distance between two levels, and the level of zero unless that is surely the first.

    The range takes in zero, so padding changes nothing. NaN or infinity in x makes it so too.
    """
    least = 4 * float(np.finfo(x.dtype).tiny)  # whose inverse is finite
    high = apply("maximum", build.reduce("maximum", x, axes), 0)
    if _is_never_negative(x):
        return apply("maximum", apply("multiply", high, 1 / TOP), least), None
    low = apply("negative", apply("minimum", build.reduce("minimum", x, axes), 0))
    step = apply("add", apply("multiply", high, 1 / TOP), apply("multiply", low, 1 / TOP))
    step = apply("maximum", step, least)
    return step, apply("round", apply("divide", low, step))


def _is_never_negative(x: Node) -> bool:
    match x.op:
        case p.Elementwise("relu"):
            return True
        case p.Broadcast() | p.Reshape() | p.Reduce():
            return _is_never_negative(x.operands[0])
        case p.Windows(windows, fill):
            spare = [x.length - x.reach if x.before == 0 else -1 for x in windows]
            is_inside = all(isinstance(size, int) and size >= 0 for size in spare)
            return (is_inside or fill >= 0) and _is_never_negative(x.operands[0])
    return False
