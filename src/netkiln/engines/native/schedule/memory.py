"""Memory planning: buffers share space in one workspace, the arena, when their lives allow."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.codegen.support import journal_bytes
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.ir.sizes import ceil_div


def overwrite_inputs(plan: k.Plan) -> None:
    """Store a result over an input that nothing reads later, whose lines are in cache already."""
    plan.items = _overwriting(plan.items, plan.bucket, _uses(plan.items))


def _uses(items: Sequence[k.Item]) -> Counter[Buffer]:
    return Counter(buffer for item in items for buffer in item.reads + item.writes)


def _overwriting(items: Sequence[k.Item], bucket: k.Bucket, uses: Counter[Buffer]) -> list[k.Item]:
    """Only among the buffers that have all their `uses` in these items."""
    own = {buffer for buffer, count in _uses(items).items() if count == uses[buffer]}
    writers = Counter(buffer for item in items for buffer in item.writes if buffer in own)
    items = [
        replace(x, body=_overwriting(x.body, bucket, uses)) if isinstance(x, k.Nest) else x
        for x in items
    ]
    last_user = {buffer: item for item in items for buffer in item.reads + item.writes}
    homes: dict[Buffer, Buffer] = {}
    for kernel in items:
        if not isinstance(kernel, k.Kernel) or kernel.scatters:
            continue
        spent = [
            x for x in _read_once(kernel) if last_user[x.buffer] is kernel and writers[x.buffer]
        ]
        for place, _ in kernel.stores:
            is_large = bucket.most_bytes(place.buffer) > tuning.NEGLIGIBLE_BYTES
            if is_large and writers[place.buffer] == 1:
                old = next((x for x in spent if _can_share(x, place)), None)
                if old:
                    spent.remove(old)
                    homes[place.buffer] = homes.get(old.buffer, old.buffer)

    def moved(x: Expr) -> Expr:
        return e.load(homes[x.buffer], x.indices) if x.op == "load" and x.buffer in homes else x

    return k.map_kernels(items, lambda kernel: [kernel.changed(moved)])


def _read_once(kernel: k.Kernel) -> Iterator[Expr]:
    """The loads of the epilogue that are the kernel's only use of their buffer."""
    found = e.loads(kernel.epilogue)
    uses = Counter([*(x.buffer for x in found + e.loads(kernel.terms)), *kernel.writes])
    return (x for x in found if uses[x.buffer] == 1)


def _can_share(old: Expr, new: Expr) -> bool:
    """Each point must overwrite just the element that it has read."""
    return (
        (old.dtype, old.indices) == (new.dtype, new.indices)
        and all(x.buffer.home == "arena" and not x.buffer.carried for x in (old, new))
        and not (old.buffer.is_overwritten or new.buffer.is_overwritten)
        and old.buffer.span_bytes == new.buffer.span_bytes
    )


def journal(plan: k.Plan) -> None:
    """State that is written before the call can no longer fail gets a journal, to undo it by."""
    last = max((n for n, item in enumerate(plan.items) if k.may_end_call(item)), default=-1)
    for kernel in k.kernels(plan.items[: last + 1]):
        for buffer in (x for x in kernel.writes if x.home == "state"):
            plan.journaled.add(kernel)
            size = journal_bytes(plan.bucket.most(buffer.span_bytes))
            plan.journals.setdefault(buffer, Buffer((size,), "uint8", strides=(1,)))


class _Block(NamedTuple):
    start: int
    end: int
    death: int
    buffer: Buffer


def allocate(plan: k.Plan) -> None:
    """What a fork's second thread writes lies apart, so that its lines stay in that one's cache."""
    spans = lifetimes(plan.items, itertools.count())
    spans |= dict.fromkeys([*plan.kept, *plan.journals.values()], (-1, sys.maxsize))
    theirs = [b for x in k.nests(plan.items) if isinstance(x, k.Fork) for b in x.body[1].writes]
    theirs = [buffer for buffer in theirs if buffer not in plan.kept]  # those lie at fixed offsets
    apart = {buffer: spans.pop(buffer) for buffer in theirs if buffer in spans}
    lower, upper = first_fit(spans, plan.bucket), first_fit(apart, plan.bucket)
    covered = {other for _, below in lower.values() for other in below}
    tops = [buffer for buffer in lower if buffer not in covered]
    plan.arena = lower | {b: x._replace(below=x.below or tops) for b, x in upper.items()}


def first_fit(
    spans: Mapping[Buffer, tuple[int, int]], bucket: k.Bucket, alignment: int = CACHE_LINE
) -> k.Arena:
    """At the bucket's largest sizes, in order of birth."""
    arena: k.Arena = {}
    starts: dict[Buffer, int] = {}
    live: list[_Block] = []  # lowest first
    for buffer, (birth, death) in sorted(spans.items(), key=lambda entry: entry[1][0]):
        live = [block for block in live if block.death >= birth]
        size = ceil_div(buffer.span_bytes, alignment) * alignment
        needed, gaps = bucket.most(size), [0, *(block.end for block in live)]
        fits = (n for n, block in enumerate(live) if block.start - gaps[n] >= needed)
        rank = next(fits, len(live))
        arena[buffer] = k.Allocation(size, [live[rank - 1].buffer] if rank else [])
        if rank < len(live):
            arena[live[rank].buffer].below.append(buffer)
        starts[buffer] = gaps[rank]
        live.insert(rank, _Block(gaps[rank], gaps[rank] + needed, death, buffer))
    return {buffer: arena[buffer] for buffer in sorted(arena, key=starts.__getitem__)}


def lifetimes(items: Sequence[k.Item], clock: Iterator[int]) -> dict[Buffer, tuple[int, int]]:
    """Each buffer's first and last use. One that is also used outside a loop lives through it."""
    uses: dict[Buffer, list[tuple[tuple[int, int], tuple[int, int]]]] = {}
    for item in items:
        start = next(clock)
        if isinstance(item, k.Nest):
            spans = lifetimes(item.body, clock)
        else:
            spans = {b: (start, start) for b in item.reads + item.writes if b.home == "arena"}
        whole = start, next(clock)
        if isinstance(item, k.Branch) and item.flag.home == "arena":
            spans[item.flag] = whole
        for buffer, span in spans.items():
            # Its threads are at different kernels at one time.
            own = whole if isinstance(item, k.ParallelFor | k.Fork) else span
            uses.setdefault(buffer, []).append((own, whole))
    return {
        buffer: found[0][0] if len(found) == 1 else (found[0][1][0], found[-1][1][1])
        for buffer, found in uses.items()
    }
