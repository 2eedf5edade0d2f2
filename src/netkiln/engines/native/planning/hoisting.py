"""Tile every kernel, and pack a loop's weights once, before the loop, instead of at each step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.planning.tile_search import choose_tiling
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import (
    Bucket,
    Item,
    Kernel,
    Nest,
    Packer,
    Section,
    Store,
    map_kernels,
)
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import ceil_div, product, symbols_of


class Tiler:
    def __init__(self, target: Target, bucket: Bucket) -> None:
        self.target, self.bucket = target, bucket
        self.tilings: dict[Kernel, Tiling] = {}
        self.originals: dict[Kernel, Kernel] = {}
        self.by_structure: dict[Hashable, Kernel] = {}

    def tile(self, items: Sequence[Item]) -> list[Item]:
        result: list[Item] = []
        for item in items:
            if isinstance(item, Section):
                item = replace(item, body=self.tile(item.body))
            elif isinstance(item, Nest):
                item = self.tile_loop(item, result)
            elif isinstance(item, Kernel):
                original = self.by_structure.setdefault(item.structure(), item)
                self.originals[item], known = original, self.tilings.get(original)
                self.tilings[item] = known or choose_tiling(item, self.target, self.bucket)
            result.append(item)
        return result

    def tile_loop(self, loop: Nest, before: list[Item]) -> Nest:
        written = set(loop.writes)

        def tile(kernel: Kernel) -> list[Item]:
            reduced = kernel.reduction.axes if kernel.reduction else {}
            known, extents = {*kernel.axes, *reduced, *self.bucket}, symbols_of(*reduced.values())
            unwritten = (x for x in e.loads(kernel.terms) if x.buffer not in written)
            steady = [x for x in unwritten if x.symbols | extents <= known]
            tiling = choose_tiling(kernel, self.target, self.bucket, steady)
            if tiling.packs_once:
                kernel = replace(
                    kernel, packed={x: self.room(kernel, tiling, x) for x in tiling.panels}
                )
                before.append(self.packer(kernel, tiling))
            self.tilings[kernel] = tiling
            return [kernel]

        return replace(loop, body=map_kernels(loop.body, tile))

    def room(self, kernel: Kernel, tiling: Tiling, load: Expr) -> Buffer:
        assert kernel.reduction and tiling.column
        tiles = ceil_div(kernel.axes[tiling.column], tiling.span)
        shape = tiles, *kernel.reduction.axes.values(), len(tiling.offsets) * tiling.width
        return Buffer((product(map(self.bucket.most, shape)),), load.dtype, strides=(1,))

    def packer(self, kernel: Kernel, tiling: Tiling) -> Packer:
        assert kernel.reduction and tiling.column
        stores = tuple(Store(e.load(room, [0]), x) for x, room in kernel.packed.items())
        axes = {tiling.column: kernel.axes[tiling.column]}
        packer = Packer(axes, stores, None, kernel.origins, terms_axes=kernel.reduction.axes)
        vectors = sum(self.bucket.most(room.shape[0]) for room in packer.writes) / tiling.width
        self.tilings[packer] = replace(tiling, rows=(), cycles=4 * vectors)
        return packer
