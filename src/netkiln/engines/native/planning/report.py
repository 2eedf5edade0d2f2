"""A plan's kernels in words, for `explain`."""

from __future__ import annotations

import random
import re
import statistics
from collections import Counter
from collections.abc import Mapping

from netkiln.engines.base import KernelProfile
from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning.plan import Plan
from netkiln.engines.native.planning.splitting import CHUNK
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import (
    Bucket,
    Kernel,
    Packer,
    Reduction,
    Share,
    kernels,
    with_loops,
)
from netkiln.ir.sizes import Size, evaluate, product, symbols_of, terms_of

SAMPLES = 200


def report(plan: Plan, sizes: Mapping[str, int]) -> list[KernelProfile]:
    shares = [item for item in plan.items if isinstance(item, Share)]
    units = {x: evaluate(x.batch, sizes) // x.unit for x in shares if x in plan.pieces}
    pieces = plan.pieces | {
        k: max(count, plan.pieces.get(k, 1)) for x, count in units.items() for k in kernels(x.body)
    }
    sizes = {
        **sizes,
        **{x.rows: evaluate(x.batch, sizes) for x in shares},
        **{x.first: 0 for x in shares},
    }
    exact = Bucket({name: (size, size) for name, size in sizes.items()})

    def profile(kernel: Kernel, loops: Mapping[str, Size]) -> KernelProfile:
        count = exact.points(loops)
        return KernelProfile(
            " + ".join(kernel.origins),
            _work(kernel),
            _schedule(kernel, plan.tilings[kernel]) + (f", {count} times" if count > 1 else ""),
            count * _flops(kernel, loops, sizes),
            pieces.get(kernel, 1),
            seconds=0,
        )

    return [profile(kernel, loops) for kernel, loops in with_loops(plan.items)]


def _functions(roots: list[Expr]) -> Counter[str]:
    return Counter(x.detail if x.op == "apply" else x.op for x in e.walk(roots) if x.operands)


def _work(kernel: Kernel) -> str:
    steps = ["pack"] * isinstance(kernel, Packer)
    if kernel.reduction:
        name = {"add": "sum"}.get(kernel.reduction.function, kernel.reduction.function)
        steps.append(f"{name}({' '.join(_functions(kernel.terms))})")
    steps += _functions(kernel.epilogue)
    updated = sum(buffer.home == "state" for buffer in kernel.writes)
    return (" ".join(steps) or "copy") + (f"; updates {updated} in place" if updated else "")


def _schedule(kernel: Kernel, tiling: Tiling) -> str:
    text = "x".join(map(_extent, kernel.axes.values())) or "1"
    if kernel.reduction is None:
        return text
    text += f" over {'x'.join(map(_extent, kernel.reduction.axes.values()))}"
    text += f", {'dot ' * tiling.along_terms}tile {tiling.tile_rows}x{tiling.span}"
    return text + (", packed" if tiling.panels or tiling.strips else "")


def _extent(size: Size) -> str:
    if CHUNK in symbols_of(size):
        return CHUNK
    text = re.sub(r"rows\d+", "rows", str(size))
    return text if len(terms_of(size)) == 1 else f"({text})"


def _flops(kernel: Kernel, loops: Mapping[str, Size], sizes: Mapping[str, int]) -> int:
    each: float = _functions(kernel.epilogue).total()
    if kernel.reduction:
        operations = 1 + _functions([kernel.reduction.unguarded()[1]]).total()
        each += operations * _mean_terms(kernel.reduction, {**loops, **kernel.axes}, sizes)
    return round(each * evaluate(product(kernel.axes.values()), sizes))


def _mean_terms(reduction: Reduction, axes: Mapping[str, Size], sizes: Mapping[str, int]) -> float:
    """The terms that count at one point; an estimate where that differs from point to point."""
    conditions, rng, found = reduction.unguarded()[0], random.Random(0), []
    varies = conditions or not symbols_of(*reduction.axes.values()).isdisjoint(axes)
    for _ in range(SAMPLES if varies else 1):
        at = dict.fromkeys(symbols_of(*conditions), 0) | dict(sizes)
        for axis, extent in {**axes, **reduction.axes}.items():
            at[axis] = rng.randrange(evaluate(extent, at))
        counts = all(evaluate(condition, at) >= 0 for condition in conditions)
        found.append(counts * evaluate(product(reduction.axes.values()), at))
    return statistics.fmean(found)
