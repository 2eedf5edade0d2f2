"""Writing at indices."""

from __future__ import annotations

from typing import Literal

import numpy as np

from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ops.operands import check_fill, on_tensors
from netkiln.ops.structure import check_range
from netkiln.tensor.control import check
from netkiln.tensor.core import Operand, Tensor, as_tensor, drop_mask, lined_up, masked_by
from netkiln.tensor.factors import selected, union
from netkiln.tensor.named import broadcast_node, common_dtype, joint_extents
from netkiln.tensor.rows import RaggedRows, has_steps

_FUNCTIONS = {"set": "set", "add": "add", "max": "maximum", "min": "minimum"}


@on_tensors
def put(
    x: Tensor,
    indices: Tensor | int,
    values: Operand,
    axis: str,
    mode: Literal["set", "add", "max", "min"] = "set",
) -> Tensor:
    """x with values written where `take(x, indices, axis)` would read them.

    `weight.set(put(weight, ...))` writes in place, at the cost of those rows, and so does `put` on
    the carry of a loop. An index out of range is an error when the step runs.

    Args:
        indices, axis: As for `take`. A masked index writes nothing.
        values: They are repeated along the axes that they lack. A masked value writes nothing.
        mode: How a value meets the one that is there. With "set", the last for a place stays.

    >>> count = nk.compile(x="C", at="N")(lambda x, at: nk.ops.put(x, at, 1, "C", mode="add"))
    >>> count(np.zeros(4), np.array([3, 0, 3]))
    array([1., 0., 0., 2.])
    """
    if not isinstance(mode, str) or mode not in _FUNCTIONS:
        raise UsageError(f"The mode of put is one of {', '.join(_FUNCTIONS)}, not {mode!r}.")
    if mode == "add" and x.dtype == "bool":
        raise ShapeError(f'put cannot add to {x}. Use mode="max", or convert it with astype.')
    x.index(axis)
    indices = as_tensor(indices, common_dtype(indices))
    if indices.dtype == "bool" and axis in indices.axes:
        raise ShapeError(
            f"put takes positions along {axis}, not a mask such as {indices}. To write where it "
            'holds, use nk.ops.where; for the positions 0 and 1, astype("int64").'
        )
    indices, values = lined_up([indices, _stored_as(x, values)])
    x, indices, values = lined_up([x, indices, values], but=[axis])
    if has_steps(x, axis):
        rows = RaggedRows(x, axis)
        check_range(
            indices, masked_by(rows.count, [rows.factor.any([axis])]), f"An index into {axis}"
        )
        indices = masked_by(rows.places(drop_mask(indices)), indices.factors)
    else:
        check_range(indices, x.extents[axis], f"An index into {axis}")

    others = {name: size for name, size in x.extents.items() if name != axis}
    row = Tensor(build.full(tuple(others.values()), 0, x.dtype), tuple(others))
    extents = joint_extents(row, indices)
    if not values.extents.items() <= extents.items():
        raise ShapeError(
            f"The indices {indices} pick places with the axes ({', '.join(extents)}) along {axis} "
            f"of {x}, which cannot take the values {values}."
        )
    # An axis along which a mask varies needs an index for each of its positions.
    factors = union([*indices.factors, *values.factors])
    varying = {*indices.axes, *(name for factor in factors for name in factor.axes)}
    paired = [name for name in others if name in varying]
    own = [name for name in indices.axes if name not in others]
    rest = [name for name in others if name not in varying]
    front = {name: extents[name] for name in (*paired, *own)}
    whole = indices if indices.dtype in INTEGERS else indices.astype("int64")
    op = p.Scatter(_FUNCTIONS[mode], len(paired), tuple(map(x.index, (*paired, axis, *rest))))
    written = op(
        x.node,
        broadcast_node(whole, front),
        broadcast_node(values, front | {name: extents[name] for name in rest}),
        selected(build.full(tuple(front.values()), True, "bool"), front, factors, False),
    )
    return masked_by(Tensor(written, x.axes), x.factors)


def _stored_as(x: Tensor, values: Operand) -> Tensor:
    """The values in the dtype of x. Floats may round, but nothing else may change."""
    if not isinstance(values, Tensor):
        check_fill(values, x)
    elif x.dtype not in FLOATS and not np.can_cast(values.dtype, x.dtype):
        message = f"put writes into {x.dtype}, which cannot hold {{value}}."
        check(values.astype(x.dtype) == values, message, value=values)
    return as_tensor(values, x.dtype)
