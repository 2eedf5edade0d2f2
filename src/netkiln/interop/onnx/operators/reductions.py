"""Operators that sum over axes: reductions, matrix products and normalizations.

`stash_type` asks for statistics in float32 at least, which they always are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.errors import FormatError
from netkiln.interop.onnx.operators.table import one_of, operator
from netkiln.interop.onnx.positional import (
    dim,
    dim_names,
    dims,
    expanded,
    fitted,
    joint_size,
    matched,
    named,
    numbered,
    part,
    position,
    shape_of,
)
from netkiln.interop.onnx.source import dtype_of
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.sizes import Size
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import require

REDUCED = "Reduced"


def _product(x: Tensor, axes: Sequence[str]) -> Tensor:
    """By halves, as there is no such primitive, or in a loop where the size varies."""
    x = x.merge(**{REDUCED: axes})
    if not isinstance(x.extents[REDUCED], int):
        return x.prod(REDUCED)
    while (size := x.size(REDUCED)) > 1:
        x, half = ops.pad(x, REDUCED, 0, size % 2, 1), (size + 1) // 2
        x = part(x, REDUCED, 0, half) * part(x, REDUCED, half, half)
    return x.squeeze(REDUCED)


def _root(x: Tensor) -> Tensor:
    """With a gradient of zero at zero, as a norm has."""
    return ops.where(x == 0, 0, ops.sqrt(ops.where(x == 0, 1, x)))


REDUCTIONS: dict[str, Callable[[Tensor, Sequence[str]], Tensor]] = {
    "Sum": lambda x, axes: x.sum(*axes),
    "Mean": lambda x, axes: (x if x.dtype in FLOATS else x.astype("float64")).mean(*axes),
    "Max": lambda x, axes: x.max(*axes),
    "Min": lambda x, axes: x.min(*axes),
    "Prod": _product,
    "L1": lambda x, axes: abs(x).sum(*axes),
    "L2": lambda x, axes: _root((x * x).sum(*axes)),
    "SumSquare": lambda x, axes: (x * x).sum(*axes),
    "LogSum": lambda x, axes: ops.log(x.sum(*axes)),
    "LogSumExp": lambda x, axes: ops.logsumexp(x.merge(**{REDUCED: axes}), REDUCED),
}


def _kept(y: Tensor, x: Tensor, keepdims: int) -> Tensor:
    gone = {axis: 1 for axis in x.axes if axis not in y.axes}
    return y.expand(**gone).transpose(*x.axes) if keepdims else y


def _reducing(function: Callable[[Tensor, Sequence[str]], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor,
        axes: Sequence[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        names = [dim(x, axis) for axis in axes or ()] or ([] if noop_with_empty_axes else dims(x))
        # Over no axes, what a reduction does to each value still applies.
        y = function(x, names) if names else function(x.expand(One=1), ["One"])
        return _kept(y.astype(x.dtype), x, keepdims)

    return reduce


for _name, _function in REDUCTIONS.items():
    operator(f"Reduce{_name}", static="axes")(_reducing(_function))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _kept(x.mean(*dims(x)[2:]), x, 1)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _kept(x.max(*dims(x)[2:]), x, 1)


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    along = dim(x, axis)
    if select_last_index:
        found = -ops.flip(x, along).argmax(along) + x.count(along) - 1
    else:
        found = x.argmax(along)
    return _kept(found.astype("int64"), x, keepdims)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    opposite = -x if x.dtype in FLOATS else ~x
    return arg_max(opposite, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator("CumSum", static="axis")
def cum_sum(x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = dim(x, axis[0] if isinstance(axis, list) else axis)
    if exclusive and reverse:
        x = ops.slice(ops.pad(x, along, 0, 1), along, start=1)
    elif exclusive:
        x = ops.slice(ops.pad(x, along, 1, 0), along, stop=-1)
    return ops.cumsum(x, along, reverse=bool(reverse)).astype(x.dtype)


@operator("TopK", static="k")
def top_k(
    x: Tensor, k: Size | list[Size], *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which is allowed."""
    along, counts = dim(x, axis), k if isinstance(k, list) else [k]
    if len(counts) != 1:
        raise FormatError(f"Its input 'k' must hold one number, but is {k}.")
    count, size = counts[0], x.extents[along]
    for slack in (count - 1, size - count):
        require(slack, "TopK cannot find {k} among {size} values.", k=count, size=size)
    values, places = (f(x, along, descending=bool(largest)) for f in (ops.sort, ops.argsort))
    return part(values, along, 0, count), part(places, along, 0, count)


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


AFFINE = {1: "scale", 2: "bias"}


def _standardized(x: Tensor, axes: list[str], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse of the deviation."""
    mean = x.mean(*axes)
    centered = x - mean
    inverse = ((centered**2).mean(*axes) + epsilon) ** -0.5
    return centered * inverse, mean, inverse


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """x and the vectors, which lie along its channels, with one size for those."""
    tensors = [x, *(named(vector, ["Dim1"]) for vector in vectors)]
    size = joint_size(y.extents["Dim1"] for y in tensors)
    return [matched(y, "Dim1", size) for y in tensors]


def _axes_from(x: Tensor, axis: int) -> list[str]:
    return dims(x)[position(axis, len(dims(x))) :]


@operator("BatchNormalization", weights=AFFINE)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    one_of("spatial", spatial, 1)
    one_of("training_mode", training_mode, 0)
    x, scale, bias, mean, variance = _by_channel(x, scale, bias, mean, variance)
    return (x - mean) * (scale * (variance + epsilon) ** -0.5) + bias


@operator("InstanceNormalization", weights=AFFINE)
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    x, scale, bias = _by_channel(x, scale, bias)
    return _standardized(x, dims(x)[2:], epsilon)[0] * scale + bias


@operator("GroupNormalization", weights=AFFINE)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21 the scale and the bias had one value for each group."""
    by_group = shape_of(scale) == [num_groups]
    if not by_group:
        x, scale, bias = _by_channel(x, scale, bias)
    y = _standardized(x.split("Dim1", Group=num_groups, Dim1=None), dims(x)[1:], epsilon)[0]
    if by_group:
        return (y * named(scale, ["Group"]) + named(bias, ["Group"])).merge(Dim1="Group Dim1")
    return y.merge(Dim1="Group Dim1") * scale + bias


@operator("LayerNormalization", weights=AFFINE)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = _axes_from(x, axis)
    y, *statistics = _standardized(x, axes, epsilon)
    y = y * expanded(scale, shape_of(x))
    y = y if bias is None else y + expanded(bias, shape_of(x))
    kept = dict.fromkeys(axes, 1)
    return [y, *(value.astype(dtype_of(stash_type)).expand(**kept) for value in statistics)]


@operator("RMSNormalization", weights=AFFINE)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x * ((x**2).mean(*_axes_from(x, axis)) + epsilon) ** -0.5 * expanded(scale, shape_of(x))


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    norm = REDUCTIONS[f"L{p}"](x, [dim(x, axis)])
    return x / ops.where(norm == 0, 1, norm)


@operator("LRN")
def lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    energy = ops.windows(x * x, {"Dim1": size}, padding="same").sum("KDim1")
    return x * (bias + alpha / size * energy) ** -beta
