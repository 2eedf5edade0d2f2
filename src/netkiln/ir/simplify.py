"""Algebraic rewrites, and the removal of common subexpressions and dead code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, Program, Region, rewrite
from netkiln.ir.scans import merge_scans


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
    merged = merge_scans([copies[x] for x in roots], kept, _simplified_region)
    return tuple(merged)


def _simplified_region(region: Region) -> Region:
    return Region(region.parameters, _simplified(region.results, region.parameters))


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
                return _without_neutral(op, operands) or self.before_broadcast(op, operands)
            case p.StopGradient(), _:
                return x
            case p.Concat(), _ if len(operands) == 1:
                return x
            case p.Result(index), p.Recompute(body):
                if x not in self.inlined:
                    copies = rewrite(
                        body.results, dict(zip(body.parameters, x.operands)), self.make
                    )
                    self.inlined[x] = [copies[result] for result in body.results]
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
