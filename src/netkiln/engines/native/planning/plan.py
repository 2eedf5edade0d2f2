"""The passes, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from netkiln.engines.native.interface import ONE_PIECE_A_THREAD
from netkiln.engines.native.planning.arena import Arena, plan_arena
from netkiln.engines.native.planning.batching import share_loops
from netkiln.engines.native.planning.blocking import ENOUGH_UNITS
from netkiln.engines.native.planning.fusion import fuse
from netkiln.engines.native.planning.hoisting import Tiler
from netkiln.engines.native.planning.layout import lay_out
from netkiln.engines.native.planning.lowering import lower
from netkiln.engines.native.planning.overwriting import overwrite_inputs
from netkiln.engines.native.planning.splitting import split_reductions
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import (
    Bucket,
    Item,
    Kernel,
    Loop,
    Nest,
    Share,
    kernels,
    with_loops,
)
from netkiln.engines.native.target import Target
from netkiln.ir.graph import Program
from netkiln.ir.sizes import product

# Handing out a kernel costs about a microsecond, and moving its data between cores some more.
PROGRAM_WORTH_SHARING = 150_000
STREAM_WORTH_SHARING = 20_000
KERNEL_WORTH_SHARING = 8_000
LOOP_STEP_WORTH_SHARING = 20_000
# Claiming a piece is an atomic instruction, which waits for all loads under way.
PIECE_CYCLES, LEAST_PIECE_CYCLES = 15_000, 3_000
MAX_PIECES = 64


class Plan(NamedTuple):
    """Nothing in it depends on the thread count, so neither does any result."""

    target: Target
    bucket: Bucket
    items: list[Item]
    tilings: dict[Kernel, Tiling]
    originals: dict[Kernel, Kernel]
    """For a kernel, the first of the same structure. It has that one's tiling and code."""
    pieces: dict[Item, int]
    """How finely threads share each kernel or loop. The caller alone runs those not listed."""
    arena: Arena


def plan(program: Program, target: Target, bucket: Bucket) -> Plan:
    bucket = Bucket(bucket)
    items = share_loops(fuse(lower(program), bucket), target, bucket)
    tiler = Tiler(target, bucket)
    items = split_reductions(lay_out(items, bucket), bucket)
    items = tiler.tile(overwrite_inputs(items, bucket))
    tilings = {kernel: tiler.tilings[kernel] for kernel in kernels(items)}
    pieces: dict[Item, int] = {}
    # A product with one row moves almost nothing between cores, and gains a second cache.
    streaming = (t.cycles for k, t in tilings.items() if k.reduction and not t.rows)
    if (
        max(streaming, default=0) >= STREAM_WORTH_SHARING
        or _cycles(items, tilings, bucket) >= PROGRAM_WORTH_SHARING
    ):
        pieces = dict(_pieces(items, tilings, bucket, KERNEL_WORTH_SHARING))
    return Plan(target, bucket, items, tilings, tiler.originals, pieces, plan_arena(items, bucket))


def _cycles(items: Sequence[Item], tilings: Mapping[Kernel, Tiling], bucket: Bucket) -> float:
    return sum(tilings[kernel].cycles * bucket.points(loops) for kernel, loops in with_loops(items))


def _pieces(
    items: Sequence[Item], tilings: Mapping[Kernel, Tiling], bucket: Bucket, worth: int
) -> Iterator[tuple[Item, int]]:
    for item in items:
        cycles = _cycles([item], tilings, bucket)
        if cycles < worth:
            continue
        if isinstance(item, Share):
            yield item, ONE_PIECE_A_THREAD
        if isinstance(item, Nest):
            inner = LOOP_STEP_WORTH_SHARING if isinstance(item, Loop) else worth
            yield from _pieces(item.body, tilings, bucket, inner)
        elif isinstance(item, Kernel) and not item.scatters:
            units = bucket.most(product(tilings[item].digits(item).values()))
            wanted = max(ENOUGH_UNITS, int(cycles / PIECE_CYCLES))
            yield item, min(units, wanted, int(cycles / LEAST_PIECE_CYCLES), MAX_PIECES)
