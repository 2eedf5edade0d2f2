"""Cut long reductions into chunks, and combine the chunks' results.

This one rewrite keeps a chunk's operands in cache, gives threads work where there are few outputs,
and keeps the rounding error of long sums small.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.planning.chunks import MANY_OUTPUTS, chunk_terms
from netkiln.engines.native.schedule import (
    Bucket,
    Item,
    Kernel,
    Loop,
    Nest,
    Reduction,
    Share,
    Store,
)
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import (
    Shape,
    Size,
    ceil_div,
    minimum,
    product,
    row_major,
    substitute,
    symbol,
    symbols_of,
    total,
)

CHUNK = "chunk"

Axes: TypeAlias = dict[str, Size]


def split_reductions(items: Sequence[Item], bucket: Bucket) -> list[Item]:
    return _Splitter(bucket).block(items)


@dataclass(frozen=True)
class _Splitter:
    bucket: Bucket
    is_in_loop: bool = False
    share: Share | None = None

    def block(self, items: Sequence[Item]) -> list[Item]:
        result: list[Item] = []
        for item in items:
            if isinstance(item, Nest):
                inner = replace(
                    self,
                    is_in_loop=self.is_in_loop or isinstance(item, Loop),
                    share=item if isinstance(item, Share) else self.share,
                )
                item = replace(item, body=inner.block(item.body))
            result += self.split(item) if isinstance(item, Kernel) else [item]
        return result

    def split(self, kernel: Kernel) -> list[Item]:
        wanted = chunk_terms(kernel, self.bucket, self.is_in_loop)
        if kernel.reduction is None or wanted is None:
            return [kernel]
        has_many_outputs = self.bucket.points(kernel.axes) >= MANY_OUTPUTS
        combine = self.in_turn if has_many_outputs else self.side_by_side
        return combine(kernel, *_cut(kernel.reduction, wanted, self.bucket))

    def in_turn(self, kernel: Kernel, chunks: Axes, one: Reduction) -> list[Item]:
        """A loop that adds each chunk's results to those before."""
        reduced = Expr("reduced", one.term.dtype)
        so_far = self.new_array(kernel.axes, reduced.dtype)
        nothing = e.literal(identity(one.function, reduced.dtype), reduced.dtype)
        before = e.guard([total(map(symbol, chunks)) - 1], so_far, nothing)
        store = Store(so_far, e.apply(one.function, before, reduced))
        loop: Item = Kernel(kernel.axes, (store,), one, kernel.origins)
        for counter, count in reversed(chunks.items()):
            loop = Loop([loop], counter, count)
        rest = replace(kernel, reduction=None).changed(lambda x: so_far if x is reduced else x)
        return [loop, rest]

    def side_by_side(self, kernel: Kernel, chunks: Axes, one: Reduction) -> list[Item]:
        """A kernel that stores the results of all chunks, and one that reduces those."""
        axes, parts = {**chunks, **kernel.axes}, {"part": product(chunks.values())}
        partial = self.new_array(axes, one.term.dtype)
        first = Kernel(axes, (Store(partial, Expr("reduced", partial.dtype)),), one, kernel.origins)
        part = e.load(partial.buffer, [self.offset({**parts, **kernel.axes})])
        return [first, *self.split(replace(kernel, reduction=Reduction(one.function, parts, part)))]

    def new_array(self, axes: Mapping[str, Size], dtype: str) -> Expr:
        """The place of each point in a buffer of their own."""
        shape = self.whole_shape(axes)
        return e.load(Buffer(shape, dtype, strides=row_major(shape)), [self.offset(axes)])

    def whole_shape(self, axes: Mapping[str, Size]) -> Shape:
        """With room for all threads' examples."""
        whole = {self.share.rows: self.share.batch} if self.share else {}
        return tuple(substitute(size, whole) for size in axes.values())

    def offset(self, axes: Mapping[str, Size]) -> Size:
        position = list[Size](map(symbol, axes))
        for index, size in enumerate(axes.values()):
            if self.share and self.share.rows in symbols_of(size):
                position[index] += substitute(size, {self.share.rows: symbol(self.share.first)})
        strides = row_major(self.whole_shape(axes))
        return total(index * stride for index, stride in zip(position, strides))


def _cut(reduction: Reduction, wanted: int, bucket: Bucket) -> tuple[Axes, Reduction]:
    """The axes that count the chunks, and the reduction over one.

    Inner axes stay whole, one is cut, and each step of the outer ones is a chunk of its own.
    """
    outer, inner = dict(reduction.axes), dict[str, Size]()
    while True:
        axis, extent = outer.popitem()
        if bucket.most(extent) > wanted or not outer:
            break
        wanted //= bucket.most(extent)
        inner = {axis: extent} | inner
    length = ceil_div(bucket.most(extent), ceil_div(bucket.most(extent), wanted))
    if not inner and bucket.most(length) > 64:
        length = ceil_div(length, 16) * 16  # whole vectors
    start = symbol(CHUNK) * length
    if length != 1:
        inner = {axis: length if extent % length == 0 else minimum(length, extent - start)} | inner
    change = e.substitution({axis: start + (symbol(axis) if length != 1 else 0)})
    term = e.transformed([reduction.term], change)[reduction.term]
    return outer | {CHUNK: ceil_div(extent, length)}, Reduction(reduction.function, inner, term)
