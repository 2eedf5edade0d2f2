"""A kernel as a function that runs a range of units."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.engines.native.codegen.builder import Value, Values
from netkiln.engines.native.codegen.evaluation import Point, in_lanes
from netkiln.engines.native.codegen.memory import KernelBuilder, Region
from netkiln.engines.native.codegen.packing import Panel
from netkiln.engines.native.codegen.tiles import TileGenerator
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.interface import SCRATCH_BYTES
from netkiln.engines.native.planning.indexing import unravel
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import Bucket, Kernel, Packer
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import Size, ceil_div, maximum, minimum, product

SIGNATURE = "(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)"


class KernelCode(NamedTuple):
    body: str
    declarations: set[str]
    arguments: list[Buffer | str]
    units: Size


def generate_kernel(kernel: Kernel, tiling: Tiling, target: Target, bucket: Bucket) -> KernelCode:
    generator = _Generator(kernel, tiling, target, bucket)
    generator.all_units()
    b = generator.b
    assert b.scratch_bytes <= SCRATCH_BYTES, tiling
    units = product(generator.digits.values())
    return KernelCode(f"{b.text()}\nret void", b.declarations, b.arguments, units)


class _Generator:
    def __init__(self, kernel: Kernel, tiling: Tiling, target: Target, bucket: Bucket) -> None:
        self.kernel, self.tiling, self.bucket = kernel, tiling, bucket
        self.b = b = KernelBuilder(target, kernel.writes if kernel.scatters else ())
        self.digits = tiling.digits(kernel)
        self.columns = kernel.axes[tiling.column] if tiling.column else 1
        if kernel.reduction:
            self.tiles = TileGenerator(b, kernel, tiling, bucket)
            self.reduced = Expr("reduced", kernel.reduction.term.dtype)
            # A shifted tile may start before its block, so each row of results has a margin.
            self.margin = -(-tiling.span // 16) * 16
            self.pitch = self.margin + -(-tiling.block // 16) * 16
            size = tiling.tile_rows * self.pitch * np.dtype(self.reduced.dtype).itemsize
            self.results = b.scratch(self.reduced.dtype, size)

    def all_units(self) -> None:
        """Division finds the slow digits once for each run of the fastest."""
        b = self.b
        begin, end = (b.named(Value(name, "int64")) for name in ("%begin", "%end"))
        moving = {name: b.fixed(size) for name, size in self.digits.items() if size != 1}
        still = dict.fromkeys(self.digits, 0)
        if not moving:
            self.unit(still)
            return
        fastest, count = moving.popitem()

        def run(number: Size, _: Values) -> None:
            slow = dict(zip(moving, map(b.fixed, unravel(number, tuple(moving.values())))))
            start, stop = maximum(begin - number * count, 0), minimum(end - number * count, count)
            b.count(start, stop, lambda digit, _: self.unit({**still, **slow, fastest: digit}))

        if moving:
            b.count(begin // count, ceil_div(end, count), run)
        else:
            b.count(begin, end, lambda digit, _: self.unit({**still, fastest: digit}))

    def unit(self, digits: Mapping[str, Size]) -> None:
        at = {axis: digit for axis, digit in digits.items() if axis in self.kernel.axes}
        first = digits["block"] * self.tiling.block
        if isinstance(self.kernel, Packer):
            for place, x in self.kernel.stores:
                panel = Panel(
                    self.b, x, self.kernel.terms_axes, self.bucket, self.tiling, place.buffer
                )
                panel.move_to(digits["block"])
                panel.fill(at, *self.column_tiles(first))
        elif self.kernel.reduction:
            tile = digits.get("group", 0) * self.digits.get("tile", 1) + digits.get("tile", 0)
            row = self.b.fixed(tile) * self.tiling.tile_rows
            # The last group may have tiles to spare.
            rows = product(self.kernel.axes[axis] for axis in self.tiling.rows)
            self.b.only_if(
                [rows - 1 - row] * (self.tiling.groups > 1),
                lambda: self.reduce_block(digits, at, row, first),
            )
        else:
            self.finish_row(at, first)

    def block_length(self, first: Size) -> Size:
        if self.bucket.most(self.columns) <= self.tiling.block:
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

    def reduce_block(
        self, digits: Mapping[str, Size], at: Mapping[str, Size], new_row: Size, first: Size
    ) -> None:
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
            totals = iter(self.tiles.reduce(at, rows, column, tile))
            for row in range(tiling.tile_rows):
                for offset in tiling.offsets:
                    total, place = next(totals), row * self.pitch + self.margin + offset
                    b.store(total, self.results, in_lanes(place + column - first), total.width)

        def one_row(row: Size, _: Values) -> None:
            position = {**at, **row_position(first_row + row)}
            later = {**at, **row_position(first_row + row + tiling.tile_rows)}
            self.finish_row(position, first, row * self.pitch + self.margin, later)

        for panel in self.tiles.panels:
            panel.move_to(digits["block"])
        if tiling.panels and not tiling.packs_once:
            b.when(self.panels_are_stale(digits), fill_panels)
        for strip in self.tiles.strips:
            strip.fill(at, first_row)
        b.count(0, tiles, one_tile)
        b.count(new_row - first_row, tiling.tile_rows, one_row)

    def prefetch_epilogue(self, rows: Sequence[Mapping[str, Size]], column: Size) -> None:
        """Fetch what the stores will touch while the tile is still being reduced."""
        axis = str(self.tiling.column)
        for x in self.tiling.prefetched:
            for row in rows:
                self.b.prefetch(x, {**row, axis: column}, axis, self.tiling.span)

    def panels_are_stale(self, digits: Mapping[str, Size]) -> Value:
        """Compare, then replace, the number that the scratch memory starts with."""
        number: Size = 0
        for name, size in self.digits.items():
            number = number * size + digits[name]
            if name == "block":
                break
        b, header = self.b, Region(Value("%scratch", "pointer"), "int64")
        held, wanted = b.load(header, 0), b.integer(number)
        b.store(wanted, header, 0)
        return b.binary("icmp ne", held, wanted)

    def finish_row(
        self,
        at: Mapping[str, Size],
        first: Size,
        results: Size | None = None,
        later: Mapping[str, Size] | None = None,
    ) -> None:
        """Evaluate the stores along one row of a block, and prefetch for the row `later`."""
        b, tiling = self.b, self.tiling

        def vector(start: Size, width: int, _: Values) -> None:
            here = {**at, tiling.column: in_lanes(first + start)} if tiling.column else at
            given = {}
            if results is not None:
                given[self.reduced] = b.load(self.results, in_lanes(results + start), width)
            if later is not None and tiling.column:
                for x in tiling.prefetched_early:
                    b.prefetch(x, {**later, tiling.column: first + start}, tiling.column, width)
            point = Point(b, here, width, given)
            values = [point.value(store.value) for store in self.kernel.stores]
            for store, value in zip(self.kernel.stores, values):
                point.store(store, value)

        b.in_vectors(self.block_length(first), tiling.lanes * tiling.interleave, vector)
