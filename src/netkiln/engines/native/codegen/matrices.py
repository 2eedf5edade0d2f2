"""The reduction of one tile in Intel's matrix unit (AMX).

Each call of a kernel sets the unit up and releases it, so no thread relies on an earlier state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product as pairs

from netkiln.engines.native import expression as e
from netkiln.engines.native.codegen.builder import Value, Values, constant
from netkiln.engines.native.codegen.memory import KernelBuilder, Point, Position, Storage, in_lanes
from netkiln.engines.native.codegen.packing import Panel, transposed_square
from netkiln.engines.native.kernels import SIDE, Kernel, MatrixTiling, Tiling
from netkiln.engines.native.lower.indexing import unravel
from netkiln.engines.native.lower.words import BYTES
from netkiln.ir.sizes import Size, ceil_div, minimum, product, substitute

_SHAPES = [1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]
"""Palette 1; the bytes in a row of each register; and the rows of each."""
_TOTALS, _LEFT, _RIGHT = 0, 4, 6
"""The first register for each use."""


class MatrixGenerator:
    """It is also the one strip of its tiles, in which each row has its terms side by side."""

    def __init__(self, b: KernelBuilder, kernel: Kernel, tiling: Tiling) -> None:
        assert kernel.reduction and isinstance(tiling, MatrixTiling)
        self.b, self.tiling, self.axes = b, tiling, kernel.reduction.axes
        self.row_shape = tuple(kernel.axes[axis] for axis in tiling.rows)
        conditions, term = kernel.reduction.unguarded()
        (right,), self.dtype = tiling.panels, term.dtype
        (left,) = (x for x in term.operands if x is not right)
        self.left = e.guard(conditions, left, e.literal(0, left.dtype))
        self.multiply = "tdpbssd" if term.detail == BYTES else "tdpbf16ps"
        self.panels = [Panel(b, right, self.axes, tiling, kernel.packed.get(right))]
        self.strips = [self]
        # Room for zeros after the last term. An odd number of lines keeps rows from colliding.
        self.pitch = (-(-b.bucket.points(self.axes) // SIDE) + 1 | 1) * SIDE
        self.height = max(tiling.tile_rows, SIDE)  # rows to spare are multiplied, and never read
        self.strip = b.scratch("int32", 4 * self.height * self.pitch)
        self.rest = b.scratch("int32", 4 * SIDE * tiling.span)
        self.totals = b.scratch(self.dtype, 4 * self.height * tiling.span)
        shapes = b.scratch("int32", 4 * SIDE)
        b.store(
            Value(f"<{', '.join(f'i32 {x}' for x in _SHAPES)}>", "int32", SIDE),
            shapes,
            in_lanes(0),
            SIDE,
        )
        self.call("ldtilecfg", shapes.base)

    def release(self) -> None:
        self.call("tilerelease")

    def call(self, name: str, *operands: Value | int) -> None:
        words = (f"i8 {x}" if isinstance(x, int) else str(x) for x in operands)
        self.b.do(f"call void @llvm.x86.{name}({', '.join(words)})")

    def move(self, name: str, register: int, region: Storage, offset: Size, pitch: int) -> None:
        self.call(name, register, self.b.pointer(region, offset), constant(4 * pitch))

    def terms(self, at: Position) -> tuple[Size, ...]:
        return tuple(substitute(size, at) for size in self.axes.values())

    def fill(self, at: Position, first_row: Size) -> None:
        b, shape = self.b, self.terms(at)
        count, (*outer, innermost) = b.fixed(product(shape)), self.axes

        def square(first: Size, _: Values) -> None:
            terms = (b.fixed(minimum(first + lane, count - 1)) for lane in range(SIDE))
            places = [{**at, **dict(zip(self.axes, unravel(term, shape)))} for term in terms]
            for top in range(0, self.tiling.tile_rows, SIDE):
                rows = {self.tiling.rows[0]: in_lanes(first_row + top)}
                columns = [Point(b, place | rows, SIDE).value(self.left) for place in places]
                for row, value in enumerate(transposed_square(b, columns), top):
                    b.store(value, self.strip, in_lanes(row * self.pitch + first), SIDE)

        def vector(here: Position, start: Size, width: int, first: Size, _: Values) -> None:
            value = Point(b, {**here, innermost: in_lanes(first)}, width).value(self.left)
            b.store(value, self.strip, in_lanes(start + first), width)

        def runs(here: Position, start: Size, depth: int) -> None:
            if depth == len(outer):
                b.in_vectors(shape[-1], SIDE, lambda width: partial(vector, here, start, width))
                return

            def deeper(index: Size, _: Values) -> None:
                later = start + index * product(shape[depth + 1 :])
                runs({**here, outer[depth]: index}, later, depth + 1)

            b.count(0, shape[depth], deeper)

        def one_row(row: Size, _: Values) -> None:
            if not self.tiling.is_transposed:
                place = map(b.fixed, unravel(b.fixed(first_row + row), self.row_shape))
                runs({**at, **dict(zip(self.tiling.rows, place))}, row * self.pitch, 0)
            b.store(constant(0, "int32"), self.strip, in_lanes(row * self.pitch + count), SIDE)

        if self.tiling.is_transposed:
            b.count(0, ceil_div(count, SIDE) * SIDE, square, step=SIDE)
        b.count(0, self.tiling.tile_rows, one_row)

    def reduce(
        self, at: Position, rows: Sequence[Position], column: Size, tile: Size
    ) -> Iterator[Value]:
        """The totals are loaded as they are asked for, since no registers would hold them all."""
        b, span, (panel,) = self.b, self.tiling.span, self.panels
        corners = list(pairs(range(self.height // SIDE), range(span // SIDE)))
        start = panel.position(dict.fromkeys(self.axes, 0), tile)
        count = b.fixed(product(self.terms(at)))
        whole = b.fixed(count // SIDE) * SIDE

        def step(term: Size, right: Storage, offset: Size) -> None:
            for high, wide in corners:
                if not wide:
                    place = high * SIDE * self.pitch + term
                    self.move("tileloadd64", _LEFT + high, self.strip, place, self.pitch)
                if not high:
                    self.move("tileloadd64", _RIGHT + wide, right, offset + wide * SIDE, span)
                self.call(self.multiply, _TOTALS + 2 * high + wide, _LEFT + high, _RIGHT + wide)

        def copy(term: Size, _: Values) -> None:
            value = b.load(panel.region, in_lanes(start + (whole + term) * span), span)
            b.store(value, self.rest, in_lanes(term * span), span)

        def clear(term: Size, _: Values) -> None:
            b.store(constant(0, "int32"), self.rest, in_lanes(term * span), span)

        def last_step() -> None:
            """What lies after the panel might be NaN, which no zero would cancel."""
            b.count(0, count - whole, copy)
            b.count(count - whole, SIDE, clear)
            step(whole, self.rest, 0)

        for high, wide in corners:
            self.call("tilezero", _TOTALS + 2 * high + wide)
        b.count_if_any(0, whole, lambda k, _: step(k, panel.region, start + k * span), step=SIDE)
        if count != whole:
            b.only_if([count - whole - 1], last_step)
        for high, wide in corners:
            place = (high * span + wide) * SIDE
            self.move("tilestored64", _TOTALS + 2 * high + wide, self.totals, place, span)
        for place in range(0, len(rows) * span, SIDE):
            yield b.load(self.totals, in_lanes(place), SIDE)
