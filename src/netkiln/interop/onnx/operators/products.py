"""Matrix products and einsum."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln import ops
from netkiln.errors import FormatError
from netkiln.interop.onnx.operators.table import operator
from netkiln.interop.onnx.positional import (
    dim_names,
    dims,
    expanded,
    fitted,
    joint_size,
    matched,
    named,
    numbered,
    shape_of,
)
from netkiln.tensor.core import Tensor


def _contract(operands: Sequence[Tensor], result: Sequence[str]) -> Tensor:
    """Multiply by axis name, with axes of size one broadcast, and sum what `result` lacks."""
    axes = dict.fromkeys(axis for x in operands for axis in dims(x))
    extents = {a: joint_size(x.extents[a] for x in operands if a in x.axes) for a in axes}
    y, *rest = (fitted(x, extents) for x in operands)
    for index, x in enumerate(rest):
        needed = {*result, *(axis for later in rest[index + 1 :] for axis in later.axes)}
        summed = [axis for axis in dims(y) if axis in x.axes and axis not in needed]
        y = ops.dot(y, x, summed) if summed else y * x
    unwanted = [axis for axis in dims(y) if axis not in result]
    return (y.sum(*unwanted).astype(y.dtype) if unwanted else y).transpose(..., *result)


@operator("MatMul", weights={0: "kernel", 1: "kernel"})
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    stack = dim_names(max(len(dims(a)), len(dims(b))) - 2)
    a = named(a, [*stack, "Row", "Inner"][-len(dims(a)) :])
    b = named(b, [*stack, "Inner", "Column"][-len(dims(b)) :] if dims(b)[1:] else ["Inner"])
    result = [axis for axis in [*stack, "Row", "Column"] if axis in a.axes or axis in b.axes]
    return _contract([matched(a, "Inner", b.extents["Inner"]), b], result)


@operator("Gemm", weights={0: "kernel", 1: "kernel", 2: "bias"})
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.transpose(..., *dims(a)[:-3:-1]) if transA else a
    b = b.transpose(..., "Dim1", "Dim0") if transB else b
    y = numbered(mat_mul(a, b))
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + expanded(c if beta == 1 else beta * c, shape_of(y))
    return y.astype(a.dtype)


@operator("Einsum", weights={0: "kernel", 1: "kernel"})
def einsum(*operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise FormatError(f"The equation {equation!r} does not fit {len(operands)} inputs.")
    spare = [len(dims(x)) - len(term.replace(".", "")) for x, term in zip(operands, terms)]
    ellipsis = dim_names(max(spare))

    def labels(term: str, count: int) -> list[str]:
        inner = ellipsis[len(ellipsis) - count :]
        return [axis for letter in term for axis in (inner if letter == "." else [f"L{letter}"])]

    if not arrow:
        right = "." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    tensors = [_diagonal(x, labels(term, n)) for x, term, n in zip(operands, terms, spare)]
    return _contract(tensors, labels(right, len(ellipsis)))


def _diagonal(x: Tensor, labels: list[str]) -> Tensor:
    """x under these names. Where one stands twice, it takes the diagonal."""
    names = [f"{a}_{index}" if a in labels[:index] else a for index, a in enumerate(labels)]
    x = named(x, names)
    for label, name in zip(labels, names):
        x = x if name == label else ops.take(x, ops.positions(x, label), name)
    return x
