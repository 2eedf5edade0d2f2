"""One kernel as loops in C.

A reduction keeps the tile that the compiler's search chose. Each of its accumulators is an array of
one vector's length, in a loop of that length, which compilers turn into vector code at -O2.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from netkiln.engines.native.expression import Expr
from netkiln.engines.native.kernels import APART, Kernel, Tiling
from netkiln.engines.native.lower.indexing import unravel
from netkiln.engines.native.lower.routines import Routine
from netkiln.interop.c.functions import bare
from netkiln.interop.c.statements import Body, Point, Position, shared
from netkiln.interop.c.syntax import c_type, number
from netkiln.ir.along import Argsort
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Size, minimum, product, substitute, symbols_of


def write_kernel(body: Body, kernel: Kernel, tiling: Tiling | None) -> None:
    """Only a reduction has a tiling."""
    if isinstance(kernel, Routine):
        (_sort if isinstance(kernel.op, Argsort) else _running_totals)(body, kernel)
    elif tiling:
        _Tiles(body, kernel, tiling).write()
    else:
        with body.loops(kernel.axes, {}) as at:
            Point(body, at, shared(kernel.epilogue)).store(kernel.stores)


def _sort(body: Body, routine: Routine) -> None:
    source, result = routine.source, routine.writes[0]
    *rows, length = source.shape
    with body.loop("row", product(rows)) as row:
        starts = (f"{body.pointer(x)} + {body.index(row * length)}" for x in (source, result))
        kind = source.dtype, routine.op.reverse, result.dtype
        body.line(f"{body.functions.argsort(*kind, *starts, body.index(length))};")


def _running_totals(body: Body, routine: Routine) -> None:
    source, result, axis = routine.source, routine.writes[0], routine.op.axis
    length, inner = source.shape[axis], product(source.shape[axis + 1 :])
    wide = "float64" if source.dtype in FLOATS else source.dtype
    with (
        body.loop("row", product(source.shape[:axis])) as row,
        body.loop("column", inner) as column,
    ):
        body.line(f"{c_type(wide)} total = 0;")
        with body.loop("turn", length) as turn:
            step = length - 1 - turn if routine.op.reverse else turn
            at = body.index((row * length + step) * inner + column)
            total = body.functions.apply("add", wide, "total", f"{body.pointer(source)}[{at}]")
            body.line(f"total = {bare(total)};")
            body.line(f"{body.pointer(result)}[{at}] = ({c_type(result.dtype)})total;")


class _Tiles:
    """A last tile that would stick out is shifted back, and stores only what is new."""

    def __init__(self, body: Body, kernel: Kernel, tiling: Tiling) -> None:
        assert kernel.reduction
        self.body, self.kernel, self.tiling = body, kernel, tiling
        self.function, self.axes = kernel.reduction.function, dict(kernel.reduction.axes)
        self.apart = self.axes.pop(APART, 1)
        self.conditions, term = kernel.reduction.unguarded()
        self.term = term.operands[1] if tiling.flag else term
        self.dtype, self.named = term.dtype, shared([self.term])

    def write(self) -> None:
        body, tiling, axes = self.body, self.tiling, self.kernel.axes
        outer = {x: size for x, size in axes.items() if x not in (tiling.column, *tiling.rows)}
        with body.loops(outer, {}) as at:
            columns = substitute(axes[tiling.column], at) if tiling.column else 1
            shape = tuple(substitute(axes[axis], at) for axis in tiling.rows)
            with (
                body.loop("column", columns, step=tiling.span) as new_column,
                body.loop("row", product(shape), step=tiling.tile_rows) as new_row,
            ):
                column = self._shifted("first_column", new_column, tiling.span, columns)
                row = self._shifted("first_row", new_row, tiling.tile_rows, product(shape))
                size = body.index(self.apart * tiling.tile_rows * tiling.span)
                body.line(f"{c_type(self.dtype)} totals[{size}];")
                rows = [self._row(row + offset, shape) for offset in range(tiling.tile_rows)]
                with body.loop(APART, self.apart) as step:
                    self._reduce({**at, APART: step}, rows, column)
                with body.loop("down", tiling.tile_rows, new_row - row) as down:
                    here = {**at, **self._row(row + down, shape)}
                    with body.loop("across", tiling.span, new_column - column) as across:
                        self._finish(self._at_column(here, column + across), down, across)

    def _shifted(self, stem: str, start: Size, length: int, extent: Size) -> Size:
        if extent % length == 0:
            return start
        return self.body.fixed(stem, minimum(start, extent - length))

    def _row(self, row: Size, shape: tuple[Size, ...]) -> Position:
        places = dict(zip(self.tiling.rows, unravel(row, shape)))
        if len(places) == 1:
            return places
        return {axis: self.body.fixed(axis, index) for axis, index in places.items()}

    def _at_column(self, at: Position, column: Size) -> Position:
        return {**at, self.tiling.column: column} if self.tiling.column else at

    def _total(self, step: Size, row: Size, column: Size) -> str:
        place = (step * self.tiling.tile_rows + row) * self.tiling.span + column
        return f"totals[{self.body.index(place)}]"

    def _reduce(self, at: Position, rows: Sequence[Position], column: Size) -> None:
        body, tiling = self.body, self.tiling
        places = [(row, offset) for row in range(len(rows)) for offset in tiling.offsets]
        names = [body.name("sum") for _ in places]
        nothing = number(identity(self.function, self.dtype), self.dtype)
        start = "0" if self.function == "add" else ", ".join([nothing] * tiling.width)
        for name in names:
            body.line(f"{c_type(self.dtype)} {name}[{tiling.width}] = {{{start}}};")
        cells = {name: (rows[row], column + offset) for name, (row, offset) in zip(names, places)}
        self._terms(at, cells)
        with body.loop("lane", tiling.width, start=int(tiling.along_terms)) as lane:
            for name, (row, offset) in zip(names, places):
                one = f"{name}[{body.index(lane)}]"
                if tiling.along_terms:
                    self._add(f"{name}[0]", one)
                else:
                    body.line(f"{self._total(at[APART], row, offset + lane)} = {one};")
        for name, (row, offset) in zip(names, places) if tiling.along_terms else ():
            body.line(f"{self._total(at[APART], row, offset)} = {name}[0];")

    def _terms(self, at: Position, cells: dict[str, tuple[Position, Size]]) -> None:
        """Each condition is tested in the outermost loop that decides it."""
        body, tiling, axes = self.body, self.tiling, dict(self.axes)
        along, length = axes.popitem() if tiling.along_terms else ("", 0)
        pending = list(self.conditions)
        with ExitStack() as stack:
            for axis in ["", *axes]:
                if axis:
                    at = stack.enter_context(body.loops({axis: axes.pop(axis)}, at))
                decided = [x for x in pending if symbols_of(x).isdisjoint(axes)]
                pending = [x for x in pending if x not in decided]
                stack.enter_context(body.only_if(body.not_negative(decided, at)))
            if tiling.flag:
                row, column = next(iter(cells.values()))
                flag = Point(body, self._at_column({**at, **row}, column), set()).value(tiling.flag)
                stack.enter_context(body.only_if([bare(flag)]))
            if not tiling.along_terms:
                with body.loop("lane", tiling.width) as lane:
                    self._step(at, cells, lane, lane)
                return
            length = substitute(length, at)
            whole = body.fixed("whole", length - length % tiling.width)
            with (
                body.loop(along, whole, step=tiling.width) as first,
                body.loop("lane", tiling.width) as lane,
            ):
                self._step({**at, along: first + lane}, cells, lane, 0)
            if length % tiling.width != 0:
                with body.loop(along, length, whole) as last:
                    self._step({**at, along: last}, cells, 0, 0)

    def _step(
        self, at: Position, cells: dict[str, tuple[Position, Size]], lane: Size, shift: Size
    ) -> None:
        for name, (row, column) in cells.items():
            point = Point(self.body, self._at_column({**at, **row}, column + shift), self.named)
            self._add(f"{name}[{self.body.index(lane)}]", point.value(self.term))

    def _add(self, total: str, term: str) -> None:
        if self.function == "add" and self.dtype in FLOATS:
            self.body.line(f"{total} += {bare(term)};")
        else:
            new = self.body.functions.apply(self.function, self.dtype, total, term)
            self.body.line(f"{total} = {new};")

    def _finish(self, at: Position, row: Size, column: Size) -> None:
        totals: dict[Expr, str] = {
            x: self._total(x.indices[0] if x.indices else 0, row, column)
            for x in self.kernel.expressions
            if x.op == "reduced"
        }
        Point(self.body, at, shared(self.kernel.epilogue), totals).store(self.kernel.stores)
