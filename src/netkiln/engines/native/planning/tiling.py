"""Choose how a kernel's loops map onto vectors, registers and caches.

Every kernel has one shape. Its *column* axis is the one along which results are stored in vectors.
Its *row* axes are those that the columns' operand does not depend on, so that a tile of rows by
columns shares its loads. All other axes are *outer*. A *unit* of work is one tile of rows by one
block of columns, and threads share a kernel by units.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning import costs
from netkiln.engines.native.planning.costs import Access, accesses
from netkiln.engines.native.schedule import Bucket, Kernel
from netkiln.engines.native.target import KIB, Target
from netkiln.ir.sizes import Size, ceil_div, product, symbols_of

MAX_BLOCK = 512
MAX_ELEMENTWISE_BLOCK = 1024
MIN_GROUP_ROWS = 128
MAX_TILE_ROWS = 12
MAX_ROW_POINTERS = 8
FIRST_CACHE_BYTES = 16 * KIB
STRIP_BYTES = 96 * KIB


@dataclass(frozen=True)
class Tiling:
    column: str | None
    lanes: int
    """Elements in a whole vector."""
    block: int
    """Columns in a unit."""
    cycles: float
    rows: tuple[str, ...] = ()
    tile_rows: int = 1
    groups: int = 1
    """Runs of rows that each go through all blocks, so that a thread keeps to its own examples."""
    span: int = 1
    """Columns in a tile. A last tile that would stick out is shifted back, as is one of rows."""
    width: int = 1
    """Elements in an accumulator."""
    along_terms: bool = False
    """Accumulators run along the innermost reduced axis, one a column, as in a dot product."""
    panels: tuple[Expr, ...] = ()
    """Loads that are copied, for a block of columns, into the order in which tiles read them."""
    packs_once: bool = False
    """The panels are the same at each step of a loop, and are made before it."""
    strips: tuple[Expr, ...] = ()
    """Loads that are copied likewise for a tile of rows."""
    prefetched: tuple[Expr, ...] = ()
    """Loads and stores of the epilogue that would otherwise wait for memory."""

    @property
    def offsets(self) -> list[int]:
        """The first column of each accumulator in a row of the tile."""
        if self.along_terms:
            return list(range(self.span))
        return [min(start, self.span - self.width) for start in range(0, self.span, self.width)]

    def digits(self, kernel: Kernel) -> dict[str, Size]:
        """What a unit's number counts, slowest first. Panels change only up to "block"."""
        outer = {k: s for k, s in kernel.axes.items() if k != self.column and k not in self.rows}
        blocks = {"block": ceil_div(kernel.axes[self.column], self.block) if self.column else 1}
        if not self.rows:
            return outer | blocks
        assert kernel.reduction
        in_panels = symbols_of(*kernel.reduction.axes.values()).union(
            *(x.symbols for x in self.panels)
        )
        early = {k: s for k, s in outer.items() if k in in_panels or k not in kernel.steering_axes}
        tiles = ceil_div(product(kernel.axes[axis] for axis in self.rows), self.tile_rows)
        tiles = ceil_div(tiles, self.groups)
        return early | {"group": self.groups} | blocks | {"tile": tiles} | outer


def choose_tiling(
    kernel: Kernel, target: Target, bucket: Bucket, steady: Collection[Expr] = ()
) -> Tiling:
    """`steady` loads read the same values at each step of the loop that the kernel is in."""
    planner = _Planner(kernel, target, bucket, steady)
    columns: list[str | None] = [
        a for a in list(kernel.axes)[::-1] if a not in kernel.steering_axes
    ]
    columns = columns or [None]
    if kernel.reduction is None:
        return min(map(planner.elementwise, columns), key=lambda tiling: tiling.cycles)
    options = (tiling for column in columns for tiling in planner.tiles(column))
    return planner.blocked(min(options, key=lambda tiling: tiling.cycles))


