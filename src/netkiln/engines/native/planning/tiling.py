"""How a kernel's loops map onto vectors, registers and caches.

Every kernel has one shape. Its *column* axis is the one along which results are stored in vectors.
Its *row* axes are those that the columns' operand does not depend on, so that a tile of rows by
columns shares its loads. All other axes are *outer*. A *unit* of work is one tile of rows by one
block of columns, and threads share a kernel by units.
"""

from __future__ import annotations

from dataclasses import dataclass

from netkiln.engines.native.expression import Expr
from netkiln.engines.native.schedule import Kernel
from netkiln.ir.sizes import Size, ceil_div, product, symbols_of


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
    prefetched_early: tuple[Expr, ...] = ()
    """Those that the epilogue of the tile above fetches instead."""
    streamed: tuple[Expr, ...] = ()
    """Loads of the term that come from memory as they lie, and are prefetched for a later tile."""
    unroll: int = 1
    """Terms in one turn of the innermost loop."""
    interleave: int = 1
    """Vectors that the epilogue works on at once."""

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
        free = {axis: size for axis, size in outer.items() if axis not in kernel.steering_axes}
        slow = symbols_of(*kernel.reduction.axes.values()).union(
            *(x.symbols for x in self.panels), () if self.panels else free
        )
        tiles = ceil_div(product(kernel.axes[axis] for axis in self.rows), self.tile_rows)
        first = {axis: size for axis, size in outer.items() if axis in slow} | {
            "group": self.groups
        }
        return first | blocks | free | {"tile": ceil_div(tiles, self.groups)} | outer
