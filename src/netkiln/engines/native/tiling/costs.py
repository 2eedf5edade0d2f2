"""How a kernel reads memory, and rough cycle counts that rank the ways of tiling it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from netkiln.engines.native import expression as e
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Expr, instructions
from netkiln.engines.native.kernels import Bucket, Kernel, Tiling
from netkiln.engines.native.lower.words import PARTS
from netkiln.engines.native.target import Target
from netkiln.ir.dtypes import itemsize
from netkiln.ir.sizes import Size, coefficient, symbols_of


class Access(NamedTuple):
    """A load or store, with the axes that reach its position through a looked-up index."""

    load: Expr
    indirect: frozenset[str]
    is_looked_up: bool
    """Even an index that moves with no axis is known only inside its lookup."""

    def step(self, axis: str | None) -> Size | None:
        """How far it moves with one step along an axis; None where that varies."""
        if axis is None:
            return 0
        return None if axis in self.indirect else coefficient(self.load.indices[0], axis)

    def moves_with(self, axes: Iterable[str | None]) -> bool:
        return any(axis in self.indirect or axis in self.load.symbols for axis in axes)


def accesses(roots: Sequence[Expr]) -> list[Access]:
    lookups = {x.detail: x.operands[0].symbols for x in e.walk(roots) if x.op == "lookup"}
    return [
        Access(
            x,
            frozenset().union(*(lookups.get(name, ()) for name in x.symbols)),
            not x.symbols.isdisjoint(lookups),
        )
        for x in e.loads(roots)
    ]


class AccessAnalysis:
    """A kernel's extents, at the largest sizes of the bucket, and how its loads move with them."""

    def __init__(self, kernel: Kernel, target: Target, bucket: Bucket) -> None:
        self.kernel, self.target, self.bucket = kernel, target, bucket
        self.extents = {axis: bucket.most(size) for axis, size in kernel.axes.items()}
        self.points = math.prod(self.extents.values())
        places = [store.place for store in kernel.stores]
        self.in_epilogue = accesses(kernel.epilogue) + accesses(places)
        # A term's widest value sets the size of its panels and the lanes of its vectors.
        values = e.walk(kernel.terms) or kernel.expressions
        busiest = [x for x in values if x.op == "load" or x in kernel.terms]
        self.itemsize = max([4, *(itemsize(x.dtype) for x in busiest)])
        self.lanes = target.vector_bytes // self.itemsize
        if kernel.reduction:
            self.conditions, self.term = kernel.reduction.unguarded()
            self.reduced = {axis: bucket.most(size) for axis, size in kernel.reduction.axes.items()}
            self.terms, self.innermost = math.prod(self.reduced.values()), list(self.reduced)[-1]
            self.in_term = accesses([self.term])
            self.has_short_term = all(x.op == "load" for x in self.term.operands)

    def count(self, axes: Iterable[str | None]) -> int:
        return math.prod(self.extents[axis] for axis in axes if axis)

    def stride_bytes(self, access: Access) -> int:
        """From one term to the next."""
        return self.bucket.most(access.step(self.innermost) or 0) * access.load.buffer.itemsize

    def strides_through_memory(self, access: Access) -> bool:
        """Whether each term lies far from the last, over more than the cache holds."""
        stride = self.stride_bytes(access)
        reach = stride * self.reduced[self.innermost]
        return stride >= tuning.FAR_BYTES and reach > self.target.panel_bytes

    def column_operands(self, column: str | None) -> list[Access]:
        return [x for x in self.in_term if x.moves_with([column]) and x.moves_with(self.reduced)]

    def always_in_bounds(self, access: Access) -> bool:
        """Packing ignores guards, so it takes only loads that no guard protects."""
        loops = {*self.extents, *self.reduced}
        protected = any(symbols_of(c) & loops <= access.load.symbols for c in self.conditions)
        nested = [x for x in e.walk([self.term]) if x.op in ("guard", "lookup")]
        return not protected and access.load not in e.loads(nested)


def load_slots(access: Access, axis: str | None, width: int) -> float:
    """The load-port slots that a vector along an axis takes."""
    return 1 if access.step(axis) in (0, 1) else 2.5 * width


