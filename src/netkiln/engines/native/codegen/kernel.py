"""One kernel as an LLVM function that runs a range of the units of its launch grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from netkiln.engines.native import tuning
from netkiln.engines.native.codegen import arithmetic, dots
from netkiln.engines.native.codegen.builder import Value, Values, constant
from netkiln.engines.native.codegen.matrices import MatrixGenerator
from netkiln.engines.native.codegen.memory import KernelBuilder, Point, Position, Storage, in_lanes
from netkiln.engines.native.codegen.packing import Panel, Strip, transposed_square
from netkiln.engines.native.codegen.routines import generate_routine
from netkiln.engines.native.expression import Buffer, Expr, walk
from netkiln.engines.native.interface import SCRATCH_BYTES
from netkiln.engines.native.kernels import APART, Bucket, Kernel, MatrixTiling, Packer, Plan, Tiling
from netkiln.engines.native.lower.indexing import unravel
from netkiln.engines.native.lower.routines import Routine
from netkiln.engines.native.lower.words import PARTS
from netkiln.engines.native.target import Target
from netkiln.ir.dtypes import FLOATS, itemsize
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Size, ceil_div, maximum, minimum, product, substitute, symbols_of

SIGNATURE = "(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)"


class KernelCode(NamedTuple):
    body: str
    declarations: set[str]
    arguments: list[Buffer | str]
    units: Size
    scratch_bytes: int


def generate_kernel(kernel: Kernel, plan: Plan, journal: Buffer | None = None) -> KernelCode:
    """A scatter with a `journal` saves there what it is about to overwrite."""
    if isinstance(kernel, Routine):
        b = generate_routine(kernel, plan)
        return KernelCode(f"{b.text()}\nret void", b.declarations, b.arguments, 1, b.scratch_bytes)
    generator = _Generator(kernel, plan.tilings[kernel], plan.target, plan.bucket)
    generator.b.journal = journal
    generator.all_units()
    b = generator.b
    if kernel.reduction and isinstance(generator.tiles, MatrixGenerator):
        generator.tiles.release()
    assert b.scratch_bytes <= SCRATCH_BYTES, generator.tiling
    units = product(generator.grid.values())
    return KernelCode(f"{b.text()}\nret void", b.declarations, b.arguments, units, b.scratch_bytes)


class _Generator:
    def __init__(self, kernel: Kernel, tiling: Tiling, target: Target, bucket: Bucket) -> None:
        self.kernel, self.tiling = kernel, tiling
        self.b = b = KernelBuilder(target, bucket, kernel.writes if kernel.scatters else ())
        self.grid = tiling.grid(kernel)
        self.columns = kernel.axes[tiling.column] if tiling.column else 1
        if kernel.reduction or tiling.turned:
            kind = TileGenerator if kernel.reduction else SquareGenerator
            is_matrix = isinstance(tiling, MatrixTiling)
            self.tiles: Any = (MatrixGenerator if is_matrix else kind)(b, kernel, tiling)
            self.reduced = tiling.turned or Expr("reduced", kernel.terms[0].dtype)
            # A shifted tile may start before its block, so each row of results has a margin.
            self.margin = -(-tiling.span // 16) * 16
            self.pitch = self.margin + -(-tiling.block // 16) * 16
            self.apart = kernel.reduction.axes.get(APART, 1) if kernel.reduction else 1
            self.plane = tiling.tile_rows * self.pitch
            size = bucket.most(self.apart) * self.plane * itemsize(self.reduced.dtype)
            self.results = b.scratch(self.reduced.dtype, size)

    def all_units(self) -> None:
        """Division finds the grid's slow indices once for each run of the fastest."""
        b = self.b
        begin, end = (b.named(Value(name, "int64")) for name in ("%begin", "%end"))
        moving = {name: b.fixed(size) for name, size in self.grid.items() if size != 1}
        still = dict.fromkeys(self.grid, 0)
        if not moving:
            self.unit(still)
            return
        fastest, count = moving.popitem()

        def run(number: Size, _: Values) -> None:
            slow = dict(zip(moving, map(b.fixed, unravel(number, tuple(moving.values())))))
            start, stop = maximum(begin - number * count, 0), minimum(end - number * count, count)
            b.count(start, stop, lambda index, _: self.unit({**still, **slow, fastest: index}))

        if moving:
            b.count(begin // count, ceil_div(end, count), run)
        else:
            b.count(begin, end, lambda index, _: self.unit({**still, fastest: index}))

    def unit(self, ids: Position) -> None:
        at = {axis: index for axis, index in ids.items() if axis in self.kernel.axes}
        first = ids["block"] * self.tiling.block
        if isinstance(self.kernel, Packer):
            for place, x in self.kernel.stores:
                panel = Panel(self.b, x, self.kernel.terms_axes, self.tiling, place.buffer)
                panel.move_to(ids["block"])
                panel.fill(at, *self.column_tiles(first))
        elif self.kernel.reduction or self.tiling.turned:
            tile = ids.get("group", 0) * self.grid.get("tile", 1) + ids.get("tile", 0)
            row = self.b.fixed(tile) * self.tiling.tile_rows
            # The last group may have tiles to spare.
            rows = product(self.kernel.axes[axis] for axis in self.tiling.rows)
            exists = [rows - 1 - row] if self.tiling.groups > 1 else []
            self.b.only_if(exists, lambda: self.reduce_block(ids, at, row, first))
        else:
            self.finish_row(at, first)

    def block_length(self, first: Size) -> Size:
        if self.b.bucket.most(self.columns) <= self.tiling.block:
            return self.columns
        if self.columns % self.tiling.block == 0:
            return self.tiling.block
        return self.b.fixed(minimum(self.tiling.block, self.columns - first))

    def shifted(self, start: Size, size: int, extent: Size) -> Size:
        """The start of a tile, moved back if it would stick out."""
        return start if extent % size == 0 else self.b.fixed(minimum(start, extent - size))

    def column_tiles(self, first: Size) -> tuple[Size, Callable[[Size], Size]]:
        """The number of tiles in the block from column `first` on, and where each starts."""
        span = self.tiling.span
        count = ceil_div(self.block_length(first), span)
        return count, lambda tile: self.shifted(first + tile * span, span, self.columns)

    def reduce_block(self, ids: Position, at: Position, new_row: Size, first: Size) -> None:
        b, tiling = self.b, self.tiling
        row_shape = tuple(self.kernel.axes[axis] for axis in tiling.rows)
        first_row = self.shifted(new_row, tiling.tile_rows, product(row_shape))
        tiles, first_column = self.column_tiles(first)

        def row_position(row: Size) -> dict[str, Size]:
            row = b.fixed(row) if len(row_shape) > 1 else row
            return dict(zip(tiling.rows, unravel(row, row_shape)))

        def fill_panels() -> None:
            for panel in self.tiles.panels:
                panel.fill(at, tiles, first_column)

        def one_tile(tile: Size, _: Values) -> None:
            column = first_column(tile)
            rows = [row_position(first_row + row) for row in range(tiling.tile_rows)]
            self.prefetch_epilogue([{**at, **row} for row in rows], column)

            def one_step(step: Size, _: Values) -> None:
                totals = iter(self.tiles.reduce({**at, APART: step}, rows, column, tile))
                start = step * self.plane + self.margin + column - first
                for row in range(tiling.tile_rows):
                    for offset in tiling.offsets:
                        total, place = next(totals), start + (row * self.pitch + offset)
                        b.store(total, self.results, in_lanes(place), total.width)

            b.count(0, self.apart, one_step)

        def clear(width: int, start: Size, _: Values) -> None:
            zero = constant(0, self.reduced.dtype)
            b.store(zero, self.results, in_lanes(self.margin + start), width)

        def one_row(row: Size, _: Values) -> None:
            position = {**at, **row_position(first_row + row)}
            later = {**at, **row_position(first_row + row + tiling.tile_rows)}
            self.finish_row(position, first, row * self.pitch + self.margin, later)

        for panel in self.tiles.panels:
            panel.move_to(ids["block"])
        if tiling.panels and not tiling.packs_once:
            b.when(self.panels_are_stale(ids), fill_panels)
        for strip in self.tiles.strips:
            strip.fill(at, first_row)
        if tiling.flag and tiling.along_terms:
            b.in_vectors(tiles, tiling.lanes, lambda width: partial(clear, width))
            b.where_set(tiles, _flags(b, tiling, at, str(tiling.column), first), one_tile)
        else:
            b.count(0, tiles, one_tile)
        b.count(new_row - first_row, tiling.tile_rows, one_row)

    def prefetch_epilogue(self, rows: Sequence[Position], column: Size) -> None:
        """Fetch what the stores will touch while the tile is still being reduced."""
        axis = str(self.tiling.column)
        for x in self.tiling.prefetched:
            for row in rows:
                self.b.prefetch(x, {**row, axis: column}, axis, self.tiling.span)

    def panels_are_stale(self, ids: Position) -> Value:
        """Compare, then replace, the number that the scratch memory starts with."""
        number: Size = 0
        for name, size in self.grid.items():
            number = number * size + ids[name]
            if name == "block":
                break
        b, header = self.b, Storage(Value("%scratch", "pointer"), "int64")
        held, wanted = b.load(header, 0), b.integer(number)
        b.store(wanted, header, 0)
        return b.binary("icmp ne", held, wanted)

    def finish_row(
        self,
        at: Position,
        first: Size,
        results: Size | None = None,
        later: Position | None = None,
    ) -> None:
        """Evaluate the stores along one row of a block, and prefetch for the row `later`."""
        b, tiling = self.b, self.tiling

        def vector(width: int, start: Size, _: Values) -> None:
            here = {**at, tiling.column: in_lanes(first + start)} if tiling.column else at
            given = {}
            if results is not None:
                for x in self.kernel.expressions:
                    if x is self.reduced or x.op == "reduced":
                        step = x.indices[0] if x is not self.reduced else 0
                        place = results + start + step * self.plane
                        given[x] = b.load(self.results, in_lanes(place), width)
            if later is not None and tiling.column:
                for x in tiling.prefetched_early:
                    b.prefetch(x, {**later, tiling.column: first + start}, tiling.column, width)
            point = Point(b, here, width, given)
            values = [point.value(store.value) for store in self.kernel.stores]
            for store, value in zip(self.kernel.stores, values):
                point.store(store, value)

        width = tiling.lanes * tiling.interleave
        b.in_vectors(self.block_length(first), width, lambda w: partial(vector, w))


def _flags(
    b: KernelBuilder, tiling: Tiling, at: Position, axis: str, start: Size = 0
) -> Callable[[Size, int], Value]:
    flag = tiling.flag
    assert flag
    return lambda first, width: Point(b, {**at, axis: in_lanes(start + first)}, width).value(flag)


class SquareGenerator:
    """Stands in for a reduction, and gives the tiles of the load that is `turned`."""

    def __init__(self, b: KernelBuilder, kernel: Kernel, tiling: Tiling) -> None:
        self.b, self.tiling, self.panels, self.strips = b, tiling, list[Panel](), list[Strip]()

    def reduce(self, at: Position, rows: Sequence[Position], column: Size, tile: Size) -> Values:
        tiling, ((axis, row),) = self.tiling, rows[0].items()
        assert tiling.column and tiling.turned
        places = ({**at, axis: in_lanes(row), tiling.column: column + n} for n in range(len(rows)))
        columns = [Point(self.b, place, len(rows)).value(tiling.turned) for place in places]
        return transposed_square(self.b, columns)


class TileGenerator:
    """The one generator of register-tiled reductions.

    Dense and convolutional layers, their gradients, attention, pairwise distances and plain sums
    all differ only in their term and its strides.
    """

    def __init__(self, b: KernelBuilder, kernel: Kernel, tiling: Tiling) -> None:
        reduction = kernel.reduction
        assert reduction
        self.b, self.tiling = b, tiling
        self.function, self.axes = reduction.function, reduction.axes
        self.conditions, self.term = reduction.unguarded()
        self.term = self.term.operands[1] if tiling.flag else self.term
        self.panels = [Panel(b, x, self.axes, tiling, kernel.packed.get(x)) for x in tiling.panels]
        self.strips = [Strip(b, x, self.axes, tiling) for x in tiling.strips]
        self.nothing = identity(self.function, self.term.dtype)
        self.start = constant(self.nothing, self.term.dtype, tiling.width)
        self.is_float_sum = self.function == "add" and self.term.dtype in FLOATS
        self.subtracts = any(x.detail == "subtract" for x in walk([self.term]))

    def reduce(self, at: Position, rows: Sequence[Position], column: Size, tile: Size) -> Values:
        """One result for each row and each of the tiling's offsets, from `column` on."""
        b, tiling, names = self.b, self.tiling, [axis for axis in self.axes if axis != APART]
        first = column if tiling.along_terms else in_lanes(column)
        starts = [{tiling.column: first + x} if tiling.column else {} for x in tiling.offsets]

        def nest(depth: int, at: Position, totals: Values) -> Values:
            """Each condition is tested in the outermost loop that decides it."""
            later, just_bound = set(names[depth:]), names[depth - 1 : depth]
            decided = (
                substitute(condition, at)
                for condition in self.conditions
                if later.isdisjoint(symbols_of(condition))
                and symbols_of(condition) >= {*just_bound}
            )
            return b.only_if(decided, lambda: descend(depth, at, totals), totals)

        def descend(depth: int, at: Position, totals: Values) -> Values:
            if depth == len(names):
                return step(at, tiling.width, totals)
            axis, extent = names[depth], substitute(self.axes[names[depth]], at)
            if tiling.along_terms and axis == names[-1]:
                return b.in_vectors(extent, tiling.width, lambda w: partial(vector, at, w), totals)

            def deeper(index: Size, totals: Values) -> Values:
                return nest(depth + 1, {**at, axis: index}, totals)

            if tiling.flag and axis == names[-1]:
                return b.where_set(extent, _flags(b, tiling, at, axis), deeper, totals)
            return b.unrolled(extent, tiling.unroll if axis == names[-1] else 1, deeper, totals)

        def vector(at: Position, width: int, first: Size, totals: Values) -> Values:
            return step({**at, names[-1]: in_lanes(first)}, width, totals)

        def step(at: Position, width: int, totals: Values) -> Values:
            for x in tiling.streamed:
                ahead = {str(tiling.column): column + tuning.PREFETCH_BYTES // x.buffer.itemsize}
                b.prefetch(x, {**at, **rows[0], **ahead}, str(tiling.column), tiling.span)
            vectors = range(len(tiling.offsets))
            shared = [{p.load: p.value(at, tile, n) for p in self.panels} for n in vectors]
            results, remaining = [], iter(totals)
            for number, row in enumerate(rows):
                own = {strip.load: strip.value(at, number) for strip in self.strips}
                for start, given in zip(starts, shared):
                    point = Point(b, {**at, **row, **start}, width, given | own)
                    results.append(self.add_term(point, next(remaining)))
                    for x, value in point.known.items():  # so the other cells need not ask
                        if tiling.column not in x.symbols:
                            own[x] = value
                        elif x.symbols.isdisjoint(tiling.rows):
                            given[x] = value
            return results

        totals = nest(0, at, [self.start] * (len(rows) * len(tiling.offsets)))
        if tiling.along_terms:
            return [arithmetic.across_lanes(b, self.function, total) for total in totals]
        return totals

    def add_term(self, point: Point, total: Value) -> Value:
        b = self.b
        if point.width == total.width and self.term.detail in PARTS:
            words = map(point.value, self.term.operands)
            return dots.add_dot(b, b.target, self.term.detail, total, *words)
        if point.width == total.width:
            return arithmetic.accumulate(b, self.function, total, *self.factors(point))
        # The end of a dot product fills only some lanes.
        term, lanes = b.splat(point.value(self.term), point.width), range(total.width)
        if point.width == 1:
            widened = b.insert(self.start, term, 0)
        else:
            start = constant(self.nothing, term.dtype, term.width)
            widened = b.shuffle(term, start, [min(lane, term.width) for lane in lanes])
        return arithmetic.accumulate(b, self.function, total, widened)

    def factors(self, point: Point) -> Values:
        """The term, or two values whose product it is."""
        if self.is_float_sum and self.term.detail == "multiply":
            return [*map(point.value, self.term.operands)]
        if self.is_float_sum and self.subtracts and self.b.target.has_avx2:
            # The adders are busy with the term, so the multipliers sum it, with the same bits.
            one = self.b.intrinsic("arithmetic.fence", constant(1, self.term.dtype))
            return [point.value(self.term), one]
        return [point.value(self.term)]