class _Planner:
    def __init__(
        self, kernel: Kernel, target: Target, bucket: Bucket, steady: Collection[Expr]
    ) -> None:
        self.kernel, self.target, self.bucket, self.steady = kernel, target, bucket, steady
        self.extents = {axis: bucket.most(size) for axis, size in kernel.axes.items()}
        self.points = math.prod(self.extents.values())
        places = [store.place for store in kernel.stores]
        self.in_epilogue = accesses(kernel.epilogue) + accesses(places)
        self.epilogue_instructions = sum(map(costs.instructions, e.walk(kernel.epilogue)))
        busiest = kernel.terms or [x for x in kernel.expressions if x.op == "load"]
        self.itemsize = max([4, *(np.dtype(x.dtype).itemsize for x in busiest)])
        self.lanes = target.vector_bytes // self.itemsize
        if kernel.reduction:
            self.conditions, self.term = kernel.reduction.unguarded()
            self.reduced = {axis: bucket.most(size) for axis, size in kernel.reduction.axes.items()}
            self.terms, self.innermost = math.prod(self.reduced.values()), list(self.reduced)[-1]
            self.in_term = accesses([self.term])

    def elementwise(self, column: str | None) -> Tiling:
        extent = self.extents[column] if column else 1
        return Tiling(column, self.lanes, min(extent, MAX_ELEMENTWISE_BLOCK), self.epilogue(column))

    def epilogue(self, column: str | None) -> float:
        extent = self.extents[column] if column else 1
        width = min(extent, self.lanes)
        slots = sum(access.slots(column, width) for access in self.in_epilogue)
        per_vector = slots + self.epilogue_instructions / costs.ARITHMETIC_PORTS
        return self.points / extent * (6 + -(-extent // width) * per_vector)

    def rows_for(self, column: str | None) -> tuple[str, ...]:
        free = [a for a in self.extents if a != column and a not in self.kernel.steering_axes]
        shared = (x for x in self.in_term if x.moves_with([column]) and x.moves_with(self.reduced))
        choices = [tuple(axis for axis in free if not x.moves_with([axis])) for x in shared]
        return max(
            choices, key=lambda rows: math.prod(map(self.extents.__getitem__, rows)), default=()
        )

    def tiles(self, column: str | None) -> Iterator[Tiling]:
        """Every tile that fits the registers, with its cost."""
        least = self.bucket.least(self.kernel.axes[column]) if column else 1
        every_row = self.rows_for(column)
        epilogue = self.epilogue(column)
        for rows in dict.fromkeys([every_row, every_row[-1:]]):
            row_count = self.bucket.least(product(self.kernel.axes[axis] for axis in rows))
            fixed = len(rows) == 1 and all(isinstance(x.step(rows[0]), int) for x in self.in_term)
            most_rows = min(row_count, MAX_TILE_ROWS if fixed else MAX_ROW_POINTERS)
            base = Tiling(column, self.lanes, 0, epilogue, rows)
            for form in self.forms(base, least):
                tally = _Tally(self, form)
                step = 1 if form.along_terms else form.width
                for span in dict.fromkeys(min(least, step * count) for count in range(1, 9)):
                    for tile_rows in range(1, most_rows + 1):
                        cycles = tally.cycles(tile_rows, span)
                        if cycles is None:
                            break
                        yield replace(form, tile_rows=tile_rows, span=span, cycles=cycles)

    def forms(self, base: Tiling, least_columns: int) -> Iterator[Tiling]:
        plain = replace(base, width=min(self.lanes, least_columns))
        yield plain
        panels = tuple(x.load for x in self.in_term if self.can_pack(x, base))
        if (
            panels
            and self.terms * self.lanes * len(panels) * self.itemsize <= self.target.panel_bytes
        ):
            once = all(self.can_pack_once(x, base) for x in panels)
            yield replace(plain, panels=panels, packs_once=once)
        if self.innermost in symbols_of(*self.conditions):
            return
        # One long sum keeps the ports busy only with an accumulator of several vectors.
        widest = min(self.reduced[self.innermost], self.lanes * (1 if base.column else 4))
        yield replace(base, along_terms=True, width=1 << widest.bit_length() - 1)

    def can_pack(self, access: Access, tiling: Tiling) -> bool:
        moves = access.moves_with([tiling.column]) and access.moves_with(self.reduced)
        shared = bool(tiling.rows) and not access.moves_with(tiling.rows)
        reused = shared or self.can_pack_once(access.load, tiling)
        return moves and reused and self.always_in_bounds(access)

    def can_pack_once(self, load: Expr, tiling: Tiling) -> bool:
        others = self.extents.keys() - {tiling.column}
        return (
            load in self.steady
            and others.isdisjoint(load.symbols)
            and not self.kernel.steering_axes
        )

    def always_in_bounds(self, access: Access) -> bool:
        """Packing ignores guards, so it takes only loads that no guard protects."""
        loops = {*self.extents, *self.reduced}
        protected = any(symbols_of(c) & loops <= access.load.symbols for c in self.conditions)
        nested = [x for x in e.walk([self.term]) if x.op in ("guard", "lookup")]
        return not protected and access.load not in e.loads(nested)

    def blocked(self, tiling: Tiling) -> Tiling:
        """Size the block so that its operand stays in the second-level cache."""
        if tiling.column is None:
            return replace(tiling, block=1)
        tiles = -(-self.extents[tiling.column] // tiling.span)
        shared = [
            x for x in self.in_term if x.moves_with([tiling.column]) and x.moves_with(self.reduced)
        ]
        tile_bytes = self.terms * len(tiling.offsets) * self.itemsize * max(1, len(shared))
        tile_bytes *= 1 if tiling.along_terms else tiling.width
        widest = MAX_BLOCK if tiling.rows else 4 * self.lanes
        fitting = max(1, min(self.target.panel_bytes // tile_bytes, widest // tiling.span))
        blocks = -(-tiles // fitting)
        # Each group packs the panels again, which costs little if it has more rows than they do.
        rows = math.prod(self.extents[axis] for axis in tiling.rows)
        groups = 1 << max(0, min(rows // max(MIN_GROUP_ROWS, self.terms), 16).bit_length() - 1)
        if tiling.panels and not tiling.packs_once and tiles * tile_bytes > 4 * FIRST_CACHE_BYTES:
            if rows * self.extents[tiling.column] == self.points and groups == 1:
                blocks += blocks % 2  # so that two threads do not pack the same panel
        tiling = replace(tiling, groups=groups if blocks > 1 else 1)
        per_block = -(-tiles // blocks)
        strips = tuple(
            x.load for x in self.in_term if per_block > 2 and self.wants_strip(x, tiling)
        )
        if self.terms * tiling.tile_rows * len(strips) * self.itemsize > STRIP_BYTES:
            strips = ()
        prefetched = tuple(
            dict.fromkeys(x.load for x in self.in_epilogue if self.is_cold(x, tiling))
        )
        return replace(tiling, block=per_block * tiling.span, strips=strips, prefetched=prefetched)

    def is_cold(self, access: Access, tiling: Tiling) -> bool:
        large = self.points * self.itemsize >= self.target.panel_bytes // 2 and self.terms >= 16
        streams = access.step(tiling.column) == 1 and access.moves_with(tiling.rows)
        return large and streams and not access.indirect

    def wants_strip(self, access: Access, tiling: Tiling) -> bool:
        """A tile that takes a few elements from each of many lines soon loses them from cache."""
        if len(tiling.rows) != 1 or tiling.along_terms or access.moves_with([tiling.column]):
            return False
        step = access.step(self.innermost)
        far = step is not None and self.bucket.most(step) * self.itemsize >= 256
        many = self.terms >= 64
        return far and many and access.step(tiling.rows[0]) == 1 and self.always_in_bounds(access)


class _Tally:
    """What one step of a reduction does, by whether it is done for each row, column, or both."""

    def __init__(self, planner: _Planner, form: Tiling) -> None:
        self.planner, self.form = planner, form
        self.rows = math.prod(planner.extents[axis] for axis in form.rows)
        self.columns = planner.extents[form.column] if form.column else 1
        vector_axis = planner.innermost if form.along_terms else form.column
        self.slots, self.held, self.arithmetic = ([0.0] * 4 for _ in range(3))
        self.packing = self.streamed = 0.0
        for access in planner.in_term:
            kind = access.moves_with(form.rows) + 2 * access.moves_with([form.column])
            invariant = not access.moves_with([planner.innermost])
            self.held[kind] += invariant or kind == 2
            if access.load in form.panels:
                self.slots[kind] += 1
                self.packing += self.packing_cycles(access) * (0.05 if form.packs_once else 1)
            elif not invariant:
                self.slots[kind] += access.slots(vector_axis, form.width)
                self.streamed += kind == 2 and not form.along_terms
        nodes = e.walk([planner.term])
        for x in nodes:
            kind = (not x.symbols.isdisjoint(form.rows)) + 2 * (form.column in x.symbols)
            self.arithmetic[kind] += costs.instructions(x)
        assert planner.kernel.reduction
        function = planner.kernel.reduction.function
        if function != "add" or planner.term.detail != "multiply":
            self.arithmetic[3] += 1 if function == "add" else 3
        self.temporaries = min(4, sum(x.op == "apply" for x in nodes)) or 1

    def packing_cycles(self, access: Access) -> float:
        """For each vector."""
        if access.step(self.form.column) == 1:
            return 2
        transposable = (
            self.form.width == self.form.lanes <= self.planner.reduced[self.planner.innermost]
        )
        return (
            4
            if transposable and access.step(self.planner.innermost) == 1
            else 1.5 * self.form.width
        )

    def cycles(self, rows: int, span: int) -> float | None:
        """For the whole kernel; None if the tile does not fit the registers."""
        planner, form = self.planner, self.form
        vectors = span if form.along_terms else -(-span // form.width)
        counts = (1, rows, vectors, rows * vectors)
        held = sum(n * count for n, count in zip(self.held, counts))
        if rows == 1:
            held -= vectors * min(self.held[2], 1)
        if counts[3] + held + self.temporaries > planner.target.registers and counts[3] > 1:
            return None
        tile_bytes = planner.terms * vectors * form.width * planner.itemsize
        if form.panels and tile_bytes * len(form.panels) > planner.target.panel_bytes:
            return None
        slots = sum(n * count for n, count in zip(self.slots, counts))
        arithmetic = sum(n * count for n, count in zip(self.arithmetic, counts))
        busy = max(arithmetic / costs.ARITHMETIC_PORTS, slots / costs.LOAD_PORTS)
        step = max(busy, costs.LATENCY) + 0.03 * slots + 0.2
        if planner.terms * self.columns * planner.itemsize > FIRST_CACHE_BYTES:
            step = max(
                step, self.slots[2] * vectors * form.width * planner.itemsize / costs.L2_BYTES
            )
        # An operand read in place, a narrow slice of each long row, makes poor use of the caches.
        if (
            span < self.columns
            and planner.terms * self.columns * planner.itemsize > FIRST_CACHE_BYTES
        ):
            step += 0.3 * self.streamed * vectors
        inner = planner.reduced[planner.innermost]
        steps = planner.terms
        overhead = 12.0 + counts[3] + (len(form.rows) > 1) * 4 * rows
        if not form.along_terms:
            # An operand that differs in every cell streams best along few, long rows.
            step += 0.5 * rows * self.slots[3]
        else:
            steps = steps // inner * -(-inner // form.width)
            overhead += counts[3] * 1.5 * form.width.bit_length()
        outer = planner.points // (self.rows * self.columns)
        column_tiles = -(-self.columns // span)
        tiles = outer * column_tiles * -(-self.rows // rows)
        in_panels = frozenset().union(*(x.symbols for x in form.panels)) - {form.column}
        panels = math.prod(size for axis, size in planner.extents.items() if axis in in_panels)
        packing = self.packing * planner.terms * vectors * column_tiles * panels
        return form.cycles + packing + tiles * (overhead + steps * step)
