"""Cut long reductions into chunks, and add a kernel that combines the chunks' results.

This one rewrite keeps a chunk's operands in cache, gives threads work where there are few outputs,
and keeps the rounding error of long sums small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.schedule import Bucket, Item, Kernel, Reduction, Store, map_kernels
from netkiln.engines.native.target import STREAMED_BYTES
from netkiln.ir.sizes import Size, ceil_div, coefficient, minimum, product, row_major, symbol, total

MAX_TERMS = 2048
CHUNK_TERMS = 768
OUTER_PRODUCT_TERMS = 256
MIN_CHUNK_TERMS = 128
FEW_OUTPUTS = 512
WORTH_SHARING = 2**20
"""Terms over all outputs."""
ENOUGH_CHUNKS = 16
FEW_ROWS = 16


def split_reductions(items: Sequence[Item], bucket: Bucket) -> list[Item]:
    # In a loop a matrix is packed once instead, into the order in which it is read.
    streaming = {x for x in items if isinstance(x, Kernel) and _streams_a_matrix(x, bucket)}
    return map_kernels(items, lambda kernel: _split(kernel, bucket, kernel in streaming))


def _streams_a_matrix(kernel: Kernel, bucket: Bucket) -> bool:
    """As one example's product does. In short chunks, each thread reads whole rows of it."""
    if kernel.reduction is None or len(kernel.reduction.axes) > 1:
        return False
    (axis,) = kernel.reduction.axes
    return any(
        bucket.most_bytes(x.buffer) > STREAMED_BYTES
        and bucket.most(coefficient(x.indices[0], axis) or 0) > 1
        and math.prod(bucket.most(n) for a, n in kernel.axes.items() if a not in x.symbols)
        <= FEW_ROWS
        for x in e.loads(kernel.terms)
        if x.buffer.home != "arena"
    )


def _sums_outer_products(kernel: Kernel, reduction: Reduction, bucket: Bucket) -> bool:
    """As a weight's gradient does. Each term has cache lines of its own, so few fit at a time."""
    innermost = list(reduction.axes)[-1]
    steps = [coefficient(x.indices[0], innermost) for x in e.loads(kernel.terms)]
    return sum(step is not None and bucket.most(step) > 1 for step in steps) > 1


def _split(kernel: Kernel, bucket: Bucket, is_streaming: bool = False) -> list[Item]:
    reduction = kernel.reduction
    if reduction is None:
        return [kernel]
    terms = math.prod(map(bucket.most, reduction.axes.values()))
    outputs = math.prod(map(bucket.most, kernel.axes.values()))
    # With chunks of this length, the partial results take about as much memory as the operands.
    side = math.isqrt(outputs)
    wanted = min(max(CHUNK_TERMS, side), MAX_TERMS) if terms > MAX_TERMS else terms
    if _sums_outer_products(kernel, reduction, bucket):
        short = max(OUTER_PRODUCT_TERMS, side)
        if terms > 2 * short:
            # Where there are chunks enough, longer ones halve the partial results.
            wanted = min(wanted, 2 * short if terms >= ENOUGH_CHUNKS * short else short)
    if outputs < FEW_OUTPUTS and terms * outputs >= WORTH_SHARING:
        wanted = min(wanted, max(MIN_CHUNK_TERMS, terms // ENOUGH_CHUNKS))
    if is_streaming and terms > 2 * MIN_CHUNK_TERMS:
        wanted = MIN_CHUNK_TERMS
    if wanted >= terms:
        return [kernel]

    # Inner axes stay whole, one is cut, and each step of the outer ones is a chunk of its own.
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
    start = symbol("chunk") * length
    if length != 1:
        inner = {axis: length if extent % length == 0 else minimum(length, extent - start)} | inner
    chunks = outer | {"chunk": ceil_div(extent, length)}
    change = e.substitution({axis: start + (symbol(axis) if length != 1 else 0)})
    term = e.transformed([reduction.term], change)[reduction.term]

    axes = chunks | dict(kernel.axes)
    shape = tuple(axes.values())
    partial = Buffer(shape, term.dtype, strides=row_major(shape))
    offsets = {name: symbol(name) * stride for name, stride in zip(axes, row_major(shape))}
    store = Store(e.load(partial, [total(offsets.values())]), Expr("reduced", term.dtype))
    first = Kernel(axes, (store,), Reduction(reduction.function, inner, term), kernel.origins)

    offset = symbol("part") * product(kernel.axes.values()) + total(offsets[a] for a in kernel.axes)
    parts = Reduction(
        reduction.function, {"part": product(chunks.values())}, e.load(partial, [offset])
    )
    return [first, *_split(replace(kernel, reduction=parts), bucket)]
