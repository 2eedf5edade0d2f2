"""Drop the conditions that hold at every point of a kernel."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.schedule import Kernel
from netkiln.ir.sizes import Size, coefficient, substitute


def without_idle_guards(kernel: Kernel) -> Kernel:
    axes = {**kernel.axes, **(kernel.reduction.axes if kernel.reduction else {})}

    def pruned(x: Expr) -> Expr:
        if x.op != "guard":
            return x
        return e.guard([c for c in x.indices if not _always_holds(c, axes)], *x.operands)

    return kernel.changed(pruned)


def _always_holds(condition: Size, axes: Mapping[str, Size]) -> bool:
    """A linear condition is lowest at a corner of the loops."""
    for axis, extent in axes.items():
        slope = coefficient(condition, axis)
        if not isinstance(slope, int):
            return False
        condition = substitute(condition, {axis: 0 if slope >= 0 else extent - 1})
    return isinstance(condition, int) and condition >= 0
