"""Dividing work between threads: loops by their examples, and kernels into pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.interface import ONE_PIECE_A_THREAD
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import Size, product, symbol


def parallelize_loops(plan: k.Plan) -> None:
    """Give each thread its own examples for all the steps of a recurrent loop.

    Threads then never wait for each other inside the loop, and a step's values stay in one cache.
    """
    unit = plan.target.registers // 4  # the rows of a good tile

    def changed(item: k.Item, name: str) -> k.Item:
        if isinstance(item, k.Branch):
            return replace(item, body=[changed(x, f"{name}_{n}") for n, x in enumerate(item.body)])
        if isinstance(item, k.Loop) and (batch := _batch_of(item, plan.target, plan.bucket, unit)):
            parallel = k.ParallelFor([item], batch, unit, f"first{name}", f"rows{name}")
            plan.bucket[parallel.rows] = (unit, plan.bucket.most(batch))
            return _narrowed(parallel)
        return item

    plan.items = [changed(item, str(number)) for number, item in enumerate(plan.items)]


def _batch_of(loop: k.Loop, target: Target, bucket: k.Bucket, unit: int) -> Size | None:
    if any(isinstance(x, k.Branch) for x in k.nests(loop.body)):
        return None
    written = set(loop.writes)
    for batch in dict.fromkeys(size for b in loop.writes if b.carried for size in b.shape[1:2]):
        weights = {b for b in loop.reads if batch not in b.shape}
        size = sum(map(bucket.most_bytes, weights)) / target.panel_bytes
        # Each thread reads all the weights at each step. The more they outgrow its cache, the more
        # examples it needs to make up for that.
        units = bucket.least(batch) // unit
        pays = units >= 2 and size <= 1.5 * (units - 1)
        if pays and all(
            _keeps_rows_apart(kernel, batch, written) for kernel in k.kernels(loop.body)
        ):
            return batch
    return None


def _batch_axis(kernel: k.Kernel, batch: Size) -> str | None:
    return next((axis for axis, size in kernel.axes.items() if size == batch), None)


def _keeps_rows_apart(kernel: k.Kernel, batch: Size, written: set[Buffer]) -> bool:
    """Whether, of all that the loop writes, each example touches only its own rows."""
    axis = _batch_axis(kernel, batch)
    touched = (x for x in kernel.expressions if x.op == "load" and x.buffer in written)
    return axis is not None and all(
        batch in x.buffer.shape and x.indices[x.buffer.shape.index(batch)] == symbol(axis)
        for x in touched
    )


def _narrowed(parallel: k.ParallelFor) -> k.ParallelFor:
    def narrow(kernel: k.Kernel) -> list[k.Item]:
        axis = _batch_axis(kernel, parallel.batch)
        assert axis
        moved = kernel.changed(e.substitution({axis: symbol(parallel.first) + symbol(axis)}))
        return [replace(moved, axes={**kernel.axes, axis: symbol(parallel.rows)})]

    return replace(parallel, body=k.map_kernels(parallel.body, narrow))


def partition(plan: k.Plan) -> None:
    """Choose the kernels that repay the thread pool, and into how many pieces each is cut."""
    if repays_the_pool(plan):
        plan.pieces = dict(_pieces(plan.items, plan, tuning.PARALLEL_KERNEL))


def repays_the_pool(plan: k.Plan) -> bool:
    streaming = (t.cycles for kernel, t in plan.tilings.items() if kernel.reduction and not t.rows)
    is_long = _cycles(plan.items, plan) >= tuning.PARALLEL_PROGRAM
    return is_long or max(streaming, default=0) >= tuning.PARALLEL_STREAM


def _cycles(items: Sequence[k.Item], plan: k.Plan) -> float:
    return sum(plan.tilings[x].cycles * plan.bucket.points(n) for x, n in k.with_loops(items))


def _pieces(items: Sequence[k.Item], plan: k.Plan, worth: int) -> Iterator[tuple[k.Item, int]]:
    for item in items:
        cycles = _cycles([item], plan)
        if cycles < worth:
            continue
        if isinstance(item, k.ParallelFor):
            # Blocks take the same time however they are dealt out, so an idle thread may steal one.
            has_blocks = any(isinstance(x, k.Blocks) for x in k.nests(item.body))
            yield item, tuning.MAX_PIECES if has_blocks else ONE_PIECE_A_THREAD
        if isinstance(item, k.Nest):
            inner = tuning.PARALLEL_LOOP_STEP if isinstance(item, k.Loop) else worth
            yield from _pieces(item.body, plan, inner)
        elif isinstance(item, k.Kernel) and not item.scatters:
            units = plan.bucket.most(product(plan.tilings[item].grid(item).values()))
            wanted = max(tuning.ENOUGH_UNITS, int(cycles / tuning.PIECE_CYCLES))
            most = min(units, int(cycles / tuning.LEAST_PIECE_CYCLES), tuning.MAX_PIECES)
            yield item, min(wanted, most)
