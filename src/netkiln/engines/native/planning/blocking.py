"""Fit a tiled reduction to the caches: its block of columns, and what it copies or prefetches."""

from __future__ import annotations

from dataclasses import replace

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning.survey import Survey
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.target import FIRST_CACHE_BYTES, KIB, STREAMED_BYTES

MAX_BLOCK = 512
MIN_GROUP_ROWS, MAX_GROUPS = 128, 16
LARGE_CYCLES, ENOUGH_UNITS = 100_000, 16
STRIP_BYTES = 96 * KIB


def blocked(survey: Survey, tiling: Tiling) -> Tiling:
    """The block's operand stays in the second-level cache while all the rows pass by."""
    if tiling.column is None:
        return tiling
    columns, rows = survey.count([tiling.column]), survey.count(tiling.rows)
    tiles = -(-columns // tiling.span)
    operands = max(1, len(survey.column_operands(tiling.column)))
    tile_bytes = operands * survey.terms * max(tiling.span, _stored_span(tiling)) * survey.itemsize
    widest = MAX_BLOCK if tiling.rows else 4 * survey.lanes
    fitting = min(survey.target.panel_bytes // tile_bytes, widest // tiling.span)
    blocks = -(-tiles // max(1, fitting))

    # Each group packs the panels again, which costs little if it has more rows than they do.
    groups = min(max(1, rows // max(MIN_GROUP_ROWS, survey.terms)), MAX_GROUPS)
    groups = 1 << groups.bit_length() - 1
    has_one_group = groups == 1 and rows * columns == survey.points
    if tiling.panels and has_one_group and tiles * tile_bytes > 4 * FIRST_CACHE_BYTES:
        blocks += blocks % 2  # so that two threads do not pack the same panel

    per_block = -(-tiles // blocks)
    if tiling.cycles >= LARGE_CYCLES:
        row_tiles = -(-survey.points // columns // tiling.tile_rows)
        per_block = max(1, min(per_block, tiles // -(-ENOUGH_UNITS // row_tiles)))
    streams = _epilogue_streams(survey, tiling)
    # An optimizer's epilogue is long and divides, so memory has time to deliver during it.
    state = tuple(x for x in streams if x.buffer.home == "state")
    return replace(
        tiling,
        block=per_block * tiling.span,
        groups=groups if blocks > 1 else 1,
        strips=_strips(survey, tiling, per_block),
        prefetched=tuple(x for x in streams if x not in state and survey.terms >= 16),
        prefetched_early=state,
        streamed=_streamed(survey, tiling),
    )


def _stored_span(tiling: Tiling) -> int:
    """A panel holds whole vectors, even where the last one overlaps its neighbour."""
    return 0 if tiling.along_terms else len(tiling.offsets) * tiling.width


def _strips(survey: Survey, tiling: Tiling, tiles: int) -> tuple[Expr, ...]:
    """A tile that takes a few elements from each of many lines soon loses them."""
    if len(tiling.rows) != 1 or tiling.along_terms or survey.terms < 64:
        return ()
    found = tuple(
        x.load
        for x in survey.in_term
        if x.step(tiling.rows[0]) == 1
        and not x.moves_with([tiling.column])
        and _repays_a_copy(survey.leap_bytes(x), tiles)
        and survey.always_in_bounds(x)
    )
    size = len(found) * survey.terms * tiling.tile_rows * survey.itemsize
    return found if size <= STRIP_BYTES else ()


def _repays_a_copy(stride_bytes: int, tiles: int) -> bool:
    """Lines that lie far apart are lost sooner: they collide, or take a page each."""
    return stride_bytes >= CACHE_LINE and tiles > (4 if stride_bytes < KIB else 2)


def _streamed(survey: Survey, tiling: Tiling) -> tuple[Expr, ...]:
    """A tile takes a slice from each of more rows than a hardware prefetcher can follow."""
    if tiling.along_terms or survey.count([tiling.column]) * survey.itemsize < KIB:
        return ()
    return tuple(
        x.load
        for x in survey.column_operands(tiling.column)
        if x.load not in tiling.panels
        and x.step(tiling.column) == 1
        and not x.is_looked_up
        and survey.bucket.most_bytes(x.load.buffer) > STREAMED_BYTES
    )


def _epilogue_streams(survey: Survey, tiling: Tiling) -> tuple[Expr, ...]:
    least = survey.target.panel_bytes // 2
    large = (x for x in survey.in_epilogue if survey.bucket.most_bytes(x.load.buffer) >= least)
    direct = (x for x in large if not x.is_looked_up)
    streams = (x for x in direct if x.step(tiling.column) == 1 and x.moves_with(tiling.rows))
    return tuple(dict.fromkeys(x.load for x in streams))
