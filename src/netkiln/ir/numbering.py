"""Telling which nodes are the same computation, without rewriting them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Region, ordered


class Numbering:
    """Two nodes get one number if they apply the same primitives to the same parameters."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Node, int] = {}

    def __getitem__(self, root: Node) -> int:
        if root not in self._known:
            for node in ordered([root], stop=self._known):
                if node not in self._known:
                    self._assign(node, (self._meaning(node), *map(self._known.get, node.operands)))
        return self._known[root]

    def _assign(self, node: Node, key: Hashable) -> None:
        self._known[node] = self._numbers.setdefault(key, len(self._numbers))

    def _meaning(self, node: Node) -> Hashable:
        if not isinstance(node.op, p.Scan | p.Recompute):
            return node.op
        values = (getattr(node.op, x.name) for x in fields(node.op))
        return tuple(self._body(x) if isinstance(x, Region) else x for x in values)

    def _body(self, region: Region) -> Hashable:
        inner = Numbering()
        inner._numbers = self._numbers
        for index, parameter in enumerate(region.parameters):
            inner._assign(parameter, (index, parameter.type))
        return tuple(inner[x] for x in region.results)
