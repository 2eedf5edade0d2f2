"""What tiling needs to know about a kernel: its extents, and how it reads memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.schedule import Bucket, Kernel
from netkiln.engines.native.target import KIB, Target
from netkiln.ir.sizes import Size, coefficient, symbols_of


class Access(NamedTuple):
    """A load or store, with the axes that reach its position through a looked-up index."""

    load: Expr
    indirect: frozenset[str]
    is_looked_up: bool
    """Even an index that moves with no axis is known only inside its lookup."""

    def step(self, axis: str | None) -> Size | None:
        """How far it moves with one step along an axis; None where that varies."""
        if axis is None:
            return 0
        return None if axis in self.indirect else coefficient(self.load.indices[0], axis)

    def moves_with(self, axes: Iterable[str | None]) -> bool:
        return any(axis in self.indirect or axis in self.load.symbols for axis in axes)


def accesses(roots: Sequence[Expr]) -> list[Access]:
    lookups = {x.detail: x.operands[0].symbols for x in e.walk(roots) if x.op == "lookup"}
    return [
        Access(
            x,
            frozenset().union(*(lookups.get(name, ()) for name in x.symbols)),
            not x.symbols.isdisjoint(lookups),
        )
        for x in e.loads(roots)
    ]


class Survey:
    """Extents are the largest of the bucket."""

    def __init__(self, kernel: Kernel, target: Target, bucket: Bucket) -> None:
        self.kernel, self.target, self.bucket = kernel, target, bucket
        self.extents = {axis: bucket.most(size) for axis, size in kernel.axes.items()}
        self.points = math.prod(self.extents.values())
        places = [store.place for store in kernel.stores]
        self.in_epilogue = accesses(kernel.epilogue) + accesses(places)
        # A term's widest value sets the size of its panels and the lanes of its vectors.
        values = e.walk(kernel.terms) or kernel.expressions
        busiest = [x for x in values if x.op == "load" or x in kernel.terms]
        self.itemsize = max([4, *(np.dtype(x.dtype).itemsize for x in busiest)])
        self.lanes = target.vector_bytes // self.itemsize
        if kernel.reduction:
            self.conditions, self.term = kernel.reduction.unguarded()
            self.reduced = {axis: bucket.most(size) for axis, size in kernel.reduction.axes.items()}
            self.terms, self.innermost = math.prod(self.reduced.values()), list(self.reduced)[-1]
            self.in_term = accesses([self.term])
            self.has_short_term = all(x.op == "load" for x in self.term.operands)

    def count(self, axes: Iterable[str | None]) -> int:
        return math.prod(self.extents[axis] for axis in axes if axis)

    def leap_bytes(self, access: Access) -> int:
        """From one term to the next."""
        return self.bucket.most(access.step(self.innermost) or 0) * access.load.buffer.itemsize

    def leaps_through_memory(self, access: Access) -> bool:
        """Whether each term lies far from the last, over more than the cache holds."""
        leap = self.leap_bytes(access)
        return leap >= KIB and leap * self.reduced[self.innermost] > self.target.panel_bytes

    def column_operands(self, column: str | None) -> list[Access]:
        return [x for x in self.in_term if x.moves_with([column]) and x.moves_with(self.reduced)]

    def always_in_bounds(self, access: Access) -> bool:
        """Packing ignores guards, so it takes only loads that no guard protects."""
        loops = {*self.extents, *self.reduced}
        protected = any(symbols_of(c) & loops <= access.load.symbols for c in self.conditions)
        nested = [x for x in e.walk([self.term]) if x.op in ("guard", "lookup")]
        return not protected and access.load not in e.loads(nested)
