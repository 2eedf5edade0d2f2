"""Tilings of sums whose terms seldom count. They look through the flags, and skip the rest."""

from __future__ import annotations

from dataclasses import replace

from netkiln.engines.native import tuning
from netkiln.engines.native.expression import RARELY
from netkiln.engines.native.kernels import APART, Tiling
from netkiln.engines.native.tiling import costs


def sparse_tiling(facts: costs.AccessAnalysis, bases: list[Tiling]) -> Tiling | None:
    """`bases` has one tiling for each axis that can be the columns."""
    if facts.term.detail != RARELY or facts.conditions or APART in facts.reduced:
        return None
    flag = facts.term.operands[0]
    work = facts.points * facts.terms / facts.lanes * tuning.RARE_SHARE
    if flag.symbols.isdisjoint(facts.reduced):  # whole results are skipped
        bases = [x for x in bases if x.column in flag.symbols]
        widest = min(facts.reduced[facts.innermost], 2 * facts.lanes)
        forms = [replace(x, along_terms=True, width=1 << widest.bit_length() - 1) for x in bases]
    elif facts.innermost in flag.symbols:
        forms = []
        for base in (x for x in bases if x.column and x.column not in flag.symbols):
            least = facts.bucket.least(facts.kernel.axes[str(base.column)])
            span = min(least, tuning.MAX_TILE_VECTORS * facts.lanes)
            forms.append(replace(base, width=min(least, facts.lanes), span=span, block=span))
    else:
        return None
    best = min(forms, key=lambda x: x.cycles, default=None)
    return best and replace(best, cycles=best.cycles + work, flag=flag)
