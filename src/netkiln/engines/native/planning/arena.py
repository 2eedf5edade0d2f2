"""Give every intermediate buffer an offset in one workspace, reusing the space of dead ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.schedule import Bucket, Item, Nest, Share
from netkiln.ir.sizes import Size, ceil_div


class Place(NamedTuple):
    """A buffer takes `size` bytes, from the end of the highest of those `below` it."""

    size: Size
    below: list[Buffer]


Arena: TypeAlias = dict[Buffer, Place]
"""Lowest first. Offsets follow from the true sizes, so a call takes only the memory it needs."""


class _Block(NamedTuple):
    start: int
    end: int
    death: int
    buffer: Buffer


def plan_arena(items: Sequence[Item], bucket: Bucket) -> Arena:
    """First fit at the bucket's largest sizes, in order of birth."""
    spans = lifetimes(items, itertools.count())
    arena: Arena = {}
    starts: dict[Buffer, int] = {}
    live: list[_Block] = []  # lowest first
    for buffer, (birth, death) in sorted(spans.items(), key=lambda entry: entry[1][0]):
        live = [block for block in live if block.death >= birth]
        size = ceil_div(buffer.span_bytes, CACHE_LINE) * CACHE_LINE
        needed, gaps = bucket.most(size), [0, *(block.end for block in live)]
        fits = (n for n, block in enumerate(live) if block.start - gaps[n] >= needed)
        rank = next(fits, len(live))
        arena[buffer] = Place(size, [live[rank - 1].buffer] if rank else [])
        if rank < len(live):
            arena[live[rank].buffer].below.append(buffer)
        starts[buffer] = gaps[rank]
        live.insert(rank, _Block(gaps[rank], gaps[rank] + needed, death, buffer))
    return {buffer: arena[buffer] for buffer in sorted(arena, key=starts.__getitem__)}


def lifetimes(items: Sequence[Item], clock: Iterator[int]) -> dict[Buffer, tuple[int, int]]:
    """Each buffer's first and last use. One that is also used outside a loop lives through it."""
    uses: dict[Buffer, list[tuple[tuple[int, int], tuple[int, int]]]] = {}
    for item in items:
        start = next(clock)
        if isinstance(item, Nest):
            spans = lifetimes(item.body, clock)
        else:
            spans = {b: (start, start) for b in item.reads + item.writes if b.home == "arena"}
        whole = start, next(clock)
        for buffer, span in spans.items():
            # The threads of a share are at different kernels at one time.
            uses.setdefault(buffer, []).append((whole if isinstance(item, Share) else span, whole))
    return {
        buffer: found[0][0] if len(found) == 1 else (found[0][1][0], found[-1][1][1])
        for buffer, found in uses.items()
    }