def epilogue_cycles(facts: AccessAnalysis, column: str | None) -> float:
    extent = facts.count([column])
    width = min(extent, facts.lanes)
    slots = sum(load_slots(access, column, width) for access in facts.in_epilogue)
    arithmetic = sum(map(instructions, e.walk(facts.kernel.epilogue))) / tuning.ARITHMETIC_PORTS
    return facts.points / extent * (6 + -(-extent // width) * (slots + arithmetic))


class Each:
    """How often one step of a tile does something."""

    ONCE = 0
    ROW = 1
    COLUMN = 2
    CELL = ROW | COLUMN


class TileCosts:
    """The costs of the tiles of one form, which fixes all but their rows and span."""

    def __init__(self, facts: AccessAnalysis, form: Tiling) -> None:
        assert facts.kernel.reduction
        self.facts, self.form = facts, form
        self.rows, self.columns = facts.count(form.rows), facts.count([form.column])
        self.slots, self.held, self.arithmetic = ([0.0] * (Each.CELL + 1) for _ in range(3))
        self.packing = self.read_in_place = self.far_lines = 0.0
        for access in facts.in_term:
            self.add_load(access)
        nodes = e.walk([facts.term])
        for x in nodes:
            self.arithmetic[self.how_often(x.symbols)] += instructions(x)
            if x.op == "lookup":
                self.arithmetic[self.how_often(x.operands[0].symbols)] += tuning.LOOKUP
        is_sum = facts.kernel.reduction.function == "add"
        if not (is_sum and facts.term.detail in ("multiply", *PARTS)):  # each is one instruction
            self.arithmetic[Each.CELL] += 1 if is_sum else 3
        functions = [x.detail for x in nodes if x.op == "apply"]
        self.temporaries = min(4, len(functions) + functions.count("abs")) or 1  # abs has a mask

    def how_often(self, axes: frozenset[str]) -> int:
        by_row = not axes.isdisjoint(self.form.rows)
        return Each.ROW * by_row + Each.COLUMN * (self.form.column in axes)

    def add_load(self, access: Access) -> None:
        facts, form = self.facts, self.form
        each = self.how_often(access.indirect | access.load.symbols)
        is_invariant = not access.moves_with([facts.innermost])
        self.held[each] += is_invariant or each == Each.COLUMN
        if access.load in form.panels:
            self.slots[each] += 1
            copies = facts.count(facts.extents.keys() & access.load.symbols - {form.column})
            self.packing += self.packing_cycles(access) * (0.05 if form.packs_once else copies)
        elif not is_invariant:
            along = facts.innermost if form.along_terms else form.column
            self.slots[each] += load_slots(access, along, form.width)
            self.read_in_place += each == Each.COLUMN and not form.along_terms
            self.far_lines += each == Each.ROW and facts.strides_through_memory(access)

    def packing_cycles(self, access: Access) -> float:
        """For each vector."""
        facts, form = self.facts, self.form
        if access.step(form.column) == 1:
            return 2
        in_squares = form.width == form.lanes <= facts.reduced[facts.innermost]
        return 4 if in_squares and access.step(facts.innermost) == 1 else 1.5 * form.width

    def cycles(self, rows: int, span: int) -> float | None:
        """For the whole kernel; None if the tile does not fit the registers or the cache."""
        facts, form = self.facts, self.form
        vectors = span if form.along_terms else -(-span // form.width)
        cells, vector_bytes = rows * vectors, form.width * facts.itemsize
        slots, held, arithmetic = [
            once + by_row * rows + by_column * vectors + by_cell * cells
            for once, by_row, by_column, by_cell in (self.slots, self.held, self.arithmetic)
        ]
        if rows == 1:  # the columns' operand goes straight from memory into the arithmetic
            held -= vectors * min(self.held[Each.COLUMN], 1)
        held -= min(self.held[Each.CELL], 1)  # one invariant may come from the stack likewise
        if cells > 1 and cells + held + self.temporaries > facts.target.registers:
            return None
        if facts.terms * vectors * vector_bytes * len(form.panels) > facts.target.panel_bytes:
            return None

        ports = max(arithmetic / tuning.ARITHMETIC_PORTS, slots / tuning.LOAD_PORTS)
        step = max(ports, tuning.LATENCY) + 0.03 * slots
        step += 0.2 if facts.has_short_term else 1  # the counters; a short term's loop is unrolled
        if facts.terms * self.columns * facts.itemsize > tuning.FIRST_CACHE_BYTES:
            step = max(step, self.slots[Each.COLUMN] * vectors * vector_bytes / tuning.L2_BYTES)
            # A narrow slice of each long row makes poor use of the caches.
            step += 0.3 * self.read_in_place * vectors * (span < self.columns)
        steps, overhead = facts.terms, 12.0 + cells + (len(form.rows) > 1) * 4 * rows
        if form.along_terms:
            inner = facts.reduced[facts.innermost]
            steps = steps // inner * -(-inner // form.width)
            overhead += cells * 1.5 * form.width.bit_length()
        else:  # an operand that differs in every cell streams best along few, long rows
            step += 0.5 * rows * self.slots[Each.CELL]

        column_tiles = -(-self.columns // span)
        tiles = facts.points // (self.rows * self.columns) * column_tiles * -(-self.rows // rows)
        packing = self.packing * facts.terms * vectors * column_tiles
        packing += tuning.FAR_LINE * self.far_lines * facts.terms * tiles / column_tiles
        return form.cycles + packing + tiles * (overhead + steps * step)
