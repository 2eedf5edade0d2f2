"""Repeat the inner loops of the kernels that run long enough to repay the compile time."""

from __future__ import annotations

from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native.planning.costs import instructions
from netkiln.engines.native.planning.survey import Survey
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.ir.sizes import symbols_of

WORTH_UNROLLING = 10_000
"""Cycles."""
LONG_CHAIN = 24
"""Instructions that each wait for the last, as a polynomial's do."""
LONG_LOOP = 32
"""Terms. A shorter loop is unrolled so that none is left over."""


def unrolled(survey: Survey, tiling: Tiling) -> Tiling:
    if tiling.cycles < WORTH_UNROLLING:
        return tiling
    return replace(
        tiling, unroll=_terms_a_turn(survey, tiling), interleave=_vectors_at_once(survey, tiling)
    )


def _terms_a_turn(survey: Survey, tiling: Tiling) -> int:
    """A product's tile issues nearly all that a core can, so even its loop counters take time.

    Longer terms gain nothing, and their copies would spill registers.
    """
    reduction = survey.kernel.reduction
    if not reduction or tiling.along_terms or tiling.tile_rows == 1 or tiling.width < tiling.lanes:
        return 1
    if not survey.has_short_term or survey.innermost in symbols_of(*survey.conditions):
        return 1
    length = reduction.axes[survey.innermost]
    most = survey.reduced[survey.innermost]
    if most >= LONG_LOOP:
        return 4
    otherwise = 2 if most >= LONG_LOOP // 2 else 1
    return next((copies for copies in (4, 3, 5, 7, 2) if length % copies == 0), otherwise)


def _vectors_at_once(survey: Survey, tiling: Tiling) -> int:
    """Two chains side by side hide each other's latency."""
    length = survey.kernel.axes[tiling.column] if tiling.column else 1
    is_long = survey.count([tiling.column]) >= 32 * tiling.lanes
    has_chain = any(instructions(x) >= LONG_CHAIN for x in e.walk(survey.kernel.epilogue))
    return 2 if has_chain and (is_long or length % (2 * tiling.lanes) == 0) else 1
