"""Short ways to make nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Region, Type, dependents, ordered, rewrite
from netkiln.ir.sizes import Shape, Size, bounds, product, symbols_of


def parameter(shape: Shape, dtype: str) -> Node:
    return p.Parameter(Type(shape, dtype))()


def full(shape: Shape, value: float, dtype: str) -> Node:
    scalar = Node(_scalar(value, math.copysign(1, value), dtype), ())
    return Node(p.Broadcast(shape, ()), (scalar,)) if shape else scalar


@functools.lru_cache(1024, typed=True)
def _scalar(value: float, sign: float, dtype: str) -> p.Constant:
    """`sign` keeps -0.0 apart from 0.0 in the cache."""
    with np.errstate(over="ignore"):
        return p.Constant(np.array(value, dtype))


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def apply(function: str, *operands: Node | float) -> Node:
    """An elementwise function. Numbers take the type of the last node among the operands."""
    like = next(x for x in reversed(operands) if isinstance(x, Node))
    nodes = (x if isinstance(x, Node) else full(like.shape, x, like.dtype) for x in operands)
    return p.FUNCTIONS[function](*nodes)


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else p.Cast(dtype)(x)


def broadcast(x: Node, shape: Shape, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    return x if axes == tuple(range(len(shape))) else p.Broadcast(shape, axes)(x)


def transpose(x: Node, order: Sequence[int]) -> Node:
    """Axis i of the result is axis `order[i]` of x."""
    shape = tuple(x.shape[axis] for axis in order)
    return broadcast(x, shape, (order.index(axis) for axis in range(x.rank)))


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else p.Reshape(shape)(x)


def reduce(function: str, x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(sorted(axes))
    return p.Reduce(function, axes)(x) if axes else x


def scatter(
    function: str,
    base: Node,
    indices: Node,
    values: Node,
    batch: int = 0,
    valid: Node | None = None,
) -> Node:
    """A `Scatter` along the axis `batch`, by default of all the values."""
    valid = valid or full(indices.shape, True, "bool")
    return p.Scatter(function, batch, tuple(range(base.rank)))(base, indices, values, valid)


def scatter_add(values: Node, indices: Node, batch: int, size: Size) -> Node:
    """The transpose of `Gather`: add the values into zeros, along an axis of `size`."""
    shape = (*values.shape[:batch], size, *values.shape[indices.rank :])
    return scatter("add", full(shape, 0, values.dtype), indices, values, batch)


def index_dtype(size: Size) -> str:
    """int32, which is faster, if it numbers this many places whenever it numbers each axis."""
    limit = np.iinfo("int32").max
    _, most = bounds(size, dict.fromkeys(symbols_of(size), (1, limit)))
    return "int32" if most <= limit else "int64"


def flat_positions(shape: Shape, axes: Sequence[int], dtype: str) -> Node:
    """Each element's row-major number among those that differ from it only along `axes`."""
    sizes = tuple(shape[axis] for axis in axes)
    return broadcast(reshape(p.Iota(product(sizes), dtype)(), sizes), shape, axes)


def first_match(x: Node, wanted: Node, axes: Sequence[int], dtype: str) -> Node:
    """The first flat position along `axes` where x is `wanted` (which lacks them), or is NaN."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    hit = apply("equal", x, broadcast(wanted, x.shape, kept))
    hit = apply("or", hit, apply("not_equal", x, x))
    positions = flat_positions(x.shape, axes, dtype)
    return reduce("minimum", apply("where", hit, positions, p.identity("minimum", dtype)), axes)


def close_over(
    parameters: Sequence[Node], results: Sequence[Node], since: int = 0, *, hoists: bool = True
) -> tuple[Region, list[Node]]:
    """A region, and the outer values that it needs, which become its last parameters.

    Whatever does not depend on `parameters` stays outside, so loop invariants are computed once,
    unless `hoists` is false: the region may never run, and keeps all that was made from `since` on.
    Views and literals are copied in instead: they cost nothing, and keep the outer values small.
    Floats from before the serial `since` are not, as a gradient may be taken at them.
    """
    nodes = ordered(results, stop=parameters)
    inside = dependents(nodes, parameters)
    if not hoists:
        inside.update(x for x in nodes if x.serial >= since and not isinstance(x.op, p.Parameter))
    needed = {*results, *(x for node in nodes if node in inside for x in node.operands)}
    outer = []
    for node in reversed(nodes):
        if node in inside or node not in needed:
            continue
        is_free = isinstance(node.op, p.Broadcast | p.Constant | p.Iota | p.SizeOf)
        if is_free and (node.serial >= since or node.dtype not in FLOATS):
            needed.update(node.operands)
        else:
            outer.append(node)
    outer.reverse()
    inner = {x: parameter(x.shape, x.dtype) for x in (*parameters, *outer)}
    copies = rewrite(results, inner)
    return Region(tuple(inner.values()), tuple(copies[x] for x in results)), outer
