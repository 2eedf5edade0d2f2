"""Reverse-mode differentiation, from IR to IR."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from netkiln.ir import build, region_gradients
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.gradients import RULES
from netkiln.ir.graph import Node, ordered, origin
from netkiln.ir.sizes import Size


def gradients(seeds: Iterable[tuple[Node, Node]], sources: Sequence[Node]) -> list[Node | None]:
    """Pull (value, cotangent) pairs back to `sources`. None stands where no gradient arrives."""
    return list(map(all_cotangents(seeds, sources).get, sources))


def all_cotangents(seeds: Iterable[tuple[Node, Node]], sources: Sequence[Node]) -> dict[Node, Node]:
    """The cotangent of every node on the way from the seeds to `sources`."""
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for value, seed in seeds:
        terms[value].append(seed)
    nodes = ordered(terms)
    active = _differentiable(nodes, sources)
    cotangents: dict[Node, Node] = {}
    picked: defaultdict[Node, defaultdict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in reversed(nodes):
        if node not in active or not (node in terms or node in picked):
            continue
        wanted = [index for index, x in enumerate(node.operands) if x in active]
        with origin(node.origin and f"{node.origin.removesuffix(' gradient')} gradient"):
            if node in picked:
                incoming = {index: _add_up(parts) for index, parts in picked[node].items()}
                pulled = region_gradients.RULES[type(node.op)](node, incoming, wanted, gradients)
            else:
                g = cotangents[node] = _add_up(terms[node])
                if isinstance(node.op, p.Result):
                    picked[node.operands[0]][node.op.index].append(g)
                    continue
                pulled = [RULES[type(node.op)](node.op, node, g, index) for index in wanted]
        for index, term in zip(wanted, pulled):
            if term is not None:
                terms[node.operands[index]].append(term)
    return cotangents


def _differentiable(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    active = {source for source in sources if source.dtype in FLOATS}
    for node in nodes:
        carries = node.dtype in FLOATS or isinstance(node.op, p.MultiResult)
        if carries and not active.isdisjoint(node.operands):
            active.add(node)
    return active


def _add_up(terms: list[Node]) -> Node:
    return _as_concat(terms) or functools.reduce(lambda a, b: build.apply("add", a, b), terms)


def _as_concat(terms: list[Node]) -> Node | None:
    """The cotangents of slices that tile an axis (a cell's gates) join without adding zeros."""
    pads = [x.op for x in terms if isinstance(x.op, p.Pad) and (x.op.step, x.op.fill) == (1, 0)]
    if len(pads) != len(terms) or len({pad.axis for pad in pads}) != 1:
        return None
    axis, parts = pads[0].axis, {pad.start: x.operands[0] for pad, x in zip(pads, terms)}
    end: Size = 0
    joined = []
    while end in parts:
        joined.append(parts.pop(end))
        end = end + joined[-1].shape[axis]
    return p.Concat(axis)(*joined) if len(joined) == len(terms) and end == pads[0].size else None
