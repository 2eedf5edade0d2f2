"""Tile every kernel, and pack a loop's weights once, before the loop, instead of at each step."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.kernels import (
    CriticalSection,
    Item,
    Kernel,
    Nest,
    Packer,
    Plan,
    Store,
    kernels,
    map_kernels,
)
from netkiln.engines.native.tiling.search import choose_tiling
from netkiln.ir.sizes import ceil_div, symbols_of


def tile(plan: Plan) -> None:
    by_structure: dict[Hashable, Kernel] = {}

    def block(items: Sequence[Item]) -> list[Item]:
        result: list[Item] = []
        for item in items:
            if isinstance(item, CriticalSection):
                item = replace(item, body=block(item.body))
            elif isinstance(item, Nest):
                item = _tile_loop(item, plan, result)
            elif isinstance(item, Kernel):
                original = plan.originals[item] = by_structure.setdefault(item.structure(), item)
                known = plan.tilings.get(original)
                plan.tilings[item] = known or choose_tiling(item, plan.target, plan.bucket)
            result.append(item)
        return result

    plan.items = block(plan.items)
    plan.tilings = {kernel: plan.tilings[kernel] for kernel in kernels(plan.items)}


def _tile_loop(loop: Nest, plan: Plan, before: list[Item]) -> Nest:
    """The kernels that pack its weights are added to `before`."""
    written = set(loop.writes)

    def tiled(kernel: Kernel) -> list[Item]:
        reduced = kernel.reduction.axes if kernel.reduction else {}
        known, extents = {*kernel.axes, *reduced, *plan.bucket}, symbols_of(*reduced.values())
        unwritten = (x for x in e.loads(kernel.terms) if x.buffer not in written)
        invariant = [x for x in unwritten if x.symbols | extents <= known]
        tiling = choose_tiling(kernel, plan.target, plan.bucket, invariant)
        if tiling.packs_once:
            assert tiling.column
            columns = kernel.axes[tiling.column]
            vectors = ceil_div(columns, tiling.span), *reduced.values(), len(tiling.offsets)
            count = math.prod(map(plan.bucket.most, vectors))
            shape = (count * tiling.width,)
            packed = {x: Buffer(shape, x.dtype, strides=(1,)) for x in tiling.panels}
            stores = tuple(Store(e.load(buffer, [0]), x) for x, buffer in packed.items())
            packer = Packer({tiling.column: columns}, stores, None, kernel.origins, {}, reduced)
            plan.tilings[packer] = replace(tiling, rows=(), cycles=4 * count * len(packed))
            before.append(packer)
            kernel = replace(kernel, packed=packed)
        plan.tilings[kernel] = tiling
        return [kernel]

    return replace(loop, body=map_kernels(loop.body, tiled))
