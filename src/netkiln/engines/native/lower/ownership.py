"""Which values are changed where they lie, and the order of work that allows it.

A scatter, a loop and a branch give changed copies of their operands. They need make no copy if all
else that reads the operand can run before them.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from netkiln.ir import primitives as p
from netkiln.ir.control import overwritten
from netkiln.ir.graph import Node

_WHOLE_VIEWS = (p.Broadcast, p.Reshape, p.Windows, p.Barrier)


class Ownership(NamedTuple):
    order: Sequence[Node]
    in_place: set[tuple[Node, int]]
    """Each node with the index of an operand that it overwrites."""
    early: list[Node]
    """The values that are stored, as what they are computed from is gone when they are read."""


def ownership(nodes: Sequence[Node], roots: Collection[Node], owned: Collection[Node]) -> Ownership:
    """`owned` are the parameters that may be overwritten."""
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for x in node.operands:
            users[x].append(node)
    waiting: defaultdict[Node, list[Node]] = defaultdict(list)
    """For a reader, the nodes that overwrite what it reads."""
    in_place = set()
    for node in reversed(nodes):
        later = None
        for index in overwritten(node).values():
            x = node.operands[index]
            readers = _readers(x, users, roots) if x in owned or has_own_buffer(x) else None
            if readers is None or readers.count(node) > 1:
                continue
            readers.remove(node)
            if readers and later is None:
                later = _followers(node, users, waiting)
            if not any(reader in (later or ()) for reader in readers):
                in_place.add((node, index))
                for reader in readers:
                    waiting[reader].append(node)
    early = [x for x in waiting if not has_own_buffer(x) and not isinstance(x.op, p.Scan)]
    return Ownership(_in_order(nodes, users, waiting) if waiting else nodes, in_place, early)


def has_own_buffer(x: Node) -> bool:
    maker = x.operands[0] if isinstance(x.op, p.Result) else x
    return isinstance(maker.op, p.Scatter | p.While | p.Cond)


def _readers(
    x: Node, users: Mapping[Node, list[Node]], roots: Collection[Node]
) -> list[Node] | None:
    """What reads x, also through views, once for each use. None if x is needed to the end."""
    views, found = [x], list[Node]()
    for view in views:
        if view in roots:
            return None
        for user in users[view]:
            (views if isinstance(user.op, _WHOLE_VIEWS) else found).append(user)
    return found


def _followers(node: Node, *edges: Mapping[Node, list[Node]]) -> set[Node]:
    found, pending = {node}, [node]
    for x in pending:
        fresh = {y for after in edges for y in after.get(x, ())} - found
        found |= fresh
        pending += fresh
    return found


def _in_order(nodes: Sequence[Node], *edges: Mapping[Node, list[Node]]) -> list[Node]:
    """As close to the order given as the edges allow."""
    following = {x: [y for after in edges for y in after.get(x, ())] for x in nodes}
    needs = Counter(y for ys in following.values() for y in ys)
    ready, order = [(x.serial, x) for x in nodes if not needs[x]], []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for x in following[order[-1]]:
            needs[x] -= 1
            if not needs[x]:
                heapq.heappush(ready, (x.serial, x))
    return order
