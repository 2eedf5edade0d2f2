"""Algebraic rewrites, and the removal of common subexpressions and dead code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, Program, Region, ordered, origin, rewrite


def simplify(program: Program) -> Program:
    """An equivalent program with no `Recompute` and no `StopGradient`."""
    roots = _simplified(program.roots, (*program.arguments, *program.state))
    new = dict(zip(program.roots, roots))
    return replace(
        program,
        results=tuple(new[x] for x in program.results),
        updates={old: new[x] for old, x in program.updates.items() if new[x] is not old},
        checks=tuple(new[x] for x in program.checks),
    )


def _simplified(roots: Sequence[Node], parameters: Sequence[Node]) -> tuple[Node, ...]:
    kept = {x: x for x in parameters}
    copies = rewrite(roots, kept, _Simplifier().make)
    return tuple(_prune_regions([copies[x] for x in roots], kept))


class _Simplifier:
    """Makes nodes, each at most once and in its simplest form."""

    def __init__(self) -> None:
        self.made: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}
        self.inlined: dict[Node, list[Node]] = {}

    def make(self, op: Primitive, operands: tuple[Node, ...]) -> Node:
        key = op, operands
        node = self.made.get(key)
        if node is None:
            node = self.made[key] = self.rewritten(op, operands) or Node(op, operands)
        return node

    def rewritten(self, op: Primitive, operands: tuple[Node, ...]) -> Node | None:
        if not operands:
            return None
        x = operands[0]
        match op, x.op:
            case (p.Elementwise() | p.Cast(), _):
                return (
                    _without_neutral(op, operands)
                    or self.before_broadcast(op, operands)
                    or self.conditional_scatter(op, operands)
                )
            case p.StopGradient(), _:
                return x
            case p.Concat(), _ if len(operands) == 1:
                return x
            case p.Result(index), p.Recompute(body):
                if x not in self.inlined:
                    self.inlined[x] = body.inline(x.operands, self.make)
                return self.inlined[x][index]
            case p.Broadcast(shape, axes), _ if axes == tuple(range(len(shape))):
                return x
            case p.Broadcast(shape, outer), p.Broadcast(_, inner):
                return self.make(p.Broadcast(shape, tuple(outer[a] for a in inner)), x.operands)
            case p.Reshape(shape), _ if shape == x.shape:
                return x
            case p.Reshape(), p.Reshape():
                return self.make(op, x.operands)
            case p.Reshape(shape), p.Broadcast(_, ()):
                return self.make(p.Broadcast(shape, ()), x.operands)
            case (p.Slice(axis, 0, 1, size) | p.Pad(axis, 0, 1, size), _) if size == x.shape[axis]:
                return x
            case p.Reduce("add", _), p.Elementwise("negative"):
                return self.make(x.op, (self.make(op, x.operands),))
        return None

    def conditional_scatter(self, op: Primitive, operands: tuple[Node, ...]) -> Node | None:
        """Choosing by a scalar between an array with and without a write touches only its rows."""
        if op != p.FUNCTIONS["where"] or not isinstance(operands[1].op, p.Scatter):
            return None
        condition, written, old = operands
        source = written
        while source is not old and isinstance(source.op, p.Scatter):
            source = source.operands[0]
        if source is not old or condition.op != p.Broadcast(old.shape, ()):
            return None
        if written is old:
            return old
        base, indices, values, valid = written.operands
        holds = self.make(p.Broadcast(valid.shape, ()), condition.operands)
        if literal(valid) != 1:
            holds = self.make(p.FUNCTIONS["and"], (valid, holds))
        base = old if base is old else self.make(op, (condition, base, old))
        return self.make(written.op, (base, indices, values, holds))

    def before_broadcast(self, op: Primitive, operands: tuple[Node, ...]) -> Node | None:
        """Apply a function before its operands are repeated or transposed, not after."""
        views = [x.op for x in operands if isinstance(x.op, p.Broadcast)]
        if len(views) < len(operands):
            return None
        shape = views[0].shape
        used = tuple(sorted({axis for view in views for axis in view.axes}))
        widest = max((view.axes for view in views), key=len)
        if len(widest) == len(used):
            used = widest
        if used == tuple(range(len(shape))):
            return None
        small = tuple(shape[axis] for axis in used)
        narrowed = tuple(
            self.make(p.Broadcast(small, tuple(map(used.index, view.axes))), x.operands)
            for x, view in zip(operands, views)
        )
        return self.make(p.Broadcast(shape, used), (self.make(op, narrowed),))


def _without_neutral(op: Primitive, operands: tuple[Node, ...]) -> Node | None:
    function = op.function if isinstance(op, p.Elementwise) else None
    match function, *map(literal, operands):
        case ("multiply" | "divide", _, 1) | ("add" | "subtract", _, 0):
            return operands[0]
        case ("multiply", 1, _) | ("add", 0, _) | ("where", 1, _, _):
            return operands[1]
        case "where", 0, _, _:
            return operands[2]
    return None


def literal(x: Node) -> float | None:
    """The one number that a node holds everywhere, if that is plain to see."""
    source = x.operands[0] if isinstance(x.op, p.Broadcast) else x
    is_scalar = isinstance(source.op, p.Constant) and not source.shape
    return source.op.value.item() if is_scalar and isinstance(source.op, p.Constant) else None


def _prune_regions(roots: list[Node], parameters: Mapping[Node, Node]) -> list[Node]:
    """Merge scans that differ only in their outputs, then prune and simplify each body."""
    # Going backwards, all that is asked of a loop is known before its own needs are worked out.
    nodes = ordered(roots)
    first: dict[Hashable, Node] = {}
    regions = (x for x in nodes if isinstance(x.op, p.MultiResult))
    leaders = {x: first.setdefault(_loop_key(x), x) for x in regions}
    if not leaders:
        return roots
    picks: defaultdict[Node, list[Node]] = defaultdict(list)
    loops: dict[Node, _Pruned] = {}
    live = set(roots)
    for node in reversed(nodes):
        if node in picks:
            loops[node] = _pruned(node, picks[node])
            live.update(loops[node].operands)
        elif node in live and isinstance(node.op, p.Result):
            picks[leaders[node.operands[0]]].append(node)
        elif node in live:
            live.update(node.operands)

    copies = dict(parameters)
    for node in nodes:
        with origin(node.origin):
            if node in loops:
                loop = loops[node]
                results = loop.op.results(*(copies[x] for x in loop.operands))
                copies.update((pick, results[index]) for pick, index in loop.indices.items())
            elif node in live and node not in copies:
                copies[node] = node.op(*(copies[x] for x in node.operands))
    return [copies[x] for x in roots]


def _loop_key(node: Node) -> Hashable:
    op = node.op
    if not isinstance(op, p.Scan):
        return node
    return node.operands, op.body.parameters, op.body.results[: op.carries], op.reverse, op.length


class _Pruned(NamedTuple):
    """A region that gives just the picked results, the operands it needs, and each pick's place."""

    op: p.MultiResult
    operands: list[Node]
    indices: dict[Node, int]


