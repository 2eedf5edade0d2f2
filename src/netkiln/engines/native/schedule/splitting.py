"""Cut long reductions into chunks, and combine the chunks' results.

This one rewrite keeps a chunk's operands in cache, gives threads work where there are few outputs,
and keeps the rounding error of long sums small.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.schedule.hoisting import packable_weights
from netkiln.ir import sizes
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Shape, Size, ceil_div, row_major, substitute, symbol, total

CHUNK = "chunk"

Axes: TypeAlias = dict[str, Size]


def split_reductions(plan: k.Plan) -> None:
    plan.items = _Splitter(plan.bucket, packable_weights(plan)).block(plan.items)


@dataclass(frozen=True)
class _Splitter:
    bucket: k.Bucket
    weights: set[Buffer]
    turning: tuple[str, ...] = ()
    """The symbols that the loops around define."""
    parallel: k.ParallelFor | None = None

    def block(self, items: Sequence[k.Item]) -> list[k.Item]:
        result: list[k.Item] = []
        for item in items:
            if isinstance(item, k.Nest):
                own = [item.counter] if isinstance(item, k.Loop) else []
                own += item.derived if isinstance(item, k.Blocks) else []
                inner = replace(
                    self,
                    turning=(*self.turning, *own),
                    parallel=item if isinstance(item, k.ParallelFor) else self.parallel,
                )
                item = replace(item, body=inner.block(item.body))
            result += self.split(item) if isinstance(item, k.Kernel) else [item]
        return result

    def split(self, kernel: k.Kernel) -> list[k.Item]:
        is_whole = (
            kernel.reduction and self.bucket.points(kernel.reduction.axes) <= tuning.MAX_TERMS
        )
        is_whole = is_whole and self.bucket.points(kernel.axes) >= tuning.FEW_OUTPUTS
        is_kept = is_whole and any(x.buffer in self.weights for x in e.loads(kernel.terms))
        wanted = chunk_terms(kernel, self.bucket, bool(self.turning or is_kept))
        if kernel.reduction is None or wanted is None:
            return [kernel]
        has_many_outputs = self.bucket.points(kernel.axes) >= tuning.MANY_OUTPUTS
        combine = self.in_turn if has_many_outputs else self.side_by_side
        return combine(kernel, *_cut(kernel.reduction, wanted, self.bucket))

    def in_turn(self, kernel: k.Kernel, chunks: Axes, one: k.Reduction) -> list[k.Item]:
        """A loop that adds each chunk's results to those before."""
        reduced = Expr("reduced", one.term.dtype)
        so_far = self.new_array(kernel.axes, reduced.dtype)
        nothing = e.literal(identity(one.function, reduced.dtype), reduced.dtype)
        before = e.guard([total(map(symbol, chunks)) - 1], so_far, nothing)
        store = k.Store(so_far, e.apply(one.function, before, reduced))
        loop: k.Item = k.Kernel(kernel.axes, (store,), one, kernel.origins)
        for counter, count in reversed(chunks.items()):
            loop = k.Loop([loop], counter, count)
        rest = replace(kernel, reduction=None).changed(lambda x: so_far if x is reduced else x)
        return [loop, rest]

    def side_by_side(self, kernel: k.Kernel, chunks: Axes, one: k.Reduction) -> list[k.Item]:
        """A kernel that stores the results of all chunks, and one that reduces those."""
        axes, parts = {**chunks, **kernel.axes}, {"part": sizes.product(chunks.values())}
        partial = self.new_array(axes, one.term.dtype)
        store = k.Store(partial, Expr("reduced", partial.dtype))
        part = e.load(partial.buffer, [self.offset({**parts, **kernel.axes})])
        combine = replace(kernel, reduction=k.Reduction(one.function, parts, part))
        return [k.Kernel(axes, (store,), one, kernel.origins), *self.split(combine)]

    def new_array(self, axes: Mapping[str, Size], dtype: str) -> Expr:
        """The place of each point in a buffer of their own."""
        shape = self.whole_shape(axes)
        return e.load(Buffer(shape, dtype, strides=row_major(shape)), [self.offset(axes)])

    def whole_shape(self, axes: Mapping[str, Size]) -> Shape:
        """With room for all threads' examples, and for the longest turn of a loop."""
        whole = {self.parallel.rows: self.parallel.batch} if self.parallel else {}
        shape = (substitute(size, whole) for size in self.with_thread(axes).values())
        return tuple(
            self.bucket.most(size) if sizes.symbols_of(size) & {*self.turning} else size
            for size in shape
        )

    def with_thread(self, axes: Mapping[str, Size]) -> Mapping[str, Size]:
        """A kernel that has no axis for its thread's examples uses the room of the first."""
        nest = self.parallel
        if nest is None or nest.rows in sizes.symbols_of(*axes.values()):
            return axes
        return {nest.first: nest.batch, **axes}

    def offset(self, axes: Mapping[str, Size]) -> Size:
        position = list[Size](map(symbol, self.with_thread(axes)))
        for index, size in enumerate(axes.values()):
            if (nest := self.parallel) and nest.rows in sizes.symbols_of(size):
                position[index] += substitute(size, {nest.rows: symbol(nest.first)})
        strides = row_major(self.whole_shape(axes))
        return total(index * stride for index, stride in zip(position, strides))


