"""Choose a kernel's column axis and register tile, by trying all that fit."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning.blocking import blocked
from netkiln.engines.native.planning.costs import TileCosts, epilogue_cycles
from netkiln.engines.native.planning.survey import Survey
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.planning.unrolling import unrolled
from netkiln.engines.native.schedule import Bucket, Kernel
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import product, symbols_of

MAX_ELEMENTWISE_BLOCK = 1024
MAX_TILE_ROWS, MAX_TILE_VECTORS = 12, 8
MAX_ROW_POINTERS = 8
"""Rows that do not lie a fixed distance apart each take a general register."""


def choose_tiling(
    kernel: Kernel, target: Target, bucket: Bucket, steady: Collection[Expr] = ()
) -> Tiling:
    """`steady` loads read the same values at each step of the loop that the kernel is in."""
    survey = Survey(kernel, target, bucket)
    free = [axis for axis in kernel.axes if axis not in kernel.steering_axes]
    columns: list[str | None] = [*reversed(free)] or [None]
    bases = [
        Tiling(
            column,
            survey.lanes,
            min(survey.count([column]), MAX_ELEMENTWISE_BLOCK),
            epilogue_cycles(survey, column),
        )
        for column in columns
    ]
    if kernel.reduction is None:
        return unrolled(survey, min(bases, key=lambda tiling: tiling.cycles))
    options = (
        best
        for base in bases
        for rows in _row_choices(survey, free, base.column)
        for form in _forms(survey, replace(base, rows=rows), steady)
        if (best := _best_tile(survey, form))
    )
    return unrolled(survey, blocked(survey, min(options, key=lambda tiling: tiling.cycles)))


def _row_choices(
    survey: Survey, free: list[str], column: str | None
) -> Collection[tuple[str, ...]]:
    """All axes that share an operand of the columns, or just the last, whose rows lie evenly."""
    operands = survey.column_operands(column)
    choices = (tuple(axis for axis in free if not x.moves_with([axis])) for x in operands)
    rows = max(choices, key=survey.count, default=())
    return dict.fromkeys([rows, rows[-1:]])


def _least_columns(survey: Survey, tiling: Tiling) -> int:
    return survey.bucket.least(survey.kernel.axes[tiling.column]) if tiling.column else 1


def _forms(survey: Survey, base: Tiling, steady: Collection[Expr]) -> Iterator[Tiling]:
    """Vectors along the columns, without and with panels, and then along the terms."""
    plain = replace(base, width=min(survey.lanes, _least_columns(survey, base)))
    yield plain

    safe = [x for x in survey.column_operands(base.column) if survey.always_in_bounds(x)]
    others = survey.extents.keys() - {base.column}
    once = [x for x in safe if x.load in steady and not x.moves_with(others)]
    if once and not survey.kernel.steering_axes:
        yield replace(plain, panels=tuple(x.load for x in once), packs_once=True)
    if shared := [x for x in safe if base.rows and not x.moves_with(base.rows)]:
        yield replace(plain, panels=tuple(x.load for x in shared))

    if survey.innermost not in symbols_of(*survey.conditions):
        # One long sum keeps the ports busy only with an accumulator of several vectors.
        widest = min(survey.reduced[survey.innermost], survey.lanes * (1 if base.column else 4))
        yield replace(base, along_terms=True, width=1 << widest.bit_length() - 1)


def _best_tile(survey: Survey, form: Tiling) -> Tiling | None:
    """No tile is larger than the smallest problem of the bucket."""
    costs, rows = TileCosts(survey, form), form.rows
    is_even = len(rows) == 1 and all(isinstance(x.step(rows[0]), int) for x in survey.in_term)
    least_rows = survey.bucket.least(product(survey.kernel.axes[axis] for axis in rows))
    most_rows = min(least_rows, MAX_TILE_ROWS if is_even else MAX_ROW_POINTERS)
    step, least = 1 if form.along_terms else form.width, _least_columns(survey, form)
    found = []
    for span in {min(least, step * (count + 1)) for count in range(MAX_TILE_VECTORS)}:
        for tile_rows in range(1, most_rows + 1):
            if (cycles := costs.cycles(tile_rows, span)) is None:
                break
            found.append((cycles, span, tile_rows))
    if not found:
        return None
    cycles, span, tile_rows = min(found)
    return replace(form, tile_rows=tile_rows, span=span, cycles=cycles)
