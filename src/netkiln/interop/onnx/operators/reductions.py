"""Operators that reduce axes, or accumulate along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.interop.onnx.operators.table import operator
from netkiln.interop.onnx.positional import dim, dims, part
from netkiln.ir.dtypes import FLOATS
from netkiln.tensor.core import Tensor

REDUCED = "Reduced"


def _product(x: Tensor, axes: Sequence[str]) -> Tensor:
    """By halves, as there is no such primitive, or in a loop where the size varies."""
    x = x.merge(**{REDUCED: axes})
    if not isinstance(x.extents[REDUCED], int):
        found: Tensor = ops.scan(
            lambda a, b: (a * b, None), ops.constant(1, "", x.dtype), x, REDUCED
        )[0]
        return found.transpose(*(axis for axis in x.axes if axis != REDUCED))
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
    def step(total: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return value + total, total if exclusive else value + total

    along, zero = dim(x, axis[0] if isinstance(axis, list) else axis), ops.constant(0, "", x.dtype)
    return ops.scan(step, zero, x, along, reverse=bool(reverse))[1].transpose(*x.axes)  # type: ignore[no-any-return]
