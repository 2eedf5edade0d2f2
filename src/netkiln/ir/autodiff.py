"""Reverse-mode differentiation, from IR to IR, also through loops and recomputed blocks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.gradients import RULES
from netkiln.ir.graph import Node, Region, dependents, ordered, origin, rewrite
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
                pulled = REGION_RULES[type(node.op)](node, incoming, wanted)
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


def _recompute(node: Node, incoming: Mapping[int, Node], wanted: list[int]) -> list[Node | None]:
    assert isinstance(node.op, p.Recompute)
    arguments = [p.Barrier()(x, *incoming.values()) for x in node.operands]
    results = node.op.body.inline(arguments)
    seeds = [(results[index], g) for index, g in incoming.items()]
    return gradients(seeds, [arguments[index] for index in wanted])


def _scan(node: Node, incoming: Mapping[int, Node], wanted: list[int]) -> list[Node | None]:
    """A scan the other way, over the values that the forward scan kept."""
    op = node.op
    assert isinstance(op, p.Scan)
    body, shared_from = op.body, op.carries + op.sequences
    carried = [index for index in range(op.carries) if body.results[index].dtype in FLOATS]
    stacked = [index for index in incoming if index >= op.carries]
    seeds = {i: build.parameter(*body.results[i].type) for i in carried + stacked}
    sources = carried + [index for index in wanted if index >= op.carries]
    found = gradients(
        [(body.results[index], seed) for index, seed in seeds.items()],
        [body.parameters[index] for index in sources],
    )
    steps = {index: g for index, g in zip(sources, found) if g is not None}

    # Each shared operand sums a term from every step.
    products: dict[int, list[Node]] = {}
    totals: dict[int, Node] = {}
    for index in [index for index in steps if index >= shared_from]:
        terms = _terms(steps.pop(index))
        if all(_can_leave(term, body.parameters[: op.carries]) for term in terms):
            products[index] = terms
        else:
            totals[index] = steps[index] = build.parameter(*body.parameters[index].type)
            for term in terms:
                steps[index] = build.apply("add", steps[index], term)

    carries = {index: seeds[index] for index in carried} | totals
    nexts = [steps.get(index) or build.zeros_like(x) for index, x in carries.items()]
    firsts = [
        incoming[index] if index in incoming and index in carried else build.zeros_like(x)
        for index, x in carries.items()
    ]
    factors = [x for terms in products.values() for term in terms for x in term.operands]
    emitted = [g for index, g in steps.items() if index not in carries] + factors

    kept = _kept_values(node, [*nexts, *emitted], seeds.values())
    emitted = list(dict.fromkeys(x for x in emitted if x not in kept))
    sequences = kept | {seeds[index]: incoming[index] for index in stacked}
    inner = {x: build.parameter(*x.type) for x in (*carries.values(), *sequences)}
    shared = dict(zip(body.parameters[shared_from:], node.operands[shared_from:]))
    copies = rewrite([*nexts, *emitted], inner | shared)
    region, outer = build.close_over(list(inner.values()), [copies[x] for x in nexts + emitted])
    backward = p.Scan(region, op.length, len(carries), len(sequences), not op.reverse)
    results = backward.results(*firsts, *sequences.values(), *outer)

    stacks = kept | dict(zip(emitted, results[len(carries) :]))
    pulled = {index: stacks[g] for index, g in steps.items() if index not in carries}
    pulled |= zip(carries, results)
    for index, terms in products.items():
        sums = [_over_all_steps(term, stacks) for term in terms]
        pulled[index] = sums.pop()
        for other in sums:
            pulled[index] = build.apply("add", pulled[index], other)
    return [pulled.get(index) for index in wanted]


def _terms(node: Node) -> list[Node]:
    if node.op == p.Elementwise("add"):
        return [term for x in node.operands for term in _terms(x)]
    return [node]


def _can_leave(term: Node, carries: Sequence[Node]) -> bool:
    """Whether it is a product, or a sum of values that take no more room than a carry's."""
    if isinstance(term.op, p.Reduce) and term.op.function == "add":
        return any(term.operands[0].shape == carry.shape for carry in carries)
    return isinstance(term.op, p.Contract)


def _over_all_steps(term: Node, stacks: Mapping[Node, Node]) -> Node:
    """One large product or sum after the loop, whose examples then stay apart."""
    op = term.op
    if isinstance(op, p.Reduce):
        return build.reduce("add", stacks[term.operands[0]], [0, *(axis + 1 for axis in op.axes)])
    assert isinstance(op, p.Contract)
    step = max(op.left + op.right, default=0) + 1
    contract = p.Contract((step, *op.left), (step, *op.right), op.result)
    return contract(*(stacks[x] for x in term.operands))


def _kept_values(node: Node, roots: list[Node], seeds: Iterable[Node]) -> dict[Node, Node]:
    """The forward body's values that the backward one reads, each with its stack over the steps.

    They come from a second scan with more outputs, which `simplify` merges with the first.
    """
    op = node.op
    assert isinstance(op, p.Scan)
    body, shared_from = op.body, op.carries + op.sequences
    nodes = ordered(roots)
    varying = dependents(nodes, body.parameters[:shared_from])
    backward = dependents(nodes, seeds)
    needed, kept = set(roots), []
    for x in reversed(nodes):
        if x not in needed:
            continue
        if x in backward or x not in varying or _is_cheap(x, body):
            needed.update(x.operands)
        else:
            kept.append(x)
    given = dict(zip(body.parameters[op.carries : shared_from], node.operands[op.carries :]))
    fresh = [x for x in reversed(kept) if x not in given]
    longer = replace(op, body=Region(body.parameters, (*body.results, *fresh)))
    stacks = given | dict(zip(fresh, longer.results(*node.operands)[len(body.results) :]))
    return {x: stacks[x] for x in reversed(kept)}


def _is_cheap(node: Node, body: Region) -> bool:
    """Whether to work a value out again in the backward step rather than keep it."""
    if isinstance(node.op, p.Elementwise | p.Cast):
        made_by_autodiff = node.serial > max(x.serial for x in body.results)
        return made_by_autodiff or all(isinstance(x.op, p.Broadcast) for x in node.operands)
    return isinstance(node.op, p.Broadcast | p.Reshape | p.Slice | p.Windows | p.StopGradient)


REGION_RULES: dict[type, Callable[..., Any]] = {p.Scan: _scan, p.Recompute: _recompute}
"""(node, its results' cotangents, operand indices) -> those operands' cotangents."""
