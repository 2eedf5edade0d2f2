"""Lowering: one kernel for each buffer, with loops, branches, gates and sections around them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr, Home
from netkiln.engines.native.interface import array_constants
from netkiln.engines.native.lower.distances import with_expanded_distances
from netkiln.engines.native.lower.indexing import (
    Indexer,
    Reader,
    loop_axes,
    unravel,
    unrolled,
    without_idle_guards,
)
from netkiln.engines.native.lower.ownership import ownership
from netkiln.engines.native.lower.pooling import without_pooled_zeros
from netkiln.engines.native.lower.routines import routine_kernels
from netkiln.engines.native.lower.storage import flattened, stored_nodes
from netkiln.engines.native.lower.sums import with_wide_sums
from netkiln.engines.native.lower.windows import trimmed, with_plain_windows
from netkiln.engines.native.lower.words import in_words, with_rounding
from netkiln.ir import primitives as p
from netkiln.ir.along import AlongAxis
from netkiln.ir.control import overwritten
from netkiln.ir.graph import Node, Region, Type, dependents, ordered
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

    block = _Block(constants, itertools.count(), plan.bucket, plan.target.rounds)
    readers: dict[Node, Reader] = {x: partial(e.load, buffer) for x, buffer in given.items()}
    locks = {x: lock for lock, guarded in program.locks.items() for x in guarded}
    updates = {state[old]: new for old, new in program.updates.items()}
    owned = {old: state[old] for old in program.updates}
    block.lower(program.roots, readers, {}, updates, owned, list(locks))
    for index, check in enumerate(program.checks):
        flag = Buffer((), "bool", strides=())
        block.emit(check, partial(e.load, flag))
        block.items.append(k.Gate(flag, index))
    if program.updates:
        block.items = _checks_first(block.items)
    for x, buffer in zip(program.results, arrays[len(program.arguments) :]):
        block.emit(x, partial(e.load, buffer))
    block.update(updates)
    plan.items = in_sections(block.items, {state[x]: state[lock] for x, lock in locks.items()})


def _checks_first(items: Sequence[k.Item]) -> list[k.Item]:
    """What no gate needs goes behind the last, where it may write the state in place."""
    needed: set[Buffer] = set()
    written: set[Buffer] = set()
    early, late = list[k.Item](), list[k.Item]()
    for item in reversed(items):
        comes_first = needed.intersection(item.writes) or written.intersection(item.reads)
        if comes_first or k.may_end_call(item):
            early.append(item)
            written.update(buffer for buffer in item.writes if buffer.is_overwritten)
            needed.update(item.reads, written)
        else:
            late.append(item)
    return early[::-1] + late[::-1]


def _outside(x: Node, home: Home, slot: int) -> Buffer:
    return Buffer(x.shape, x.dtype, home, slot, row_major(x.shape), is_overwritten=home == "state")


def _variable(type: Type) -> Buffer:
    """A buffer in the arena that is laid out and written as state is."""
    return Buffer(*type, strides=row_major(type.shape), is_overwritten=True)


def _at_step(reader: Reader, step: Size) -> Reader:
    return lambda at: reader((step, *at))


class _Block:
    """The kernels of a program, or of one loop body."""

    def __init__(
        self,
        constants: Mapping[p.Constant, Buffer],
        names: Iterator[int],
        bucket: k.Bucket,
        rounds: bool,
    ) -> None:
        self.constants, self.names, self.bucket, self.rounds = constants, names, bucket, rounds
        self.indexer = Indexer(names)
        self.items: list[k.Item] = []
        self.buffers: dict[Node, Buffer] = {}
        """The values that may be overwritten where they lie."""

    def lower(
        self,
        roots: Sequence[Node],
        given: Mapping[Node, Reader],
        homes: Mapping[Node, Reader],
        updates: Mapping[Buffer, Node],
        owned: Mapping[Node, Buffer],
        guarded: Sequence[Node] = (),
    ) -> None:
        """Each node of `homes` is computed into the place given.

        One of `updates` is computed into the arena, unless it arises in its buffer as changes to
        the `owned` parameter that lies there.
        """
        marked = with_rounding(roots, list(given), self.bucket) if self.rounds else roots
        expanded = with_expanded_distances(marked, list(given), self.bucket)
        cut = trimmed(with_wide_sums(expanded, list(given), self.bucket))
        plain = with_plain_windows(cut, list(given))
        dense = without_pooled_zeros([plain[x] for x in cut], list(given))
        self.prepared = dict(zip(roots, in_words(dense, list(given), self.bucket)))
        roots = [self.prepared[x] for x in roots]
        nodes, readers = ordered(roots), self.indexer.readers
        copied = section_inputs(nodes, guarded)
        order, self.in_place, early = ownership(nodes, {*roots, *copied}, owned)
        places: dict[Node, Reader | None] = dict.fromkeys([*copied, *early])
        targets = {self.prepared[new]: buffer for buffer, new in updates.items()}
        places |= dict.fromkeys(targets) | {self.prepared[x]: place for x, place in homes.items()}
        contiguous = flattened(nodes)
        stored = stored_nodes(nodes, roots, [*places, *contiguous])
        readers.update(given)
        self.buffers.update(owned)
        results: dict[Node, Sequence[Reader | Buffer]] = {}
        for node in order:
            found: Reader | Buffer | None = None
            match node.op:
                case p.Scan() as op:
                    results[node] = self.scan(node, op)
                case p.While() as op:
                    results[node] = self.repeat(node, op)
                case p.Cond() as op:
                    results[node] = self.choose(node, op)
                case p.Result(index):
                    found = results[node.operands[0]][index]
                case p.Constant() if node.op in self.constants:
                    found = partial(e.load, self.constants[node.op])
                case p.Scatter() as op if (node, 0) in self.in_place:
                    found = self.changed_operands(node)[0]
                    self.scatter(node, op, partial(e.load, found))
            if isinstance(found, Buffer):
                self.buffers[node], readers[node] = found, partial(e.load, found)
            elif found:
                readers[node] = found
            if buffer := self.buffers.get(node):
                # A copy outlives the update of another variable, in whose buffer the value lies.
                stays = buffer not in updates or self.prepared[updates[buffer]] is node
                if not places.get(node) and (stays or node not in places):
                    continue
            if node in places or (node in stored and not self.is_contiguous(node)):
                buffer = Buffer(
                    *node.type, strides=row_major(node.shape) if node in contiguous else None
                )
                place = places.get(node) or partial(e.load, buffer)
                self.compute(node, place)
                if isinstance(node.op, p.Scatter) and node not in readers and not places.get(node):
                    self.buffers[node] = buffer
                readers[node] = place

    def is_contiguous(self, node: Node) -> bool:
        """Whether it is a whole argument, variable or constant, which flattens without a copy."""
        if node not in self.indexer.readers:
            return False
        _, at = loop_axes(node.shape, "i")
        found = self.indexer.read(node, at)
        if found.op != "load" or found.buffer.strides != row_major(node.shape):
            return False
        is_outside = found.buffer.home != "arena" or found.buffer.is_overwritten
        return is_outside and found.indices == at and found.buffer.shape == node.shape

    def emit(self, root: Node, place: Reader) -> None:
        self.copy(self.prepared[root], place)

    def update(self, updates: Mapping[Buffer, Node]) -> None:
        for buffer, new in updates.items():
            if self.buffers.get(self.prepared[new]) is not buffer:
                self.emit(new, partial(e.load, buffer))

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
            case AlongAxis() as op if node not in self.indexer.readers:
                self.items += routine_kernels(node, op, self.indexer, place)
            case p.Concat(axis):
                start: Size = 0
                for x in node.operands:
                    self.copy(x, partial(_shifted, place, axis, start))
                    start += x.shape[axis]
            case p.Scatter() as op if node not in self.indexer.readers:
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

    def changed_operands(self, node: Node) -> dict[int, Buffer]:
        """For each result that starts as an operand, a buffer with that operand to overwrite."""
        found = {}
        for result, index in overwritten(node).items():
            x = node.operands[index]
            if (node, index) in self.in_place and x in self.buffers:
                found[result] = self.buffers[x]
                found[result].is_overwritten = True
            else:
                found[result] = _variable(x.type)
                self.copy(x, partial(e.load, found[result]))
        return found

    def branch(
        self, node: Node, body: Region, results: Sequence[Buffer], owned: Mapping[Node, Buffer]
    ) -> list[k.Item]:
        """The body is lowered as a program is, with the buffers of its results as its state."""
        given: dict[Node, Reader] = {
            inner: partial(e.load, owned[inner])
            if inner in owned
            else partial(self.indexer.read, x)
            for inner, x in zip(body.parameters, node.operands)
        }
        block, updates = (
            _Block(self.constants, self.names, self.bucket, self.rounds),
            dict(zip(results, body.results)),
        )
        block.lower(body.results, given, {}, updates, owned)
        block.update(updates)
        return block.items

    def repeat(self, node: Node, op: p.While) -> list[Buffer]:
        carries = list(self.changed_operands(node).values())
        body = self.branch(node, op.body, carries, dict(zip(op.body.parameters, carries)))
        self.items.append(k.Branch(body, carries[0], repeats=True))
        return carries

    def choose(self, node: Node, op: p.Cond) -> list[Buffer]:
        flag = _variable(node.operands[0].type)
        self.copy(node.operands[0], partial(e.load, flag))
        changed = self.changed_operands(node)
        owned = {op.body.parameters[x]: changed[index] for index, x in overwritten(node).items()}
        results = [changed.get(i) or _variable(type) for i, type in enumerate(op.result_types())]
        for region, wanted in zip(op.branches, (True, False)):
            if body := self.branch(node, region, results, owned):
                self.items.append(k.Branch(body, flag, wanted))
        return results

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

        body = _Block(self.constants, self.names, self.bucket, self.rounds)
        roots = [*op.body.results[: op.carries], *homes]
        body.lower(roots, dict(zip(op.body.parameters, readers)), homes, {}, {})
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
    has_weights = reduction.function == "add" and any(not x.symbols >= axes.keys() for x in reads)
    return count == 1 or (slides and not has_weights)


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
