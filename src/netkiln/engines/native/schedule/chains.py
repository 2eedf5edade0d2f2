"""Rows stay on their core: a thread takes a block of examples through a whole chain of kernels.

A reduction over the examples, such as a small weight's gradient, joins the chain too. It leaves one
result for each block, and those are combined afterwards. The blocks depend on the batch alone, so
the thread count changes no bit.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.lower.indexing import unrolled
from netkiln.engines.native.schedule.hoisting import constant_buffers
from netkiln.engines.native.schedule.order import Footprint, strands
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import Size, symbol


def chain(plan: k.Plan) -> None:
    if _recomputes(plan.program.roots):  # it asks for little memory, and a chain holds all at once
        return
    constants, names = constant_buffers(plan), dict[tuple[Size, int], int]()

    def block(given: Sequence[k.Item]) -> list[k.Item]:
        items = deque(
            replace(x, body=block(x.body)) if isinstance(x, k.Branch) else x for x in given
        )
        result, tried = list[k.Item](), set[k.Item]()
        while items:
            first = items[0]
            if first in tried or not isinstance(first, k.Kernel) or _blocks(first, plan.bucket) < 2:
                result.append(items.popleft())
                continue
            shape = next(iter(first.axes.values())), _blocks(first, plan.bucket)
            # Equal kernels of different chains share their code only under equal names.
            found = _Chain(plan, *shape, names.setdefault(shape, len(names)), constants)
            taken = found.take(items)
            tried.update([first], found.members)
            if found.pays():
                result += [*found.earlier, found.nest()]
                items = deque([*found.later, *islice(items, taken, None)])
        return result

    plan.items = block(plan.items)


def _recomputes(roots: Iterable[Node]) -> bool:
    return any(
        isinstance(x.op, p.Barrier)
        or (isinstance(x.op, p.MultiResult) and _recomputes(x.op.body.results))
        for x in ordered(roots)
    )


def _blocks(kernel: k.Kernel, bucket: k.Bucket) -> int:
    """A power of two, as cores come in. An image or a sequence counts as many rows."""
    sizes = list(kernel.axes.values())
    if not sizes:
        return 1
    rows = bucket.points(kernel.axes) // (bucket.most(sizes[-1]) if sizes[1:] else 1)
    wanted = max(rows // tuning.BLOCK_ROWS, 2 * (rows >= tuning.LEAST_CHAINED_ROWS))
    most = min(wanted, bucket.least(sizes[0]) // tuning.LEAST_BLOCK_EXAMPLES, tuning.MAX_PIECES)
    return 1 << max(most, 1).bit_length() - 1


class _Chain:
    """Sorts items into those before the chain, its own kernels, and those after it."""

    def __init__(
        self, plan: k.Plan, batch: Size, blocks: int, name: int, constants: Collection[Buffer]
    ) -> None:
        self.plan, self.bucket, self.constants = plan, plan.bucket, constants
        self.batch, self.blocks, self.name = batch, blocks, name
        self.earlier, self.later = list[k.Item](), list[k.Item]()
        self.members: dict[k.Kernel, str] = {}
        """Each with its axis of examples."""
        self.dimensions: dict[Buffer, int] = {}
        """Where the examples lie in each buffer that the members write."""
        self.own, self.behind = Footprint(), Footprint()
        self.number = symbol(f"chain{name}") + symbol(f"turn{name}")
        self.bytes = 0

    def take(self, items: Sequence[k.Item]) -> int:
        """Sort the items up to the last that joins, and say how many those are."""
        taken = earlier = later = 0
        for count, item in enumerate(items, 1):
            if isinstance(item, k.Kernel) and (self.join(item) or self.join_by_blocks(item)):
                taken, earlier, later = count, len(self.earlier), len(self.later)
            elif self.members and count - taken < tuning.MAX_CHAIN_GAP:
                self.set_aside(item)
            else:
                break
        del self.earlier[earlier:], self.later[later:]
        return taken

    def pays(self) -> bool:
        cycles = sorted(map(self.cycles, self.members))
        if sum(cycles[:-1]) < tuning.CHAIN_CYCLES:
            return False
        if self.blocks > 2:  # threads share so many rows well, except to sum over them
            return any(axis not in kernel.axes for kernel, axis in self.members.items())
        # Two networks do better on a thread each, where their weights stay too.
        large = {x for x in self.dimensions if self.bucket.most_bytes(x) > tuning.NEGLIGIBLE_BYTES}
        apart = sorted(sum(map(self.cycles, x)) for x in strands(list(self.members), large))
        return sum(apart[:-1]) < sum(cycles) / 3

    def cycles(self, kernel: k.Kernel) -> float:
        terms = self.bucket.points(kernel.reduction.axes) if kernel.reduction else 0
        each = terms + sum(map(e.instructions, e.walk(kernel.epilogue))) + 2
        lanes = self.plan.target.vector_bytes // 4
        return self.bucket.points(kernel.axes) * each / lanes / tuning.ARITHMETIC_PORTS

    def set_aside(self, item: k.Item) -> None:
        if self.own.precedes(item) or self.behind.precedes(item):
            self.behind.add(item)
            self.later.append(item)
        else:
            self.earlier.append(item)

    def axis_of(self, kernel: k.Kernel, axes: Iterable[tuple[str, Size]]) -> str | None:
        """The one of these along which it reads just its own examples of the chain's buffers."""
        candidates = [axis for axis, size in axes if size == self.batch]
        if not candidates or kernel.scatters or self.behind.precedes(kernel):
            return None
        if self.cycles(kernel) > tuning.LONG_KERNEL:
            return None
        loads = e.loads(kernel.terms + kernel.epilogue)
        made = [x for x in loads if x.buffer in self.dimensions]
        for axis in candidates:
            shared = {x.buffer for x in loads if axis not in x.symbols}
            # Each thread would fetch all of a large matrix, where sharing the kernel splits it.
            fits = sum(map(self.bucket.most_bytes, shared)) <= self.plan.target.panel_bytes
            if fits and all(x.indices[self.dimensions[x.buffer]] == symbol(axis) for x in made):
                return axis
        return None

    def join(self, kernel: k.Kernel) -> bool:
        is_fed = not self.dimensions.keys().isdisjoint(kernel.reads)
        axis = self.axis_of(kernel, list(kernel.axes.items())[: None if is_fed else 1])
        # All of a chain's buffers live at once, and a block of each is to stay in cache.
        size = self.bytes + sum(map(self.bucket.most_bytes, kernel.writes))
        fits = size <= 2 * self.plan.target.panel_bytes * self.blocks
        if axis is None or not fits:
            return False
        dimensions = {}
        for place, _ in kernel.stores:
            buffer = place.buffer
            if buffer.is_overwritten or buffer.carried or buffer in self.constants:
                return False
            if symbol(axis) not in place.indices:
                return False
            dimensions[buffer] = place.indices.index(symbol(axis))
            if self.dimensions.get(buffer, dimensions[buffer]) != dimensions[buffer]:
                return False
        self.dimensions |= dimensions
        self.add(kernel, axis)
        self.bytes = size
        return True

    def join_by_blocks(self, kernel: k.Kernel) -> bool:
        """Where the blocks' results are less to pass between threads than their terms."""
        if not (reduction := kernel.reduction) or k.APART in reduction.axes:
            return False
        axes = {"part": self.blocks, **kernel.axes}
        parts = Buffer(tuple(axes.values()), reduction.term.dtype)
        place = e.load(parts, [self.number, *map(symbol, kernel.axes)])
        part = replace(kernel, stores=(k.Store(place, Expr("reduced", parts.dtype)),))
        operands = self.dimensions.keys() & part.reads
        size = sum(map(self.bucket.most_bytes, operands))
        if size <= tuning.NEGLIGIBLE_BYTES or size < self.bucket.most_bytes(parts):
            return False
        axis = self.axis_of(part, reduction.axes.items())
        if axis is None:
            return False
        self.add(part, axis)
        term = e.load(parts, map(symbol, axes))
        whole = k.Reduction(reduction.function, {"part": self.blocks}, term)
        if self.blocks > tuning.MAX_UNROLLED_TAPS:
            self.set_aside(replace(kernel, reduction=whole))
        else:
            total, rest = unrolled(whole), replace(kernel, reduction=None)
            self.set_aside(rest.changed(lambda x: total if x.op == "reduced" else x))
        return True

    def add(self, kernel: k.Kernel, axis: str) -> None:
        self.members[kernel] = axis
        self.own.add(kernel)

    def nest(self) -> k.ParallelFor:
        name, bucket = self.name, self.bucket
        start, stop = (n * self.batch // self.blocks for n in (self.number, self.number + 1))
        derived = {f"start{name}": start, f"rows__{name}": stop - start}
        start, rows = map(symbol, derived)
        least, most = bucket.least(self.batch), bucket.most(self.batch)
        bucket[str(rows)] = least // self.blocks, -(-most // self.blocks)
        bucket[f"turns{name}"] = 1, self.blocks

        def narrowed(kernel: k.Kernel, axis: str) -> k.Kernel:
            kernel = kernel.changed(e.substitution({axis: start + symbol(axis)}))
            if axis in kernel.axes or not kernel.reduction:
                return replace(kernel, axes={**kernel.axes, axis: rows})
            axes = {**kernel.reduction.axes, axis: rows}
            return replace(kernel, reduction=kernel.reduction._replace(axes=axes))

        body = [narrowed(*member) for member in self.members.items()]
        turns = k.Blocks(body, f"turn{name}", symbol(f"turns{name}"), derived)
        return k.ParallelFor([turns], self.blocks, 1, f"chain{name}", f"turns{name}")
