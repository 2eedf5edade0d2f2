"""Scatters of so many terms that float32 would lose some, as in the gradient of a frequent id."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln.engines.native import tuning
from netkiln.engines.native.kernels import Bucket
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Primitive, ordered, rewrite
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import product


def with_wide_sums(roots: Sequence[Node], given: Sequence[Node], bucket: Bucket) -> list[Node]:
    """Equal roots, in which those add up in float64. A reduction is cut into chunks instead."""

    def is_long(op: Primitive, operands: Sequence[Node]) -> bool:
        if not (isinstance(op, p.Scatter) and op.function == "add"):
            return False
        base, indices, *_ = operands
        terms = bucket.most(product(indices.shape[op.batch :]))
        return base.dtype == "float32" and literal(base) == 0 and terms > tuning.MAX_SCATTERED_TERMS

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        if not is_long(op, operands):
            return Node(op, operands)
        base, indices, values, valid = operands
        zeros = build.full(base.shape, 0, "float64")
        return build.cast(op(zeros, indices, build.cast(values, "float64"), valid), "float32")

    if not any(is_long(node.op, node.operands) for node in ordered(roots)):
        return list(roots)
    made = rewrite(roots, dict(zip(given, given)), make)
    return [made[x] for x in roots]
