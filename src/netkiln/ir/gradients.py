"""The gradient rule of each primitive that has one result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.along import Cumsum
from netkiln.ir.build import apply
from netkiln.ir.graph import Node, Primitive
from netkiln.ir.sizes import product, total

Rule: TypeAlias = Callable[[Any, Node, Node, int], Node | None]
"""(primitive, its node, the node's cotangent, an operand's index) -> that operand's cotangent."""


def _times(first: Node | float, *others: Node | float) -> Node:
    for other in others:
        first = apply("multiply", first, other)
    assert isinstance(first, Node)
    return first


def _where_less(a: Node | float, b: Node, g: Node) -> Node:
    return apply("where", apply("less", a, b), g, 0)


def _larger_share(g: Node, smaller: Node, larger: Node) -> Node:
    """All of g where the order holds, and half at a tie."""
    tie = apply("equal", smaller, larger)
    return apply("where", tie, _times(g, 0.5), _where_less(smaller, larger, g))


def _power_base(g: Node, y: Node, a: Node, b: Node) -> Node:
    slope = _times(b, apply("power", a, apply("subtract", b, 1)))
    return _times(g, apply("where", apply("equal", b, 0), 0, slope))


def _power_exponent(g: Node, y: Node, a: Node, b: Node) -> Node:
    return _times(g, y, apply("log", apply("where", apply("equal", a, 0), 1, a)))


def _fmod_divisor(g: Node, y: Node, a: Node, b: Node) -> Node:
    return _times(g, apply("round", apply("divide", apply("subtract", y, a), b)))


def _abs(g: Node, y: Node, x: Node) -> Node:
    """Twice a sign is one instruction on x86, and halving g stays out of the inner loop."""
    return _times(g, 0.5, apply("twice_sign", x))


def _root(g: Node, y: Node, x: Node) -> Node:
    """Two comparisons, since one that is used twice would be kept from the forward pass."""
    slope = apply("divide", _times(g, 0.5), apply("where", apply("not_equal", y, 0), y, 1))
    return apply("where", apply("equal", y, 0), 0, slope)


def _erf(g: Node, y: Node, x: Node) -> Node:
    return _times(g, 2 / math.sqrt(math.pi), apply("exp", apply("negative", _times(x, x))))


# One function of (cotangent, result, *operands) for each operand. Rules prefer the result to the
# operands, since the next layer keeps the result anyway.
PARTIALS: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: apply("negative", g)),
    "multiply": (lambda g, y, a, b: _times(g, b), lambda g, y, a, b: _times(g, a)),
    "divide": (
        lambda g, y, a, b: apply("divide", g, b),
        lambda g, y, a, b: apply("negative", _times(apply("divide", g, b), y)),
    ),
    "power": (_power_base, _power_exponent),
    "fmod": (lambda g, y, a, b: g, _fmod_divisor),
    "maximum": (
        lambda g, y, a, b: _larger_share(g, b, a),
        lambda g, y, a, b: _larger_share(g, a, b),
    ),
    "minimum": (
        lambda g, y, a, b: _larger_share(g, a, b),
        lambda g, y, a, b: _larger_share(g, b, a),
    ),
    "where": (
        None,
        lambda g, y, c, a, b: apply("where", c, g, 0),
        lambda g, y, c, a, b: apply("where", c, 0, g),
    ),
    "negative": (lambda g, y, x: apply("negative", g),),
    "abs": (_abs,),
    "relu": (lambda g, y, x: _where_less(0, y, g),),
    "sqrt": (lambda g, y, x: apply("divide", _times(g, 0.5), y),),
    "root": (_root,),
    "exp": (lambda g, y, x: _times(g, y),),
    "expm1": (lambda g, y, x: _times(g, apply("add", y, 1)),),
    "log": (lambda g, y, x: apply("divide", g, x),),
    "log1p": (lambda g, y, x: apply("divide", g, apply("add", x, 1)),),
    "tanh": (lambda g, y, x: _times(g, apply("subtract", 1, _times(y, y))),),
    "sigmoid": (lambda g, y, x: _times(g, y, apply("subtract", 1, y)),),
    "erf": (_erf,),
    "sin": (lambda g, y, x: _times(g, apply("cos", x)),),
    "cos": (lambda g, y, x: apply("negative", _times(g, apply("sin", x))),),
    "sign": (None,),
    "twice_sign": (None,),
    "floor": (None,),
    "round": (None,),
}


def _elementwise(op: p.Elementwise, node: Node, g: Node, index: int) -> Node | None:
    if op.function == "multiply" and node.operands[0] is node.operands[1]:
        # Doubling g first keeps the doubling out of a distance's inner loop.
        return _times(g, 2, node.operands[0]) if index == 0 else None
    partial = PARTIALS[op.function][index]
    return None if partial is None else partial(g, node, *node.operands)


