"""A bound on what a plugin gives and keeps, found by interval arithmetic on what it has traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import product

Interval: TypeAlias = tuple[float, float]
"""The least and the greatest value."""

ANY: Interval = (math.nan, math.nan)
"""It may be NaN, and so may all that is computed from it."""
COUNTS: Interval = (0, 2.0**63)
WIDENINGS = 16
"""A slot's interval grows at least tenfold in each, until the plugin keeps to it."""

_MONOTONIC: dict[str, Callable[..., Any]] = {
    **{x: getattr(np, x) for x in ("add", "subtract", "multiply", "divide", "power", "negative")},
    **{x: getattr(np, x) for x in ("maximum", "minimum", "sqrt", "tanh", "sign")},
    **{x: getattr(np, x) for x in ("exp", "expm1", "log", "log1p")},
    "relu": functools.partial(np.maximum, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
"""In each operand, so that their extremes lie at the corners."""


def largest_result(
    results: Collection[Node], given: Mapping[Node, Interval], slots: Mapping[Node, Node]
) -> float:
    """The largest magnitude of the results after any number of updates, or infinity if unknown.

    `slots` maps the old value of each to its new one, and `given` has where they start.
    """
    nodes, bounds = ordered([*results, *slots.values()], stop=given), dict(given)
    for _ in range(WIDENINGS):
        found = dict(bounds)
        with np.errstate(all="ignore"):
            for node in (x for x in nodes if x not in bounds):
                ends = np.array(_interval(node, *(found[x] for x in node.operands)), "float64")
                ends = ends.astype(node.dtype) if node.dtype in FLOATS else ends
                found[node] = tuple(ends.tolist()) if np.isfinite(ends).all() else ANY
        if any(found[x] is ANY for x in (*results, *slots.values())):
            break
        wider = {old: _widened(bounds[old], found[new]) for old, new in slots.items()}
        if wider.items() <= bounds.items():
            return max(abs(end) for x in results for end in found[x])
        bounds |= wider
    return math.inf


def _widened(old: Interval, new: Interval) -> Interval:
    top = float(np.finfo("float32").max)  # a sum stops there, as its terms round away
    low = old[0] if new[0] >= old[0] else min(0, max(10 * new[0], -top))
    high = old[1] if new[1] <= old[1] else max(0, min(10 * new[1], top))
    return low, high


def _interval(node: Node, *operands: Interval) -> Interval:
    match node.op:
        case p.Constant() as constant:
            return constant.value.min(), constant.value.max()
        case _ if node.dtype == "bool":
            return 0, 1
        case p.Parameter() | p.SizeOf() if node.dtype not in FLOATS:
            return COUNTS
        case _ if ANY in operands:
            return ANY
        case p.Broadcast() | p.Reshape() | p.Cast() | p.StopGradient():
            return operands[0]
        case p.Reduce(function):
            terms = product(node.operands[0].shape) if function == "add" else 1
            return _corners(np.multiply, *operands, (1, terms)) if isinstance(terms, int) else ANY
        case p.Elementwise("multiply") if node.operands[0] is node.operands[1]:
            return _corners(np.square, _magnitude(operands[0]))
        case p.Elementwise(function):
            return _elementwise(function, operands)
    return ANY


def _elementwise(function: str, operands: Sequence[Interval]) -> Interval:
    x, y = operands[0], operands[-1]
    if function == "where":
        return min(operands[1][0], y[0]), max(operands[1][1], y[1])
    if function == "abs":
        return _magnitude(x)
    has_pole = (function == "divide" and not _magnitude(y)[0]) or (
        function == "power" and x[0] <= 0
    )
    return (
        ANY if has_pole or function not in _MONOTONIC else _corners(_MONOTONIC[function], *operands)
    )


def _corners(function: Callable[..., Any], *operands: Interval) -> Interval:
    values = np.asarray(function(*np.ix_(*np.array(operands, "float64"))))
    return values.min(), values.max()


def _magnitude(x: Interval) -> Interval:
    return max(x[0], -x[1], 0), max(map(abs, x))
