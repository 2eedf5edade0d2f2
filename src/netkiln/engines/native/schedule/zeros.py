"""One example waits for a large matrix to arrive, so it skips the rows that a ReLU's zeros meet.

No bit of the result changes: a row that is not finite is never skipped.
"""

from __future__ import annotations

from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import UNLESS_ZERO, Buffer, Expr
from netkiln.engines.native.schedule.hoisting import constant_buffers
from netkiln.ir.sizes import row_major, symbol, symbols_of


def skip_zeros(plan: k.Plan) -> None:
    constant, rectified, items = constant_buffers(plan), set[Buffer](), list[k.Item]()
    for item in plan.items:
        if type(item) is not k.Kernel:
            items.append(item)
            continue
        factors = _factors(item)
        for x, matrix in zip(factors, reversed(factors)):
            if x.buffer in rectified and matrix.buffer in constant and _pays(item, x, matrix, plan):
                items += _skipping(item, x, matrix)
                break
        else:
            items.append(item)
        rectified.update(x.buffer for x in item.stores if _is_rectified(x.value, rectified))
    plan.items = items


def _factors(kernel: k.Kernel) -> tuple[Expr, ...]:
    if not kernel.reduction or kernel.reduction.function != "add":
        return ()
    term = kernel.reduction.term
    is_product = term.detail == "multiply" and all(x.op == "load" for x in term.operands)
    return term.operands if is_product else ()


def _is_rectified(value: Expr, buffers: set[Buffer]) -> bool:
    return value.detail == "relu" or (value.op == "load" and value.buffer in buffers)


def _pays(kernel: k.Kernel, x: Expr, matrix: Expr, plan: k.Plan) -> bool:
    """Whether it is one example, and each of its terms has a long row of a large matrix."""
    assert kernel.reduction
    axes = [axis for axis, size in kernel.axes.items() if plan.bucket.most(size) > 1]
    if len(axes) != 1 or axes[0] in x.symbols or matrix.indices[-1] != symbol(axes[0]):
        return False
    columns, terms = kernel.axes[axes[0]], kernel.reduction.axes
    if symbols_of(columns, *terms.values()) or matrix.symbols != {*axes, *terms}:
        return False
    row_bytes = plan.bucket.most(columns) * matrix.buffer.itemsize
    is_large = row_bytes * plan.bucket.points(terms) >= tuning.WORTH_SKIPPING
    return is_large and row_bytes >= tuning.SKIPPED_ROW_BYTES and matrix.buffer.home != "arena"


def _skipping(kernel: k.Kernel, x: Expr, matrix: Expr) -> list[k.Kernel]:
    """The first kernel gives zero for a finite row, and for others NaN, which equals nothing."""
    assert kernel.reduction
    _, terms, product = kernel.reduction
    shape = tuple(terms.values())
    zeros = e.load(Buffer(shape, x.dtype, strides=row_major(shape)), map(symbol, terms))
    columns = {axis: size for axis, size in kernel.axes.items() if axis in matrix.symbols}
    sums = k.Reduction("add", columns, e.apply("subtract", matrix, matrix))
    probe = k.Kernel(terms, (k.Store(zeros, Expr("reduced", x.dtype)),), sums, kernel.origins)
    term = e.apply(UNLESS_ZERO, e.apply("not_equal", x, zeros), product)
    return [probe, replace(kernel, reduction=kernel.reduction._replace(term=term))]