_pruned_for: WeakKeyDictionary[Region, set[int]] = WeakKeyDictionary()
"""The results that a body was pruned for. The loop around it asks again, and so does the next."""


def _pruned(node: Node, picks: list[Node]) -> _Pruned:
    op = node.op
    assert isinstance(op, p.MultiResult)
    places = {pick: pick.op.index for pick in picks if isinstance(pick.op, p.Result)}
    if not isinstance(op, p.Scan) and _pruned_for.get(op.body) == {*places.values()}:
        return _Pruned(op, list(node.operands), places)
    pruned = (_pruned_cond if isinstance(op, p.Cond) else _pruned_loop)(node, picks)
    _pruned_for[pruned.op.body] = {*pruned.indices.values()}
    return pruned


def _pruned_loop(node: Node, picks: list[Node]) -> _Pruned:
    op = node.op
    assert isinstance(op, p.Scan | p.While)
    last: dict[Node, int] = {}
    stacked: dict[Node, Node] = {}
    for pick in reversed(picks):
        source = pick.operands[0].op
        assert isinstance(pick.op, p.Result) and isinstance(source, p.MultiResult)
        if pick.op.index < op.carries:
            last[pick] = pick.op.index
        else:
            stacked[pick] = source.body.results[pick.op.index]

    parameters = op.body.parameters
    simple = _simplified((*op.body.results[: op.carries], *stacked.values()), parameters)
    stacked = dict(zip(stacked, simple[op.carries :]))
    outputs = list(dict.fromkeys(stacked.values()))
    wanted = {0, *last.values()} if isinstance(op, p.While) else set(last.values())
    has_control = any(isinstance(x.op, p.While | p.Cond) for x in ordered(simple))
    while True:
        carries = sorted(wanted)
        results = (*(simple[index] for index in carries), *outputs)
        if has_control:  # its regions still give what only the other carries need
            results = tuple(_prune_regions(list(results), {x: x for x in parameters}))
        used = set(ordered(results))
        wanted |= {index for index in range(op.carries) if parameters[index] in used}
        if len(wanted) == len(carries):
            break
    kept = carries + [i for i in range(op.carries, len(parameters)) if parameters[i] in used]

    pruned = replace(
        op, body=Region(tuple(parameters[i] for i in kept), results), carries=len(carries)
    )
    if isinstance(op, p.Scan) and isinstance(pruned, p.Scan):
        pruned = replace(pruned, sequences=sum(0 <= i - op.carries < op.sequences for i in kept))
    indices = {pick: carries.index(index) for pick, index in last.items()}
    indices |= {pick: len(carries) + outputs.index(x) for pick, x in stacked.items()}
    return _Pruned(pruned, [node.operands[index] for index in kept], indices)


def _pruned_cond(node: Node, picks: list[Node]) -> _Pruned:
    op = node.op
    assert isinstance(op, p.Cond)
    places = {pick: pick.op.index for pick in picks if isinstance(pick.op, p.Result)}
    wanted, parameters = sorted(set(places.values())), op.body.parameters
    results = _simplified([x.results[i] for x in op.branches for i in wanted], parameters)
    used = {parameters[0], *ordered(results)}
    kept = {inner: x for inner, x in zip(parameters, node.operands) if inner in used}
    indices = {pick: wanted.index(index) for pick, index in places.items()}
    return _Pruned(p.Cond(Region(tuple(kept), results)), list(kept.values()), indices)
