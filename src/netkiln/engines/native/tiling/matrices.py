"""Products of words in Intel's matrix unit (AMX), whose eight registers hold 16 by 16 words."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import permutations

from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.kernels import SIDE, MatrixTiling
from netkiln.engines.native.lower.words import BYTES, word_function
from netkiln.engines.native.tiling.costs import Access, AccessAnalysis
from netkiln.ir.sizes import product, symbols_of


def matrix_tiling(
    facts: AccessAnalysis, bases: Sequence[k.Tiling], invariant: Collection[Expr]
) -> MatrixTiling | None:
    """None where the target has no tiles, or the product does not fill half of one."""
    kernel, function = facts.kernel, word_function(facts.kernel)
    if not (function and facts.target.has("amx-int8" if function == BYTES else "amx-bf16")):
        return None
    assert kernel.reduction
    _, *inner = extents = kernel.reduction.axes.values()
    is_plain = facts.has_short_term and len(facts.in_term) == 2 and not symbols_of(*inner)
    if not is_plain or not SIDE // 2 <= facts.terms <= tuning.MAX_TERMS:
        return None
    free = [axis for axis in kernel.axes if axis not in symbols_of(*extents)]
    for base in sorted(bases, key=lambda base: base.cycles):
        for left, right in permutations(facts.in_term):
            column = str(base.column)
            if left.moves_with([column]) or right not in facts.column_operands(column):
                continue
            rows = tuple(axis for axis in free if not right.moves_with([axis]))
            along = _axis_to_turn(facts, left, rows)
            rows = (along,) if along else rows
            height, span = _least(facts, rows), _least(facts, [column]) // SIDE * SIDE
            if height < SIDE // 2 or not span or not facts.always_in_bounds(right):
                continue
            is_alone = not right.moves_with(facts.extents.keys() - {column})
            work = facts.points * facts.terms
            return MatrixTiling(
                column,
                SIDE,
                base.block,
                base.cycles + work / tuning.MATRIX_WORDS + work / facts.count([column]) / SIDE,
                rows,
                tile_rows=2 * SIDE if height >= 2 * SIDE else min(height, SIDE),
                span=min(span, 2 * SIDE),
                width=SIDE,
                panels=(right.load,),
                packs_once=right.load in invariant and is_alone and not kernel.control_axes,
                is_transposed=bool(along),
            )
    return None


def _least(facts: AccessAnalysis, axes: Sequence[str]) -> int:
    return facts.bucket.least(product(facts.kernel.axes[axis] for axis in axes))


def _axis_to_turn(facts: AccessAnalysis, left: Access, rows: Sequence[str]) -> str | None:
    if facts.conditions or left.step(facts.innermost) == 1:
        return None
    return next((x for x in rows if left.step(x) == 1 and _least(facts, [x]) >= SIDE), None)
