"""Give every intermediate buffer an offset in one workspace, reusing the space of dead ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.schedule import Bucket, Item, Nest, Share


class Arena(NamedTuple):
    offsets: dict[Buffer, int]
    size: int


def plan_arena(items: Sequence[Item], bucket: Bucket) -> Arena:
    """First fit, in order of birth."""
    spans = lifetimes(items, itertools.count())
    offsets, size = {}, 0
    live: list[tuple[int, int, int]] = []  # start, end, last use
    for buffer, (birth, death) in sorted(spans.items(), key=lambda entry: entry[1][0]):
        live = sorted(block for block in live if block[2] >= birth)
        needed, start = buffer_bytes(buffer, bucket), 0
        for taken, end, _ in live:
            if taken - start >= needed:
                break
            start = end
        offsets[buffer], size = start, max(size, start + needed)
        live.append((start, start + needed, death))
    return Arena(offsets, size)


def buffer_bytes(buffer: Buffer, bucket: Bucket) -> int:
    assert buffer.strides is not None
    extents = zip(buffer.shape, buffer.strides)
    elements = 1 + sum((bucket.most(size) - 1) * bucket.most(stride) for size, stride in extents)
    return -(-elements * buffer.itemsize // CACHE_LINE) * CACHE_LINE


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
