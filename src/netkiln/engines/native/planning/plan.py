"""The passes, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netkiln.engines.native.planning.arena import Arena, plan_arena
from netkiln.engines.native.planning.fusion import fuse
from netkiln.engines.native.planning.layout import lay_out
from netkiln.engines.native.planning.lowering import lower
from netkiln.engines.native.planning.splitting import split_reductions
from netkiln.engines.native.planning.tiling import Tiling, choose_tiling
from netkiln.engines.native.schedule import Bucket, Item, Kernel, Loop, Nest, kernels
from netkiln.engines.native.target import Target
from netkiln.ir.graph import Program
from netkiln.ir.sizes import product

# Handing out a kernel costs about a microsecond, and moving its data between cores some more.
PROGRAM_WORTH_SHARING = 150_000
KERNEL_WORTH_SHARING = 12_000
PIECE_CYCLES = 3_000
MAX_PIECES = 64


class Plan(NamedTuple):
    """Nothing in it depends on the thread count, so neither does any result."""

    target: Target
    bucket: Bucket
    items: list[Item]
    tilings: dict[Kernel, Tiling]
    pieces: dict[Kernel, int]
    arena: Arena


def plan(program: Program, target: Target, bucket: Bucket) -> Plan:
    items = split_reductions(lay_out(fuse(lower(program)), bucket), bucket)
    tilings = {kernel: choose_tiling(kernel, target, bucket) for kernel in kernels(items)}
    cycles = sum(tilings[kernel].cycles * count for kernel, count in repeats(items, bucket))
    pieces = {
        kernel: _pieces(kernel, tiling, bucket) if cycles >= PROGRAM_WORTH_SHARING else 1
        for kernel, tiling in tilings.items()
    }
    return Plan(target, bucket, items, tilings, pieces, plan_arena(items, bucket))


def repeats(items: Sequence[Item], bucket: Bucket) -> Iterator[tuple[Kernel, int]]:
    """Each kernel, with the most times that one call runs it."""
    for item in items:
        if isinstance(item, Nest):
            count = bucket.most(item.count) if isinstance(item, Loop) else 1
            yield from ((kernel, count * inner) for kernel, inner in repeats(item.body, bucket))
        elif isinstance(item, Kernel):
            yield item, 1


def _pieces(kernel: Kernel, tiling: Tiling, bucket: Bucket) -> int:
    if kernel.scatters or tiling.cycles < KERNEL_WORTH_SHARING:
        return 1
    units = bucket.most(product(tiling.digits(kernel).values()))
    return min(units, int(tiling.cycles / PIECE_CYCLES), MAX_PIECES)
