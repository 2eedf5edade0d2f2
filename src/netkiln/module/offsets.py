"""Finding the sums and differences in a traced layer for which float32 may have too few digits.

The answer is read off the primitives, so it holds for users' layers as for ours.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from netkiln.data.rounding import EXACT_UP_TO, Cancelling
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered

_KEEP_MAGNITUDE = {
    *("add", "multiply", "divide", "negative", "abs"),
    *("maximum", "minimum", "relu", "where"),
}


def large_offsets(results: Iterable[Node]) -> dict[str, float]:
    """The huge constant that a layer adds to floats, by the path of each layer that has one."""
    found = {}
    for node in ordered(results):
        if _function(node) in ("add", "subtract") and node.dtype.startswith("float"):
            for place, operand in enumerate(node.operands):
                if EXACT_UP_TO <= abs(offset := _constant(operand)) < float("inf"):
                    is_taken = place == 1 and _function(node) == "subtract"
                    found[node.origin] = -offset if is_taken else offset
    return found


def cancelling(
    inputs: Sequence[Node], results: Iterable[Node], state: Collection[Node]
) -> list[Cancelling]:
    """For each input, what is subtracted from it in float32 while it still has its magnitude."""
    return _followed(inputs, results, state)[0]


def has_magnitude_of(inputs: Sequence[Node], result: Node) -> bool:
    """Whether a result is as large as some inputs are, and no difference or product of them."""
    return bool(_followed(inputs, [result], ())[1].get(result))


def _followed(
    inputs: Sequence[Node], results: Iterable[Node], state: Collection[Node]
) -> tuple[list[Cancelling], dict[Node, set[int]]]:
    found, statistics = [Cancelling.NOTHING] * len(inputs), set(state)

    def follow(given: Mapping[Node, set[int]], roots: Iterable[Node]) -> dict[Node, set[int]]:
        sources, inner = dict(given), dict[Node, list[set[int]]]()
        for node in ordered(roots):
            op, parts = node.op, [sources.get(x, set()) for x in node.operands]
            if not (own := set[int]().union(*parts)) and not (parts and node.operands[0] in inner):
                continue
            if isinstance(op, p.Recompute):
                statistics.update(
                    x for x, y in zip(op.body.parameters, node.operands) if y in statistics
                )
                within = follow(dict(zip(op.body.parameters, parts)), op.body.results)
                inner[node] = [within.get(x, set()) for x in op.body.results]
            elif isinstance(op, p.Result):
                sources[node] = inner[node.operands[0]][op.index]
            elif _function(node) == "subtract":
                if node.dtype == "float32" and not any(map(_is_constant, node.operands)):
                    is_across = all(parts) and parts[0] != parts[1]
                    kind = Cancelling.ANOTHER_INPUT if is_across else Cancelling.A_CENTER
                    if not statistics.isdisjoint(map(_unwrapped, node.operands)):
                        kind |= Cancelling.A_STATISTIC
                    for index in own:
                        found[index] |= kind
            elif _keeps_magnitude(node, parts):
                sources[node] = own
        return sources

    return found, follow({x: {index} for index, x in enumerate(inputs)}, results)


def _keeps_magnitude(node: Node, sources: Sequence[set[int]]) -> bool:
    if isinstance(node.op, p.Gather):
        return bool(sources[0])  # a table's rows have nothing of the size of their ids
    if isinstance(node.op, p.Elementwise):
        return node.op.function in _KEEP_MAGNITUDE
    return not isinstance(node.op, p.Contract | p.MultiResult)


def _function(node: Node) -> str | None:
    return node.op.function if isinstance(node.op, p.Elementwise) else None


def _unwrapped(node: Node) -> Node:
    is_same = isinstance(node.op, p.Broadcast | p.Reshape | p.Cast)
    return _unwrapped(node.operands[0]) if is_same else node


def _is_constant(node: Node) -> bool:
    return isinstance(_unwrapped(node).op, p.Constant)


def _constant(node: Node) -> float:
    """The value farthest from zero of a constant, and zero for any other node."""
    if not isinstance(op := _unwrapped(node).op, p.Constant) or not op.value.size:
        return 0.0
    return max(float(op.value.min()), float(op.value.max()), key=abs)
