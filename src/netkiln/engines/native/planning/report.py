"""A plan's kernels in words, for `explain`."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning.plan import Plan, repeats
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import Bucket, Kernel, Packer, Share, kernels
from netkiln.ir.sizes import Size, product, terms_of


class KernelReport(NamedTuple):
    origin: str
    work: str
    schedule: str
    pieces: int
    flops: int
    """At the largest sizes of the bucket."""


def report(plan: Plan) -> list[KernelReport]:
    shares = (item for item in plan.items if isinstance(item, Share))
    pieces = plan.pieces | {k: plan.pieces.get(x, 1) for x in shares for k in kernels(x.body)}
    return [
        KernelReport(
            " + ".join(kernel.origins),
            _work(kernel),
            _schedule(kernel, plan.tilings[kernel]) + (f", {count} times" if count > 1 else ""),
            pieces.get(kernel, 1),
            count * _flops(kernel, plan.bucket),
        )
        for kernel, count in repeats(plan.items, plan.bucket)
    ]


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
    if "chunk" in str(size):
        return "chunk"
    text = re.sub(r"rows\d+", "rows", str(size))
    return text if len(terms_of(size)) == 1 else f"({text})"


def _flops(kernel: Kernel, bucket: Bucket) -> int:
    each = _functions(kernel.epilogue).total()
    if kernel.reduction:
        _, term = kernel.reduction.unguarded()
        terms = bucket.most(product(kernel.reduction.axes.values()))
        each += terms * (1 + _functions([term]).total())
    return each * bucket.most(product(kernel.axes.values()))
