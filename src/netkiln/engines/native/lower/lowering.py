"""Lowering: one kernel for each buffer, loops for scans, gates for checks, sections for locks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr, Home
from netkiln.engines.native.interface import array_constants
from netkiln.engines.native.lower.indexing import (
    Indexer,
    Reader,
    loop_axes,
    unravel,
    unrolled,
    without_idle_guards,
)
from netkiln.engines.native.lower.storage import flattened, stored_nodes
from netkiln.engines.native.lower.windows import trimmed, with_plain_windows
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, dependents, ordered
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Shape, Size, product, row_major, symbol, symbols_of


def lower(plan: k.Plan) -> None:
    """New state is computed into the arena and copied home last. Fusion removes the copies."""
    program = plan.program
    constants = {
        op: _outside(op(), "constant", slot)
        for slot, op in enumerate(array_constants(program.roots))
    }
    arrays = [
        _outside(x, "array", slot) for slot, x in enumerate(program.arguments + program.results)
    ]
    state = {x: _outside(x, "state", slot) for slot, x in enumerate(program.state)}
    given = dict(zip(program.arguments, arrays)) | state

    block = _Block(constants, itertools.count())
    readers: dict[Node, Reader] = {x: partial(e.load, buffer) for x, buffer in given.items()}
    locks = {x: lock for lock, guarded in program.locks.items() for x in guarded}
    block.lower(program.roots, readers, dict.fromkeys(program.updates.values()), list(locks))
    for index, check in enumerate(program.checks):
        flag = Buffer((), "bool", strides=())
        block.emit(check, partial(e.load, flag))
        block.items.append(k.Gate(flag, index))
    if program.updates:
        block.items = _checks_first(block.items)
    for x, buffer in zip(program.results, arrays[len(program.arguments) :]):
        block.emit(x, partial(e.load, buffer))
    for old, new in program.updates.items():
        block.emit(new, partial(e.load, state[old]))
    plan.items = in_sections(block.items, {state[x]: state[lock] for x, lock in locks.items()})


def _checks_first(items: Sequence[k.Item]) -> list[k.Item]:
    """What no gate needs goes behind the last, where it may write the state in place."""
    needed: set[Buffer] = set()
    early, late = list[k.Item](), list[k.Item]()
    for item in reversed(items):
        is_needed = isinstance(item, k.Gate) or not needed.isdisjoint(item.writes)
        (early if is_needed else late).append(item)
        needed.update(item.reads if is_needed else ())
    return early[::-1] + late[::-1]


def _outside(x: Node, home: Home, slot: int) -> Buffer:
    return Buffer(x.shape, x.dtype, home, slot, row_major(x.shape))


def _at_step(reader: Reader, step: Size) -> Reader:
    return lambda at: reader((step, *at))


class _Block:
    """The kernels of a program, or of one loop body."""

    def __init__(self, constants: Mapping[p.Constant, Buffer], names: Iterator[int]) -> None:
        self.constants, self.names = constants, names
        self.indexer = Indexer(names)
        self.items: list[k.Item] = []
        self.loop_results: dict[Node, list[Reader]] = {}

    def lower(
        self,
        roots: Sequence[Node],
        given: Mapping[Node, Reader],
        homes: Mapping[Node, Reader | None],
        guarded: Sequence[Node] = (),
    ) -> None:
        """Each node of `homes` is computed into the place given, or else into the arena."""
        cut = trimmed(roots)
        plain = with_plain_windows(cut, list(given))
        self.prepared = {x: plain[y] for x, y in zip(roots, cut)}
        roots = [self.prepared[x] for x in roots]
        nodes, readers = ordered(roots), self.indexer.readers
        places = dict.fromkeys(section_inputs(nodes, guarded))
        places |= {self.prepared[x]: place for x, place in homes.items()}
        contiguous = flattened(nodes)
        stored = stored_nodes(nodes, roots, [*places, *contiguous])
        readers.update(given)
        for node in nodes:
            if isinstance(node.op, p.Scan):
                self.loop_results[node] = self.scan(node, node.op)
            elif isinstance(node.op, p.Result):
                readers[node] = self.loop_results[node.operands[0]][node.op.index]
            elif isinstance(node.op, p.Constant) and node.op in self.constants:
                readers[node] = partial(e.load, self.constants[node.op])
            if node in places or (node in stored and not self.is_contiguous(node)):
                strides = row_major(node.shape) if node in contiguous else None
                place = places.get(node) or partial(e.load, Buffer(*node.type, strides=strides))
                self.compute(node, place)
                readers[node] = place

    def is_contiguous(self, node: Node) -> bool:
        """Whether it is a whole argument, state or constant, which flattens without a copy."""
        if node not in self.indexer.readers:
            return False
        _, at = loop_axes(node.shape, "i")
        found = self.indexer.read(node, at)
        is_outside = found.op == "load" and found.buffer.home != "arena"
        return is_outside and found.indices == at and found.buffer.shape == node.shape

    def emit(self, root: Node, place: Reader) -> None:
        self.copy(self.prepared[root], place)

    def copy(self, node: Node, place: Reader) -> None:
        axes, at = loop_axes(node.shape, "i")
        self.add(node, axes, k.Store(place(at), self.indexer.read(node, at)))

    def add(
        self,
        node: Node,
        axes: dict[str, Size],
        store: k.Store,
        reduction: k.Reduction | None = None,
    ) -> None:
        kernel = k.Kernel(axes, (store,), reduction, (node.origin,) if node.origin else ())
        self.items.append(without_idle_guards(kernel))

    def compute(self, node: Node, place: Reader) -> None:
        axes, at = loop_axes(node.shape, "i")
        match node.op:
            case p.Reduce() | p.Contract() | p.OverlapAdd():
                reduction = self.indexer.reduction(node, at)
                if _is_small_window(reduction, axes):
                    self.add(node, axes, k.Store(place(at), unrolled(reduction)))
                else:
                    self.add(node, axes, k.Store(place(at), Expr("reduced", node.dtype)), reduction)
            case p.Concat(axis):
                start: Size = 0
                for x in node.operands:
                    self.copy(x, partial(_shifted, place, axis, start))
                    start += x.shape[axis]
            case p.Scatter() as op:
                self.add(node, axes, k.Store(place(at), self.indexer.read(node.operands[0], at)))
                self.scatter(node, op, place)
            case _:
                self.copy(node, place)

    def scatter(self, node: Node, op: p.Scatter, place: Reader) -> None:
        """Write the values to a place that holds the base."""
        _, indices, values, valid = node.operands
        read, own = self.indexer.read, indices.shape[op.batch :]
        axes, at = loop_axes(values.shape, "i")
        if op.function == "set" and len(own) > 1:  # as one loop, which no pass can reorder
            shape = (*values.shape[: op.batch], product(own), *values.shape[indices.rank :])
            axes, at = loop_axes(shape, "i")
            at = (*at[: op.batch], *unravel(at[op.batch], own), *at[op.batch + 1 :])
        front, rest = at[: indices.rank], at[indices.rank :]

        def row(index: Size) -> Expr:
            position = (*at[: op.batch], index, *rest)
            return place(tuple(position[op.order.index(axis)] for axis in range(node.rank)))

        target = self.indexer.look_up(read(indices, front), node.shape[op.order[op.batch]], row)
        value = read(values, at)
        if op.function != "set":
            value = e.apply(op.function, target, value)
        if literal(valid) != 1:
            value = e.apply("where", read(valid, front), value, target)
        self.add(node, axes, k.Store(target, value))

    def scan(self, node: Node, op: p.Scan) -> list[Reader]:
        """Outputs are computed straight into their stacks."""
        counter = f"t{next(self.names)}"
        turn, outputs = symbol(counter), op.body.results[op.carries :]
        step = op.length - 1 - turn if op.reverse else turn
        readers: list[Reader] = [partial(self.indexer.read, x) for x in node.operands]
        nexts: list[Reader] = []
        lasts: list[Reader] = []
        stacks: dict[Node, Reader] = {}
        for index, x in enumerate(node.operands[: op.carries]):
            old, new = op.body.parameters[index], op.body.results[index]
            # A carry that is also an output keeps all its values, else only the last two.
            is_kept = old in outputs or new in outputs
            shape = (op.length + 1 if is_kept else 2, *x.shape)
            values = partial(e.load, Buffer(shape, x.dtype, carried=True))
            first, current, following, last = (
                _at_step(values, (op.length - t if op.reverse else t) if is_kept else t % 2)
                for t in (0, turn, turn + 1, op.length)
            )
            self.copy(x, first)
            readers[index] = current
            nexts.append(following)
            lasts.append(last)
            if is_kept:
                stacks[old] = partial(_shifted, values, 0, int(op.reverse))
                stacks[new] = partial(_shifted, values, 0, int(not op.reverse))
        for index in range(op.carries, op.carries + op.sequences):
            readers[index] = _at_step(readers[index], step)
        homes = {}
        for x in outputs:
            if x not in stacks:
                stacks[x] = partial(e.load, Buffer((op.length, *x.shape), x.dtype))
                homes[x] = _at_step(stacks[x], step)

        body = _Block(self.constants, self.names)
        roots = [*op.body.results[: op.carries], *homes]
        body.lower(roots, dict(zip(op.body.parameters, readers)), homes)
        for x, place in zip(op.body.results, nexts):
            body.emit(x, place)
        self.items.append(k.Loop(body.items, counter, op.length))
        return lasts + [stacks[x] for x in outputs]


def _shifted(place: Reader, axis: int, start: Size, at: Shape) -> Expr:
    return place(p.replaced(at, axis, at[axis] + start))


def _is_small_window(reduction: k.Reduction, axes: Mapping[str, Size]) -> bool:
    """Pooling: a few terms, at places that move with the result's."""
    count = product(reduction.axes.values())
    if not isinstance(count, int) or count > tuning.MAX_UNROLLED_TAPS:
        return False
    reads = e.loads([reduction.term])
    indices = [symbols_of(index) for x in reads for index in x.indices]
    slides = any(not (x.isdisjoint(axes) or x.isdisjoint(reduction.axes)) for x in indices)
    return count == 1 or (slides and all(x.symbols >= axes.keys() for x in reads))


def section_inputs(nodes: Sequence[Node], guarded: Sequence[Node]) -> set[Node]:
    """What sections read from outside. It is copied first, as a section may overwrite its home."""
    inside = dependents(nodes, guarded)
    found = set()
    for x in (x for node in inside for x in node.operands if x not in inside):
        source = x.operands[0] if isinstance(x.op, p.Broadcast) else x
        if not isinstance(source.op, p.Constant):
            found.add(source)
    return found


def in_sections(items: Sequence[k.Item], locks: Mapping[Buffer, Buffer]) -> list[k.Item]:
    """`locks` maps each guarded buffer to its lock. The sections come after all other work."""
    owners, free = dict(locks), []
    bodies: dict[Buffer, list[k.Item]] = {lock: [] for lock in locks.values()}
    for item in items:
        held = {owners[buffer] for buffer in item.reads + item.writes if buffer in owners}
        if held:
            (lock,) = held
            bodies[lock].append(item)
            owners |= dict.fromkeys(item.writes, lock)
        else:
            free.append(item)
    return free + [k.CriticalSection(body, lock) for lock, body in bodies.items() if body]
