"""Sorting and running totals, whose points depend on each other, as kernels with their own code."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.lower.indexing import Indexer, Reader, loop_axes, without_idle_guards
from netkiln.ir.along import AlongAxis, Argsort
from netkiln.ir.dtypes import itemsize
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Shape, row_major

LANES = 8
"""The elements that a routine works on at once."""


@dataclass(frozen=True, eq=False)
class Routine(k.Kernel):
    """Its stores only tell the passes which buffers it reads and writes. All are contiguous."""

    op: AlongAxis = field(kw_only=True)

    @property
    def scatters(self) -> bool:
        """So that no pass fuses it, divides it, or lets its result overwrite its operand."""
        return True

    @property
    def source(self) -> Buffer:
        return self.stores[0].value.buffer

    def structure(self) -> Hashable:
        return self.op, self.source.shape, super().structure()


def routine_kernels(node: Node, op: AlongAxis, indexer: Indexer, place: Reader) -> list[k.Kernel]:
    """The routine, between two copies that fuse with what comes before and after it."""
    (x,), (axes, at) = node.operands, loop_axes(node.shape, "i")
    order, scratch = list(range(node.rank)), []
    if isinstance(op, Argsort):
        order.append(order.pop(op.axis))
        room = (2 * node.shape[op.axis] + 2 * LANES,)
        keys = "int64" if itemsize(x.dtype) == 8 else "uint32"
        scratch = [_contiguous(room, keys), _contiguous(room, node.dtype)]
    shape, inside = (tuple(sizes[axis] for axis in order) for sizes in (node.shape, at))
    source, result = _contiguous(shape, x.dtype), _contiguous(shape, node.dtype)
    stores = tuple(k.Store(_first(buffer), _first(source)) for buffer in (result, *scratch))
    origins = (node.origin,) if node.origin else ()
    before = k.Kernel(axes, (k.Store(e.load(source, inside), indexer.read(x, at)),), None, origins)
    after = k.Kernel(axes, (k.Store(place(at), e.load(result, inside)),), None, origins)
    return [without_idle_guards(before), Routine({}, stores, None, origins, op=op), after]


def _contiguous(shape: Shape, dtype: str) -> Buffer:
    return Buffer(shape, dtype, strides=row_major(shape))


def _first(buffer: Buffer) -> Expr:
    return e.load(buffer, [0] * len(buffer.shape))