def _cut(reduction: k.Reduction, wanted: int, bucket: k.Bucket) -> tuple[Axes, k.Reduction]:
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
        inner = {
            axis: length if extent % length == 0 else sizes.minimum(length, extent - start)
        } | inner
    change = e.substitution({axis: start + (symbol(axis) if length != 1 else 0)})
    term = e.transformed([reduction.term], change)[reduction.term]
    return outer | {CHUNK: ceil_div(extent, length)}, k.Reduction(reduction.function, inner, term)


def chunk_terms(kernel: k.Kernel, bucket: k.Bucket, packs_once: bool) -> int | None:
    """How many terms go into one chunk. None leaves the reduction whole."""
    reduction = kernel.reduction
    if reduction is None or k.APART in reduction.axes:
        return None
    terms, outputs = bucket.points(reduction.axes), bucket.points(kernel.axes)
    lengths = [tuning.CHUNK_TERMS if terms > tuning.MAX_TERMS else terms]
    if _sums_outer_products(reduction, bucket) and terms > 2 * tuning.OUTER_PRODUCT_TERMS:
        # Where threads have work enough, longer chunks halve the traffic of partial results.
        chunks = terms // tuning.OUTER_PRODUCT_TERMS
        has_enough = outputs >= tuning.MANY_OUTPUTS or chunks >= tuning.ENOUGH_CHUNKS
        lengths.append(tuning.OUTER_PRODUCT_TERMS * (2 if has_enough else 1))
    if outputs < tuning.FEW_OUTPUTS and terms * outputs >= tuning.WORTH_SPLITTING:
        lengths.append(max(tuning.MIN_CHUNK_TERMS, terms // tuning.ENOUGH_CHUNKS))
    looked_up = {x.detail for x in e.walk(kernel.terms) if x.op == "lookup"}
    for x, stride in _term_strides(reduction, bucket).items():
        if not looked_up.isdisjoint(x.symbols):  # no tile shares it, so the cache must
            fitting = tuning.GATHERED_BYTES // (stride * x.buffer.itemsize)
            lengths.append(max(fitting, tuning.MIN_GATHERED_CHUNK))
    # A loop, or a prediction, packs its matrix once instead, in the order of reading.
    if not packs_once and terms > 2 * tuning.MIN_CHUNK_TERMS:
        for pitch in _streamed_pitches(kernel, reduction, bucket):
            # A line that two tiles share must stay in the first-level cache between them.
            lengths.append(tuning.MIN_CHUNK_TERMS // (2 if pitch % CACHE_LINE else 1))
    return min(lengths) if min(lengths) < terms else None


def _sums_outer_products(reduction: k.Reduction, bucket: k.Bucket) -> bool:
    """As a weight's gradient does. Each term has cache lines of its own, so few fit at a time."""
    return len(_term_strides(reduction, bucket)) > 1


def _streamed_pitches(kernel: k.Kernel, reduction: k.Reduction, bucket: k.Bucket) -> list[int]:
    """Of the large matrices that few examples pass through. Short chunks read their rows whole."""
    return [
        stride * x.buffer.itemsize
        for x, stride in _term_strides(reduction, bucket).items()
        if len(reduction.axes) == 1
        and (x.buffer.home != "arena" or x.buffer.is_overwritten)
        and bucket.most_bytes(x.buffer) > tuning.STREAMED_BYTES
        and bucket.points({a: n for a, n in kernel.axes.items() if a not in x.symbols})
        <= tuning.FEW_ROWS
    ]


def _term_strides(reduction: k.Reduction, bucket: k.Bucket) -> dict[e.Expr, int]:
    """The loads whose terms are not neighbours in memory, and how far apart those are."""
    innermost, found = list(reduction.axes)[-1], e.loads([reduction.term])
    steps = {x: bucket.most(sizes.coefficient(x.indices[0], innermost) or 0) for x in found}
    return {x: step for x, step in steps.items() if step > 1}
