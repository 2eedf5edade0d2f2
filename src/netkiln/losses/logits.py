"""Telling logits from probabilities, by how a tensor was computed."""

from __future__ import annotations

from netkiln.errors import ShapeError, UsageError
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.simplify import literal
from netkiln.tensor.core import Tensor


def check_class_logits(logits: Tensor) -> None:
    if logits.node.shape[logits.index("C")] == 1:
        raise ShapeError(
            f"It needs a logit for each of two or more classes, but got {logits}, for which it is "
            "always zero. For one logit use binary_cross_entropy."
        )
    if is_softmax(logits):
        raise _applied_twice("Softmax")


def check_binary_logits(logits: Tensor) -> None:
    if is_sigmoid(logits):
        raise _applied_twice("Sigmoid")


def _applied_twice(layer: str) -> UsageError:
    return UsageError(
        f"It takes logits, but got the output of a {layer.lower()}, which it would apply a second "
        f"time. Train the model without its {layer.lower()}, and get probabilities from "
        f"nk.Sequential(model, nk.{layer}())."
    )


def is_sigmoid(x: Tensor) -> bool:
    return _source(x.node).op == p.Elementwise("sigmoid")


def is_softmax(x: Tensor) -> bool:
    """Whether this is exp(a) scaled by its own sum, whichever layer or function wrote it."""
    node = _source(x.node)
    if node.op not in (p.Elementwise("multiply"), p.Elementwise("divide")):
        return False
    powers, total = map(_source, node.operands)
    if total.op == p.Elementwise("divide"):
        total = _source(total.operands[1])
    if not isinstance(total.op, p.Reduce):
        return False
    summed = _source(total.operands[0])
    both_exp = powers.op == summed.op == p.Elementwise("exp")
    return both_exp and _source(powers.operands[0]) is _source(summed.operands[0])


def _source(node: Node) -> Node:
    """The node behind views, casts, choices of steps, masking and dropout."""
    match node.op, *(x.op for x in node.operands[:1]):
        case p.Broadcast() | p.Reshape() | p.Cast() | p.Slice() | p.Gather(), _:
            return _source(node.operands[0])
        case p.Result(index), p.Recompute(body):
            return _source(body.results[index])
        case p.Elementwise("where"), _:
            kept = [x for x in node.operands[1:] if literal(x) is None]
            return _source(_unscaled(kept[0])) if len(kept) == 1 else node
    return node


def _unscaled(node: Node) -> Node:
    is_scaled = node.op == p.Elementwise("multiply") and literal(node.operands[1]) is not None
    return node.operands[0] if is_scaled else node
