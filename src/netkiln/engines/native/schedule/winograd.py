"""Winograd's 3 by 3 convolution: 16 multiplications in place of 36 for each 2 by 2 results.

Along one axis, the results for the inputs d and the taps g are m0 + m1 + m2 and m1 - m2 - m3, where
m is (d0 - d2, d1 + d2, d2 - d1, d1 - d3) times (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2).
Each result so depends on its own inputs alone, and no factor makes a rounding error grow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations, product

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.schedule.splitting import CHUNK
from netkiln.ir.dtypes import FLOATS, itemsize
from netkiln.ir.sizes import Size, ceil_div, coefficient, maximum, minimum, symbol, symbols_of

_add, _subtract = partial(e.apply, "add"), partial(e.apply, "subtract")


def winograd(kernel: k.Kernel, bucket: k.Bucket) -> list[k.Kernel] | None:
    """Kernels that transform the weights and the image, and then the one for the product."""
    assert kernel.reduction
    conditions, term = kernel.reduction.unguarded()
    threes = [axis for axis, size in kernel.reduction.axes.items() if size == 3]
    is_sum = kernel.reduction.function == "add" and term.dtype in FLOATS
    if not is_sum or term.detail != "multiply" or len(threes) < 2:
        return None
    for image, weights in permutations(term.operands):
        # In the gradient of a convolution's input, the taps run backwards and stop at the edges.
        for backwards in ({}, {tap: 2 - symbol(tap) for tap in threes}):
            padded = e.substituted(e.guard(conditions, image, e.literal(0, term.dtype)), backwards)
            slides = {
                axis: tap
                for axis, tap in product(kernel.axes.keys() - weights.symbols, threes)
                if kernel.axes[axis] % 2 == 0 and _slides(padded, axis, tap)
            }
            are_edges = all(not symbols_of(x).isdisjoint(slides) for x in conditions)
            if len(slides) == len({*slides.values()}) == 2 and are_edges:
                flipped = e.substituted(weights, backwards)
                return _transformed(kernel, padded, flipped, dict(sorted(slides.items())), bucket)
    return None


def _slides(image: Expr, axis: str, tap: str) -> bool:
    """Whether a step along the axis is the same as one to the next tap, with no stride."""
    steps = [
        (coefficient(index, axis), coefficient(index, tap))
        for x in e.walk([image])
        for index in x.indices
    ]
    return axis in image.symbols and all(a is not None and a == b for a, b in steps)


def _transformed(
    kernel: k.Kernel, image: Expr, weights: Expr, slides: Mapping[str, str], bucket: k.Bucket
) -> list[k.Kernel] | None:
    assert kernel.reduction
    channels = {axis: n for axis, n in kernel.reduction.axes.items() if axis not in slides.values()}
    loops = {axis: n // 2 if axis in slides else n for axis, n in kernel.axes.items()} | channels
    groups = {axis: loops[axis] for axis in kernel.axes if axis not in weights.symbols}
    filters = {axis: loops[axis] for axis in kernel.axes if axis not in image.symbols}
    if not all(isinstance(n, int) for n in channels.values()) or 1 in groups.values():
        return None
    counts = [bucket.points(axes) for axes in (channels, filters, groups)]
    share = 16 / 36 + sum(extra / count for extra, count in zip(tuning.WINOGRAD_EXTRAS, counts))
    seen = {axis: n for axis, n in loops.items() if axis in image.symbols}
    if image.op == "guard":  # the direct sum skips what lies outside
        inside = sum(bucket.most_bytes(x.buffer) for x in e.loads([image]))
        share *= max(1, 4 * bucket.points(seen) * itemsize(image.dtype) / max(inside, 1))
    fits = _bytes_a_step(seen, image.dtype, bucket) <= tuning.MAX_WINOGRAD_BYTES
    if share > tuning.WORTH_WINOGRAD or counts[0] > tuning.MAX_WINOGRAD_CHANNELS or not fits:
        return None

    def stored(x: Expr, taps: int, transform: _Transform) -> tuple[k.Kernel, Expr]:
        axes = {axis: n for axis, n in loops.items() if axis in x.symbols}
        places = (dict(zip(slides.values(), at)) for at in product(range(taps), repeat=2))
        values = _in_two_dimensions(transform, [e.substituted(x, at) for at in places], taps)
        buffer, at = Buffer((16, *axes.values()), x.dtype), tuple(map(symbol, axes))
        stores = tuple(k.Store(e.load(buffer, (n, *at)), y) for n, y in enumerate(values))
        return k.Kernel(axes, stores, None, kernel.origins), e.load(buffer, (symbol(k.APART), *at))

    doubled: dict[str, Size] = {axis: 2 * symbol(axis) for axis in slides}
    by_weights, right = stored(weights, 3, _of_taps)
    by_image, left = stored(e.substituted(image, doubled), 4, _of_inputs)
    reduction = k.Reduction("add", {k.APART: 16, **channels}, e.apply("multiply", left, right))
    results = _in_two_dimensions(_of_sums, [k.total_apart(n, left.dtype) for n in range(16)], 4)
    totals = dict(zip(product(range(2), repeat=2), results))
    return [by_weights, by_image, kernel.in_groups(dict.fromkeys(slides, 2), totals, reduction)]


def in_cache(by_image: k.Kernel, sums: k.Kernel, bucket: k.Bucket) -> list[k.Item]:
    """The transformed image is four times as large, so a few examples take their turn in it."""
    whole, (axis, extent) = by_image.writes[0], next(iter(by_image.axes.items()))
    fitting = max(1, tuning.WINOGRAD_BYTES // _bytes_a_step(by_image.axes, whole.dtype, bucket))
    if bucket.most(extent) <= 2 * fitting or axis not in sums.axes:
        return [by_image, sums]
    length = 1 << fitting.bit_length() - 1
    part, start = Buffer((16, length, *whole.shape[2:]), whole.dtype), symbol(CHUNK) * length
    move = e.substitution({axis: start + symbol(axis)})
    count = length if extent % length == 0 else maximum(1, minimum(length, extent - start))

    def moved(x: Expr) -> Expr:
        return e.load(part, x.indices) if x.detail is whole else move(x)

    body = [replace(x.changed(moved), axes={**x.axes, axis: count}) for x in (by_image, sums)]
    return [k.Loop(body, CHUNK, ceil_div(extent, length))]


def _bytes_a_step(axes: Mapping[str, Size], dtype: str, bucket: k.Bucket) -> int:
    """Of the transformed image, along its first axis."""
    return 16 * bucket.points(dict([*axes.items()][1:])) * itemsize(dtype)


_Transform = Callable[[Sequence[Expr]], list[Expr]]


def _in_two_dimensions(transform: _Transform, square: Sequence[Expr], side: int) -> list[Expr]:
    rows = [transform(square[start : start + side]) for start in range(0, len(square), side)]
    return [x for row in zip(*map(transform, zip(*rows))) for x in row]


def _of_inputs(d: Sequence[Expr]) -> list[Expr]:
    return [_subtract(d[0], d[2]), _add(d[1], d[2]), _subtract(d[2], d[1]), _subtract(d[1], d[3])]


def _of_taps(g: Sequence[Expr]) -> list[Expr]:
    outer, half = _add(g[0], g[2]), e.literal(0.5, g[0].dtype)
    return [g[0], *(e.apply("multiply", f(outer, g[1]), half) for f in (_add, _subtract)), g[2]]


def _of_sums(m: Sequence[Expr]) -> list[Expr]:
    return [_add(_add(m[0], m[1]), m[2]), _subtract(_subtract(m[1], m[2]), m[3])]
