"""Copies of an operand in the thread's scratch memory, in the order in which tiles read it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import tuning
from netkiln.engines.native.codegen.builder import Value, Values
from netkiln.engines.native.codegen.memory import KernelBuilder, Point, Position, in_lanes
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.kernels import Tiling
from netkiln.ir.sizes import Size, coefficient, minimum, product, row_major, substitute, total


class Packed:
    """An array of [tile][term][`run` elements] for one load."""

    def __init__(
        self,
        b: KernelBuilder,
        load: Expr,
        terms: Position,
        tiles: int,
        run: int,
        packed: Buffer | None = None,
    ) -> None:
        self.b, self.load, self.terms = b, load, terms
        self.first_tile: Size = 0
        shape = (tiles, *map(b.bucket.most, terms.values()), run)
        self.tile_stride, *self.strides, _ = row_major(shape)
        size = b.bucket.most(product(shape)) * load.buffer.itemsize
        self.region = b.region(packed) if packed else b.scratch(load.dtype, size)

    def position(self, at: Position, tile: Size = 0) -> Size:
        steps = (at[axis] * stride for axis, stride in zip(self.terms, self.strides))
        return (self.first_tile + tile) * self.tile_stride + total(steps)

    def over(self, axes: Sequence[str], at: Position, body: Callable[[Position], None]) -> None:
        if not axes:
            body(at)
            return
        extent = substitute(self.terms[axes[0]], at)
        self.b.count(0, extent, lambda index, _: self.over(axes[1:], {**at, axes[0]: index}, body))

    def copy(self, at: Position, width: int, position: Size) -> None:
        value = Point(self.b, at, width).value(self.load)
        self.b.store(value, self.region, in_lanes(position), width)


class Strip(Packed):
    """The rows of one tile."""

    def __init__(self, b: KernelBuilder, load: Expr, terms: Position, tiling: Tiling) -> None:
        super().__init__(b, load, terms, 1, tiling.tile_rows)
        (self.axis,), self.rows = tiling.rows, tiling.tile_rows

    def fill(self, at: Position, first_row: Size) -> None:
        *outer, innermost = self.terms
        next_line = first_row + CACHE_LINE // self.load.buffer.itemsize

        def one_run(at: Position) -> None:
            def one_term(term: Size, _: Values) -> None:
                here = {**at, innermost: term}
                self.copy(here | {self.axis: in_lanes(first_row)}, self.rows, self.position(here))
                self.b.prefetch(self.load, here | {self.axis: next_line}, self.axis, 1)

            self.b.unrolled(substitute(self.terms[innermost], at), tuning.STRIP_UNROLL, one_term)

        self.over(outer, at, one_run)

    def value(self, at: Position, row: int) -> Value:
        return self.b.load(self.region, self.position(at) + row)


class Panel(Packed):
    """The columns of one block, or of all blocks if it has a `packed` of its own."""

    def __init__(
        self, b: KernelBuilder, load: Expr, terms: Position, tiling: Tiling, packed: Buffer | None
    ) -> None:
        run = len(tiling.offsets) * tiling.width
        super().__init__(b, load, terms, tiling.block // tiling.span, run, packed)
        assert tiling.column
        self.tiling, self.column, self.innermost = tiling, tiling.column, list(terms)[-1]

    def move_to(self, block: Size) -> None:
        self.first_tile = block * (self.tiling.block // self.tiling.span) * self.tiling.packs_once

    def value(self, at: Position, tile: Size, vector: int) -> Value:
        position = self.position(at, tile) + vector * self.tiling.width
        return self.b.load(self.region, in_lanes(position), self.tiling.width)

    def fill(self, at: Position, tiles: Size, first_column: Callable[[Size], Size]) -> None:
        """Read the source in its own order: along the columns, or else along the terms."""
        b, offset, axes, width = self.b, self.load.indices[0], list(self.terms), self.tiling.width

        def one_term(tile: Size, at: Position) -> None:
            for vector, start in enumerate(self.tiling.offsets):
                columns = {**at, self.column: in_lanes(first_column(tile) + start)}
                self.copy(columns, width, self.position(at, tile) + vector * width)

        def one_row(at: Position) -> None:
            def one_tile(tile: Size, _: Values) -> None:
                ahead = {**at, self.innermost: at[self.innermost] + tuning.PREFETCH_TERMS}
                ahead[self.column] = first_column(tile)
                b.prefetch(self.load, ahead, self.column, self.tiling.span)
                one_term(tile, at)

            b.count(0, tiles, one_tile)

        def transposed(tile: Size, at: Position) -> None:
            lanes, inner = self.tiling.lanes, self.innermost
            length = substitute(self.terms[inner], at)

            def squares(first: Size, _: Values) -> None:
                self.transpose({**at, inner: first}, tile, first_column(tile))

            b.strip_mined(length, lanes, squares, lambda k, _: one_term(tile, {**at, inner: k}))

        if coefficient(offset, self.column) == 1:
            self.over(axes, at, one_row)
        elif coefficient(offset, self.innermost) == 1 and width == self.tiling.lanes:
            b.count(0, tiles, lambda tile, _: self.over(axes[:-1], at, partial(transposed, tile)))
        else:
            b.count(0, tiles, lambda tile, _: self.over(axes, at, partial(one_term, tile)))

    def transpose(self, at: Position, tile: Size, first_column: Size) -> None:
        """As many terms as a vector has lanes, turned over in registers one square at a time."""
        b, lanes, tiling = self.b, self.tiling.lanes, self.tiling

        def square(vector: Size, _: Values) -> None:
            start = b.fixed(first_column + minimum(vector * lanes, tiling.span - lanes))
            along = {**at, self.innermost: in_lanes(at[self.innermost])}
            rows = [
                Point(b, along | {self.column: start + lane}, lanes).value(self.load)
                for lane in range(lanes)
            ]
            for term, value in enumerate(transposed_square(b, rows)):
                position = self.position(at, tile) + term * self.strides[-1] + vector * lanes
                b.store(value, self.region, in_lanes(position), lanes)

        b.count(0, len(tiling.offsets), square)


def transposed_square(b: KernelBuilder, rows: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks, at block sizes from half the square down to one."""
    lanes = len(rows)
    size = lanes // 2
    while size:
        low = [lane + (lanes - size) * bool(lane & size) for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & size):
            upper, lower = rows[row], rows[row + size]
            rows[row] = b.shuffle(upper, lower, low)
            rows[row + size] = b.shuffle(upper, lower, [pick + size for pick in low])
        size //= 2
    return rows
