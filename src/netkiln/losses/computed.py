"""What the way that a tensor was computed says about its values."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node
from netkiln.ir.simplify import literal
from netkiln.tensor.core import Tensor

_MOVES = p.Broadcast, p.Reshape, p.Slice, p.Gather, p.Pad, p.Windows, p.StopGradient, p.Cast
_DEPTH = 100
"""How many operations may lie between a sigmoid or softmax and the output."""


def made_by(x: Tensor) -> str | None:
    """Which of "sigmoid", "softmax", "log_sigmoid", "log_softmax" and "distance" it is, if any.

    Probabilities stay such through views, choices, masks, dropout, pools, means and mixtures,
    whichever layer or function wrote those.
    """
    node = viewed(x.node)
    if source := _probability(x.node):
        return source
    if _is(node, "log") and (source := _probability(node.operands[0])):
        return f"log_{source}"
    if _is(node, "subtract") and _is(total := viewed(node.operands[1]), "log"):
        return "log_softmax" if _exponent_of_sum(total.operands[0]) else None
    return "distance" if _is_distance(node) else None


def viewed(node: Node) -> Node:
    """The node behind views, casts, choices of steps, masking and blocks."""
    while True:
        if isinstance(node.op, _MOVES):
            node = node.operands[0]
        elif isinstance(node.op, p.Result):
            node = _inner(node.operands[0], node.op.index)
        elif _is(node, "where") and len(kept := _varying(*node.operands[1:])) == 1:
            node = kept[0]
        else:
            return node


class _Share(NamedTuple):
    """Values from 0 to `most`, or sums of an unknown number of such."""

    source: str
    most: float = 1
    is_sum: bool = False
    is_weighted: bool = False
    """Whether a softmax weighs them, so that their sum is a mean."""


def _probability(root: Node) -> str | None:
    @functools.cache
    def share(node: Node, depth: int) -> _Share | None:
        if depth > _DEPTH:
            return None
        if _is(node, "sigmoid") or _is_softmax(node):
            return _Share("sigmoid" if _is(node, "sigmoid") else "softmax")
        parts: list[_Share] = []
        for x in _sources(node):
            if (part := share(x, depth + 1)) is None:
                return None
            parts.append(part)
        return _combined(node, parts) if parts else None

    found = share(root, 0)
    return found.source if found and not found.is_sum and 0 < found.most < 1.001 else None


def _sources(node: Node) -> list[Node]:
    """The operands that must hold probabilities if the node is to."""
    match node.op:
        case p.Result(index):
            return [_inner(node.operands[0], index)]
        case p.Elementwise("where"):
            kept = _varying(*node.operands[1:])
            is_dropout = len(kept) == 1 and _is(kept[0], "multiply")
            if is_dropout and 0 in map(literal, node.operands[1:]) and _is_drawn(node.operands[0]):
                return _varying(*kept[0].operands)
            return kept
        case p.Elementwise("multiply" | "maximum" | "minimum"):
            return _varying(*node.operands)
        case p.Elementwise("divide"):
            return [node.operands[0]] if _is_count(node.operands[1]) else []
        case p.Elementwise("subtract"):
            return [node.operands[1]] if literal(node.operands[0]) == 1 else []
        case p.Elementwise("add") | p.Concat() | p.Contract() | p.Reduce():
            return list(node.operands)
    return [node.operands[0]] if isinstance(node.op, _MOVES) and node.dtype in FLOATS else []


def _combined(node: Node, parts: list[_Share]) -> _Share | None:
    mosts, weighs = [x.most for x in parts], any(x.source == "softmax" for x in parts)
    source = "softmax" if all(x.source == "softmax" for x in parts) else "sigmoid"
    whole = _Share(source, max(mosts), any(x.is_sum for x in parts), parts[0].is_weighted)
    numbers = [x for x in map(literal, node.operands) if x is not None]
    match node.op:
        case p.Elementwise("add"):
            is_mixture = all(x.is_weighted for x in parts)
            return whole if is_mixture else whole._replace(most=sum(mosts), is_weighted=False)
        case p.Elementwise("multiply"):
            is_weighted = weighs and len(parts) == 2
            return whole._replace(most=math.prod(mosts + numbers), is_weighted=is_weighted)
        case p.Elementwise("divide"):
            if whole.is_sum:
                return whole._replace(is_sum=False)
            return whole._replace(most=whole.most / (numbers[0] or 1)) if numbers else None
        case p.Elementwise("subtract"):
            return _Share("sigmoid") if whole.most <= 1 and not whole.is_sum else None
        case p.Contract():
            return whole if weighs else None
        case p.Reduce("add") if not whole.is_weighted:
            return whole._replace(is_sum=True)
    return whole


def _inner(block: Node, index: int) -> Node:
    """A result of a recomputed block in terms of its operands, or that of one step of a loop."""
    assert isinstance(block.op, p.Scan | p.Recompute)
    body = block.op.body
    return (body.results if isinstance(block.op, p.Scan) else body.inline(block.operands))[index]


def _is(node: Node, *functions: str) -> bool:
    return isinstance(node.op, p.Elementwise) and node.op.function in functions


def _varying(*nodes: Node) -> list[Node]:
    return [x for x in nodes if literal(x) is None]


def _is_drawn(condition: Node) -> bool:
    """Whether it compares a number with floats that were made of bits, as dropout does."""
    return _is(condition, "less") and all(map(_is_count, condition.operands))


def _is_count(node: Node, depth: int = 0) -> bool:
    """Whether it follows from whole numbers and literals alone."""
    if node.dtype not in FLOATS or literal(node) is not None:
        return True
    operands = node.operands if depth < 8 else ()
    return bool(operands) and all(_is_count(x, depth + 1) for x in operands)


def _is_softmax(node: Node) -> bool:
    """Whether this is exp(a) scaled by its own sum."""
    if not _is(node, "multiply", "divide"):
        return False
    powers, total = map(viewed, node.operands)
    total = total.operands[1] if _is(total, "divide") else total
    return _is(powers, "exp") and viewed(powers.operands[0]) is _exponent_of_sum(total)


def _exponent_of_sum(node: Node) -> Node | None:
    """The a of sum(exp(a))."""
    node = viewed(node)
    if isinstance(node.op, p.Reduce) and _is(summed := viewed(node.operands[0]), "exp"):
        return viewed(summed.operands[0])
    return None


def _is_distance(node: Node) -> bool:
    """Whether it is a sum of squared or absolute differences, or the root of one."""
    total = viewed(node.operands[0]) if _is(node, "root", "sqrt") else node
    if not isinstance(total.op, p.Reduce) or total.op.function != "add":
        return False
    term = viewed(total.operands[0])
    is_even = _is(term, "abs", "multiply") and len(set(map(viewed, term.operands))) == 1
    return is_even and _is(viewed(term.operands[0]), "subtract")
