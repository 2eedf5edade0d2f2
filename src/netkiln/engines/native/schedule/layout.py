"""Order each kernel's loops, lay out the buffers that it writes, and join contiguous loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import expression as e
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.kernels import APART, Bucket, Kernel, Plan, Store, map_kernels
from netkiln.ir.sizes import Size, coefficient, substitute, symbols_of, total


def lay_out(plan: Plan) -> None:
    """After this pass each load and store has one index: its offset in the buffer."""
    plan.items = map_kernels(plan.items, lambda kernel: [_laid_out(kernel, plan.bucket)])


def _laid_out(kernel: Kernel, bucket: Bucket) -> Kernel:
    order = _loop_order(kernel, bucket)
    for store in kernel.stores:
        if store.buffer.strides is None:
            _choose_strides(store, order)
    reduction = kernel.reduction
    if reduction:
        guarded = symbols_of(*reduction.unguarded()[0])
        reads = e.loads(kernel.terms)
        inner = sorted(
            reduction.axes,
            key=lambda axis: (
                axis != APART,
                axis not in guarded,
                -sum(_step(x, axis, bucket) for x in reads),
            ),
        )
        reduction = reduction._replace(axes={axis: reduction.axes[axis] for axis in inner})
    ordered = replace(kernel, axes={axis: kernel.axes[axis] for axis in order}, reduction=reduction)
    return _coalesced(_specialised(ordered.changed(_flattened), bucket))


def _loop_order(kernel: Kernel, bucket: Bucket) -> list[str]:
    """Follow the memory order of an array that spans all the loops, so that vectors are whole."""
    fixed = [store.target for store in kernel.stores] + e.loads(kernel.epilogue + kernel.terms)
    spanning = (x for x in fixed if x.buffer.strides and x.symbols >= kernel.axes.keys())
    guide = next(spanning, None)
    if guide:
        return sorted(kernel.axes, key=lambda axis: -_step(guide, axis, bucket))
    free = [axis for axis in kernel.axes if axis not in kernel.control_axes]
    return sorted(kernel.axes, key=lambda axis: axis in free[-1:])


def _step(x: Expr, axis: str, bucket: Bucket) -> int:
    """Roughly how far a load moves with one step along an axis."""
    exact = coefficient(_offset(x), axis)
    if exact is not None:
        return abs(bucket.most(exact))
    assert x.buffer.strides
    moving = zip(x.indices, x.buffer.strides)
    return min(bucket.most(stride) for index, stride in moving if axis in symbols_of(index))


def _choose_strides(store: Store, order: Sequence[str]) -> None:
    buffer: Buffer = store.buffer

    def depth(dimension: int) -> int:
        symbols = symbols_of(store.target.indices[dimension])
        return max((order.index(axis) for axis in symbols if axis in order), default=-1)

    strides: list[Size] = [0] * len(buffer.shape)
    stride: Size = 1
    for rank, dimension in enumerate(sorted(range(len(strides)), key=depth)[::-1]):
        if rank == 1 and stride * buffer.itemsize % tuning.ALIASING_BYTES == 0:
            stride += CACHE_LINE // buffer.itemsize
        strides[dimension] = stride
        stride = stride * buffer.shape[dimension]
    buffer.strides = tuple(strides)


def _offset(x: Expr) -> Size:
    assert x.buffer.strides is not None
    return total(index * stride for index, stride in zip(x.indices, x.buffer.strides, strict=True))


def _flattened(x: Expr) -> Expr:
    return e.load(x.buffer, [_offset(x)]) if x.op == "load" else x


def _specialised(kernel: Kernel, bucket: Bucket) -> Kernel:
    """Fill in the sizes that have only one value in the bucket, and drop loops that run once."""
    values: dict[str, Size] = {name: low for name, (low, high) in bucket.items() if low == high}
    if not values:
        return kernel

    def remaining(axes: Mapping[str, Size]) -> dict[str, Size]:
        extents = {axis: substitute(size, values) for axis, size in axes.items()}
        values.update({axis: 0 for axis, size in extents.items() if size == 1})
        return {axis: size for axis, size in extents.items() if size != 1}

    reduction = kernel.reduction and kernel.reduction._replace(
        axes=remaining(kernel.reduction.axes)
    )
    kernel = replace(kernel, axes=remaining(kernel.axes), reduction=reduction)
    kernel = kernel.changed(e.substitution(values))
    if kernel.reduction and not kernel.reduction.axes:
        term = kernel.reduction.term
        return replace(kernel, reduction=None).changed(lambda x: term if x.op == "reduced" else x)
    return kernel


def _coalesced(kernel: Kernel) -> Kernel:
    indices = {index for x in kernel.expressions for index in x.indices}
    axes, reduction = _joined(kernel.axes, indices), kernel.reduction
    gone = [axis for axis in kernel.axes if axis not in axes]
    if reduction:
        inner = _joined(reduction.axes, indices)
        gone += [axis for axis in reduction.axes if axis not in inner]
        reduction = reduction._replace(axes=inner)
    joined = replace(kernel, axes=axes, reduction=reduction)
    return joined.changed(e.substitution(dict.fromkeys(gone, 0))) if gone else joined


def _joined(axes: Mapping[str, Size], indices: Iterable[Size]) -> dict[str, Size]:
    """An axis takes over the one outside it if, in every index, that one just carries on."""
    joined: dict[str, Size] = {}
    for inner, extent in axes.items():
        if joined.keys() - {APART}:
            outer = next(reversed(joined))
            steps = ((coefficient(x, outer), coefficient(x, inner)) for x in indices)
            if all(near is not None and far == near * extent for far, near in steps):
                extent = extent * joined.pop(outer)
        joined[inner] = extent
    return joined
