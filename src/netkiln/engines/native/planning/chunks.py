"""How many terms of a reduction go into one chunk."""

from __future__ import annotations

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import expression as e
from netkiln.engines.native.schedule import Bucket, Kernel, Reduction
from netkiln.engines.native.target import STREAMED_BYTES
from netkiln.ir.sizes import coefficient

MAX_TERMS = 2048
CHUNK_TERMS = 768
OUTER_PRODUCT_TERMS = 256
MIN_CHUNK_TERMS = 128
FEW_OUTPUTS = 512
MANY_OUTPUTS = 2**17
"""One chunk then keeps all threads busy, and a result for each would take much memory."""
WORTH_SHARING = 2**20
"""Terms over all outputs."""
ENOUGH_CHUNKS = 16
FEW_ROWS = 16


def chunk_terms(kernel: Kernel, bucket: Bucket, is_in_loop: bool) -> int | None:
    """None leaves the reduction whole."""
    reduction = kernel.reduction
    if reduction is None:
        return None
    terms, outputs = bucket.points(reduction.axes), bucket.points(kernel.axes)
    lengths = [CHUNK_TERMS if terms > MAX_TERMS else terms]
    if _sums_outer_products(reduction, bucket) and terms > 2 * OUTER_PRODUCT_TERMS:
        # Where threads have work enough, longer chunks halve the traffic of partial results.
        has_enough = outputs >= MANY_OUTPUTS or terms >= ENOUGH_CHUNKS * OUTER_PRODUCT_TERMS
        lengths.append(OUTER_PRODUCT_TERMS * (2 if has_enough else 1))
    if outputs < FEW_OUTPUTS and terms * outputs >= WORTH_SHARING:
        lengths.append(max(MIN_CHUNK_TERMS, terms // ENOUGH_CHUNKS))
    # A loop packs its matrix once instead, into the order in which it is read.
    if not is_in_loop and terms > 2 * MIN_CHUNK_TERMS:
        for pitch in _streamed_pitches(kernel, reduction, bucket):
            # A line that two tiles share must stay in the first-level cache between them.
            lengths.append(MIN_CHUNK_TERMS // (2 if pitch % CACHE_LINE else 1))
    return min(lengths) if min(lengths) < terms else None


def _sums_outer_products(reduction: Reduction, bucket: Bucket) -> bool:
    """As a weight's gradient does. Each term has cache lines of its own, so few fit at a time."""
    return len(_leaps(reduction, bucket)) > 1


def _streamed_pitches(kernel: Kernel, reduction: Reduction, bucket: Bucket) -> list[int]:
    """Of the large matrices that few examples pass through. Short chunks read their rows whole."""
    return [
        leap * x.buffer.itemsize
        for x, leap in _leaps(reduction, bucket).items()
        if len(reduction.axes) == 1
        and x.buffer.home != "arena"
        and bucket.most_bytes(x.buffer) > STREAMED_BYTES
        and bucket.points({a: n for a, n in kernel.axes.items() if a not in x.symbols}) <= FEW_ROWS
    ]


def _leaps(reduction: Reduction, bucket: Bucket) -> dict[e.Expr, int]:
    """The loads whose terms are not neighbours in memory, and how far apart those are."""
    innermost, found = list(reduction.axes)[-1], e.loads([reduction.term])
    steps = {x: bucket.most(coefficient(x.indices[0], innermost) or 0) for x in found}
    return {x: step for x, step in steps.items() if step > 1}
