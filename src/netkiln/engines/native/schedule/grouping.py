"""Kernels that work on a small group of neighbouring points at once.

A pooling then joins the convolution before it, whose results never reach memory, and a 3 by 3
convolution shares multiplications between its points (`winograd.py`).
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.lower.indexing import unravel
from netkiln.engines.native.lower.words import word_function
from netkiln.engines.native.schedule.winograd import in_cache, winograd
from netkiln.ir.sizes import coefficient, symbol, symbols_of


def group_points(plan: k.Plan, saves_memory: bool = False) -> None:
    """`saves_memory` does without Winograd's method, whose operands are larger."""
    users: defaultdict[Buffer, list[k.Kernel]] = defaultdict(list)
    for kernel in k.kernels(plan.items):
        for buffer in {*kernel.reads, *kernel.writes}:
            users[buffer].append(kernel)

    def block(old: Sequence[k.Item]) -> list[k.Item]:
        items = [replace(x, body=block(x.body)) if isinstance(x, k.Nest) else x for x in old]
        new: dict[k.Item, list[k.Item]] = {}
        for position, item in enumerate(items):
            if isinstance(item, k.Kernel) and item.reduction:
                pooling = _only_reader(item, users, items[position + 1 :])
                new |= _grouped(
                    item, None if pooling in new else pooling, plan.bucket, saves_memory
                )
        return [y for x in items for y in new.get(x, [x])]

    plan.items = block(plan.items)


def _grouped(
    kernel: k.Kernel, pooling: k.Kernel | None, bucket: k.Bucket, saves_memory: bool
) -> dict[k.Item, list[k.Item]]:
    """What takes the place of each."""
    if not saves_memory and (fewer := winograd(kernel, bucket)):
        by_weights, by_image, product = fewer
        if pooling and (joined := _joined(product, pooling)):
            return {kernel: [], pooling: [by_weights, *in_cache(by_image, joined, bucket)]}
        return {kernel: [by_weights, *in_cache(by_image, product, bucket)]}
    apart = pooling and _by_windows(kernel, pooling, bucket)
    if pooling and apart and (joined := _joined(apart, pooling)):
        return {kernel: [], pooling: [joined]}
    return {}


def _only_reader(
    kernel: k.Kernel, users: Mapping[Buffer, list[k.Kernel]], later: Sequence[k.Item]
) -> k.Kernel | None:
    """Of all that the kernel makes, if the kernel can wait until that one runs."""
    buffer, *others = kernel.writes
    if others or buffer.home != "arena" or buffer.carried or buffer.is_overwritten:
        return None
    first, *readers = users[buffer]
    if first is not kernel or len(readers) != 1 or readers[0].reduction or readers[0].scatters:
        return None
    for item in later:
        if not set(item.writes).isdisjoint(kernel.reads):
            break
        if item is readers[0]:
            return readers[0]
    return None


def _by_windows(kernel: k.Kernel, pooling: k.Kernel, bucket: k.Bucket) -> k.Kernel | None:
    """With one point for each of the pooling's windows. Long sums do not wait for memory."""
    reduction, (store,) = kernel.reduction, kernel.stores
    assert reduction
    read = next(x for x in e.loads(pooling.epilogue) if x.buffer is store.buffer)
    steps = {
        str(own): step
        for own, index in zip(store.target.indices, read.indices)
        for name in symbols_of(index).intersection(pooling.axes)
        if str(own) in kernel.axes
        and isinstance(step := coefficient(index, name), int)
        and step > 1
    }
    count, extents = math.prod(steps.values()), list(reduction.axes.values())
    is_plain = all(isinstance(x, int) for x in extents) and not kernel.control_axes
    is_short = bucket.points(reduction.axes) <= tuning.MAX_POOLED_TERMS and not word_function(
        kernel
    )
    if not (is_plain and is_short and 1 < count <= tuning.MAX_UNROLLED_TAPS):
        return None
    taps = unravel(symbol(k.APART), tuple(steps.values()))
    moved = {axis: symbol(axis) * step + tap for (axis, step), tap in zip(steps.items(), taps)}
    term = e.substituted(reduction.term, moved)
    places = itertools.product(*map(range, steps.values()))
    totals = {place: k.total_apart(number, term.dtype) for number, place in enumerate(places)}
    axes = {k.APART: count, **reduction.axes}
    return kernel.in_groups(steps, totals, reduction._replace(axes=axes, term=term))


def _joined(first: k.Kernel, second: k.Kernel) -> k.Kernel | None:
    """One kernel for both, if each point of the second reads just what one of the first stores."""
    values = dict(first.stores)
    reads = [x for x in e.loads(second.epilogue) if x.buffer in first.writes]
    names = {
        theirs: own
        for index, other in zip(first.stores[0].target.indices, reads[0].indices)
        for own in symbols_of(index).intersection(first.axes)
        for theirs in symbols_of(other).intersection(second.axes)
    }
    extents = {own: second.axes[theirs] for theirs, own in names.items()}
    if len(extents) != len(second.axes) or extents != first.axes:
        return None
    renamed = second.changed(e.substitution({old: symbol(new) for old, new in names.items()}))
    if any(x.buffer in first.writes and x not in values for x in e.loads(renamed.epilogue)):
        return None
    stores = renamed.changed(lambda x: values.get(x, x)).stores
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return replace(first, stores=stores, origins=origins)
