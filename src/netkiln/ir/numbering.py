"""Telling which nodes are the same computation, without rewriting them."""

from __future__ import annotations

from collections.abc import Hashable

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered


class Numbering:
    """Two nodes get one number if they apply the same primitives to the same parameters."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Node, int] = {}

    def __getitem__(self, root: Node) -> int:
        if root not in self._known:
            for node in ordered([root], stop=self._known):
                if node not in self._known:
                    self._assign(node, self._meaning(node))
        return self._known[root]

    def _assign(self, node: Node, key: Hashable) -> None:
        self._known[node] = self._numbers.setdefault(key, len(self._numbers))

    def _meaning(self, node: Node) -> Hashable:
        op, operands = node.op, [self._known[x] for x in node.operands]
        if not isinstance(op, p.Scan | p.Recompute):
            return op, *operands
        # A body takes outer values in the order of their making, which differs between two calls.
        form = (op.length, op.carries, op.sequences, op.reverse) if isinstance(op, p.Scan) else ()
        ordered_count = op.carries + op.sequences if isinstance(op, p.Scan) else 0
        inner = Numbering()
        inner._numbers = self._numbers
        for index, (parameter, number) in enumerate(zip(op.body.parameters, operands)):
            inner._assign(parameter, (min(index, ordered_count), number))
        return form, tuple(operands[:ordered_count]), *(inner[x] for x in op.body.results)
