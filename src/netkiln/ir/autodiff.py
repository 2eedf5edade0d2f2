"""Reverse-mode differentiation, from IR to IR, also through loops and recomputed blocks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln.errors import UsageError
from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.gradients import RULES
from netkiln.ir.graph import Node, Region, dependents, next_serial, ordered, origin, rewrite
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Size

COUNT_BITS = 32
"""A loop that is differentiated takes fewer than 2 ** COUNT_BITS turns."""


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


def _pulled_back(
    region: Region, arguments: Sequence[Node], incoming: Mapping[int, Node], wanted: Sequence[int]
) -> list[Node]:
    """The cotangents of some arguments of a region, which is run again for them."""
    own = [p.Broadcast(x.shape, tuple(range(x.rank)))(x) for x in arguments]  # two may be one node
    results = region.inline(own)
    found = gradients([(results[i], g) for i, g in incoming.items()], [own[i] for i in wanted])
    return [g or build.zeros_like(own[index]) for index, g in zip(wanted, found)]


def _cond(node: Node, incoming: Mapping[int, Node], wanted: list[int]) -> list[Node]:
    assert isinstance(node.op, p.Cond)
    start = next_serial()
    then, otherwise = (_pulled_back(x, node.operands, incoming, wanted) for x in node.op.branches)
    return control.cond(node.operands[0], then, otherwise, start)


def _while(node: Node, incoming: Mapping[int, Node], wanted: list[int]) -> list[Node]:
    """A loop the other way, which works out the carries of each turn again from a checkpoint.

    No array can have a row for each turn, as their number is a value. So the carries of a turn are
    kept in the row that counts the trailing zeros of its number. Going back over n turns then
    takes about n * log2(n) / 2 turns forward.
    """
    op = node.op
    assert isinstance(op, p.While)
    if not op.is_counted:
        raise UsageError(
            f"{node.origin}{': ' if node.origin else ''}No gradient flows through while_loop. Use "
            "fori_loop or scan, or put nk.ops.stop_gradient around its result."
        )
    first, shared = node.operands[: op.carries], node.operands[op.carries :]
    floats = [index for index, x in enumerate(first) if x.dtype in FLOATS]
    sources = floats + [index for index in wanted if index >= op.carries]
    zero = build.full((), 0, "int64")

    def counting(values: list[Node]) -> list[Node]:
        return [*op.body.inline([*values[:-1], *shared]), build.apply("add", values[-1], 1)]

    def saved(stacks: Sequence[Node], turn: Node, carries: Sequence[Node]) -> list[Node]:
        row = _trailing_zeros(turn)
        return [build.scatter("set", stack, row, x) for stack, x in zip(stacks, carries)]

    def forward(turn: Node, values: list[Node]) -> list[Node]:
        carries = op.body.inline([*values[: op.carries], *shared])
        return carries + saved(values[op.carries :], build.apply("add", turn, 1), carries)

    def backward(done: Node, values: list[Node]) -> list[Node]:
        stacks, so_far = values[: op.carries], values[op.carries :]
        later = build.apply("subtract", count, done)
        turn = build.apply("subtract", later, 1)
        known = build.apply(
            "where", build.apply("equal", done, 0), 0, build.apply("and", turn, later)
        )
        checkpoint = [p.Gather(0)(stack, _trailing_zeros(known)) for stack in stacks]
        values = control.counted_loop(known, turn, checkpoint + stacks, forward)
        arguments = [*values[: op.carries], *shared]
        found = _pulled_back(op.body, arguments, dict(zip(floats, so_far)), sources)
        totals = map(_accumulated, so_far[len(floats) :], found[len(floats) :])
        return [*values[op.carries :], *found[: len(floats)], *totals]

    count = control.while_loop([*first, zero], counting, is_counted=True)[-1]
    empty = [build.full((COUNT_BITS + 1, *x.shape), 0, x.dtype) for x in first]
    seeds = [incoming.get(index) or build.zeros_like(node.operands[index]) for index in sources]
    last = control.counted_loop(zero, count, saved(empty, zero, first) + seeds, backward)
    pulled = dict(zip(sources, last[op.carries :]))
    return [pulled[index] for index in wanted]


def _trailing_zeros(number: Node) -> Node:
    """`COUNT_BITS` for zero."""
    low_bits = p.Constant((2 << np.arange(COUNT_BITS, dtype="int64")) - 1)()
    low = build.apply("and", build.broadcast(number, low_bits.shape, ()), low_bits)
    return build.reduce("add", build.cast(build.apply("equal", low, 0), "int32"), [0])


def _accumulated(total: Node, term: Node) -> Node:
    """The gradient of a look-up is added at the cost of its rows."""
    if (
        isinstance(term.op, p.Scatter)
        and term.op.function == "add"
        and literal(term.operands[0]) == 0
    ):
        return term.op(total, *term.operands[1:])
    return build.apply("add", total, term)


REGION_RULES: dict[type, Callable[..., Any]] = {
    p.Scan: _scan,
    p.While: _while,
    p.Cond: _cond,
    p.Recompute: _recompute,
}
"""(node, its results' cotangents, operand indices) -> those operands' cotangents."""
