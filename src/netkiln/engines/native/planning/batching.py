"""Give each thread its own examples for all the steps of a loop.

Threads then never wait for each other inside the loop, and a step's values stay in one cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.schedule import Bucket, Item, Kernel, Loop, Share, kernels, map_kernels
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import Size, symbol


def share_loops(items: Sequence[Item], target: Target, bucket: Bucket) -> list[Item]:
    """Adds the range of each share's `rows` symbol to the bucket."""
    unit = target.registers // 4  # the rows of a good tile
    result = list(items)
    for number, item in enumerate(items):
        if isinstance(item, Loop) and (batch := _batch_of(item, target, bucket, unit)):
            share = Share([item], batch, unit, f"first{number}", f"rows{number}")
            bucket[share.rows] = (unit, bucket.most(batch))
            result[number] = _narrowed(share)
    return result


def _batch_of(loop: Loop, target: Target, bucket: Bucket, unit: int) -> Size | None:
    written = set(loop.writes)
    for batch in dict.fromkeys(size for b in loop.writes if b.carried for size in b.shape[1:2]):
        weights = {b for b in loop.reads if batch not in b.shape}
        size = sum(map(bucket.most_bytes, weights)) / target.panel_bytes
        # Each thread reads all the weights at each step. The more they outgrow its cache, the more
        # examples it needs to make up for that.
        units = bucket.least(batch) // unit
        pays = units >= 2 and size <= 1.5 * (units - 1)
        if pays and all(_keeps_rows_apart(k, batch, written) for k in kernels(loop.body)):
            return batch
    return None


def _batch_axis(kernel: Kernel, batch: Size) -> str | None:
    return next((axis for axis, size in kernel.axes.items() if size == batch), None)


def _keeps_rows_apart(kernel: Kernel, batch: Size, written: set[Buffer]) -> bool:
    """Whether, of all that the loop writes, each example touches only its own rows."""
    axis = _batch_axis(kernel, batch)
    touched = (x for x in kernel.expressions if x.op == "load" and x.buffer in written)
    return axis is not None and all(
        batch in x.buffer.shape and x.indices[x.buffer.shape.index(batch)] == symbol(axis)
        for x in touched
    )


def _narrowed(share: Share) -> Share:
    def narrow(kernel: Kernel) -> list[Item]:
        axis = _batch_axis(kernel, share.batch)
        assert axis
        moved = kernel.changed(e.substitution({axis: symbol(share.first) + symbol(axis)}))
        return [replace(moved, axes={**kernel.axes, axis: symbol(share.rows)})]

    return replace(share, body=map_kernels(share.body, narrow))