def _broadcast(op: p.Broadcast, node: Node, g: Node, index: int) -> Node:
    summed = build.reduce("add", g, (axis for axis in range(g.rank) if axis not in op.axes))
    return build.transpose(summed, [sorted(op.axes).index(axis) for axis in op.axes])


def _slice(op: p.Slice, node: Node, g: Node, index: int) -> Node:
    return p.Pad(op.axis, op.start, op.step, node.operands[0].shape[op.axis])(g)


def _pad(op: p.Pad, node: Node, g: Node, index: int) -> Node:
    return p.Slice(op.axis, op.start, op.step, node.operands[0].shape[op.axis])(g)


def _concat(op: p.Concat, node: Node, g: Node, index: int) -> Node:
    sizes = [x.shape[op.axis] for x in node.operands]
    return p.Slice(op.axis, total(sizes[:index]), 1, sizes[index])(g)


def _reduce(op: p.Reduce, node: Node, g: Node, index: int) -> Node:
    (x,) = node.operands
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    spread = build.broadcast(g, x.shape, kept)
    if op.function == "add":
        return spread
    dtype = build.index_dtype(product(x.shape[axis] for axis in op.axes))
    winner = build.broadcast(build.first_match(x, node, op.axes, dtype), x.shape, kept)
    has_won = apply("equal", build.flat_positions(x.shape, op.axes, dtype), winner)
    return apply("where", has_won, spread, 0)


def _contract(op: p.Contract, node: Node, g: Node, index: int) -> Node:
    left, right = node.operands
    if index == 0:
        return p.Contract(op.result, op.right, op.left)(g, right)
    return p.Contract(op.left, op.result, op.right)(left, g)


def _gather(op: p.Gather, node: Node, g: Node, index: int) -> Node:
    x, indices = node.operands
    return build.scatter_add(g, indices, op.batch, x.shape[op.batch])


def _scatter(op: p.Scatter, node: Node, g: Node, index: int) -> Node:
    """Unless values are added, the one that stays gets all: the last set, or the first extreme."""
    base, indices, values, valid = node.operands
    own, leading = range(op.batch, indices.rank), range(indices.rank)
    dtype = build.index_dtype(product(indices.shape[op.batch :]))

    def gathered(x: Node) -> Node:
        return p.Gather(op.batch)(build.transpose(x, op.order), indices)

    def matches(x: Node, wanted: Node) -> Node:
        return apply("or", apply("equal", x, wanted), apply("not_equal", x, x))

    if op.function in ("maximum", "minimum"):
        never = p.identity("minimum", dtype)
        start = apply("where", matches(base, node), -1, build.full(base.shape, never, dtype))
        if index == 0:
            return _where_less(start, build.zeros_like(start), g)
        numbers = build.flat_positions(values.shape, own, dtype)
        hits = apply("where", matches(values, gathered(node)), numbers, never)
        first = replace(op, function="minimum")(start, indices, hits, valid)
        g = apply("where", apply("equal", gathered(first), numbers), gathered(g), 0)
    elif index == 0:
        return g if op.function == "add" else op(g, indices, build.zeros_like(values), valid)
    else:
        g = gathered(g)
    if op.function == "set" and own:
        numbers = build.flat_positions(indices.shape, own, dtype)
        none = build.full(tuple(base.shape[axis] for axis in op.order[: op.batch + 1]), -1, dtype)
        last = build.scatter("maximum", none, indices, numbers, op.batch, valid)
        valid = apply("equal", p.Gather(op.batch)(last, indices), numbers)
    return apply("where", build.broadcast(valid, g.shape, leading), g, 0)


RULES: dict[type[Primitive], Rule] = {
    p.Elementwise: _elementwise,
    p.Cast: lambda op, node, g, index: build.cast(g, node.operands[0].dtype),
    p.Broadcast: _broadcast,
    p.Reshape: lambda op, node, g, index: build.reshape(g, node.operands[0].shape),
    p.Slice: _slice,
    p.Pad: _pad,
    p.Concat: _concat,
    p.Windows: lambda op, node, g, index: p.OverlapAdd(op.windows)(g),
    p.OverlapAdd: lambda op, node, g, index: p.Windows(op.windows)(g),
    p.Reduce: _reduce,
    p.Contract: _contract,
    Cumsum: lambda op, node, g, index: Cumsum(op.axis, not op.reverse)(g),
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.StopGradient: lambda op, node, g, index: g if index == 1 else None,
    p.Barrier: lambda op, node, g, index: g if index == 0 else None,
}
