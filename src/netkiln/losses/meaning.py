"""What an output means. Its loss says so, and so does the way that it was computed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered
from netkiln.losses.computed import made_by, viewed
from netkiln.tensor.core import Tensor, floating
from netkiln.tensor.trace import active, tracing

Kind = Literal[
    "logit",
    "margin",
    "probability",
    "log probability",
    "distance",
    "estimate",
    "embedding",
    "score",
]
"""An "estimate" is of the target itself. Of a "score" it is only known that more means likelier."""

_SURE = 1 - 2**-24
_SMALLEST = 1e-37


class Meaning(NamedTuple):
    kind: Kind
    multilabel: bool = False
    """Whether the values along C answer separate questions, rather than compete."""
    threshold: float = 0
    """Where a single value turns from no to yes. For an estimate it is that of labels 0 and 1."""

    def is_binary(self, x: Tensor) -> bool:
        return self.multilabel or x.extents.get("C", 1) == 1

    def ranks(self, x: Tensor) -> Tensor:
        """Values that rise with the chance of a class."""
        if self.kind == "embedding":
            raise UsageError("It needs a score for each class, but this loss trains embeddings.")
        return -floating(x) if self.kind == "distance" else x

    def says_yes(self, x: Tensor) -> Tensor:
        return self.ranks(x) > (-self.threshold if self.kind == "distance" else self.threshold)

    def logits(self, x: Tensor) -> Tensor:
        x = floating(x)
        if self.kind == "distance":
            return self.threshold - x if self.is_binary(x) else -(x**2)
        if self.kind == "log probability" and self.is_binary(x):
            x = ops.exp(x)
        elif self.kind not in ("probability", "estimate"):
            return x
        logs = ops.log(ops.clip(x, _SMALLEST))
        return logs - ops.log1p(-ops.clip(x, 0, _SURE)) if self.is_binary(x) else logs

    def estimates(self, x: Tensor) -> Tensor:
        """Values to set against the target, which for a classifier are its probabilities."""
        if self.kind == "logit" or (self.kind == "distance" and not self.is_binary(x)):
            return (ops.sigmoid if self.is_binary(x) else ops.softmax)(self.logits(x))
        return ops.exp(x) if self.kind == "log probability" else x


LOGITS, BINARY_LOGITS = Meaning("logit"), Meaning("logit", multilabel=True)
ESTIMATES, PROBABILITIES = Meaning("estimate", threshold=0.5), Meaning("probability", threshold=0.5)
SCORES = Meaning("score")

_COMPUTED = {
    **dict.fromkeys(["sigmoid", "softmax"], PROBABILITIES),
    **dict.fromkeys(
        ["log_sigmoid", "log_softmax"], Meaning("log probability", False, -math.log(2))
    ),
    "distance": Meaning("distance", threshold=0.5),
}


def declare(x: Tensor, meaning: Meaning) -> None:
    """A loss says what it takes x for. So a function that calls that loss says the same."""
    active("A loss").remembered.setdefault((declare, viewed(x.node)), meaning)


def declared(x: Tensor) -> Meaning | None:
    """What the first loss on x in this step has taken it for."""
    found: Meaning | None = active("A metric").remembered.get((declare, viewed(x.node)))
    return found


def taken_by(loss: Callable[..., Tensor], output: Tensor) -> Meaning | None:
    """What a loss takes an output for, as far as trying it on one shows."""
    for target_axes in (output.axes, tuple(axis for axis in output.axes if axis != "C")):
        x, target = (_like(output, axes) for axes in (output.axes, target_axes))
        with tracing():
            is_compared = False
            with contextlib.suppress(Exception):  # the first step reports it, on the real target
                is_compared = _subtracts(loss(x, target).node, x.node, target.node)
            if found := declared(x) or (ESTIMATES if is_compared else None):
                return found
    return None


def meaning_of(output: Tensor, taken: Meaning | None) -> Meaning:
    """`taken` is what its loss says. A probability stays one under a loss that takes anything."""
    computed = _COMPUTED.get(made_by(output) or "", SCORES)
    if taken is None:
        return computed
    if computed is PROBABILITIES and taken.kind in ("estimate", "margin"):
        return computed._replace(multilabel=taken.multilabel)
    return taken


def check_class_logits(logits: Tensor) -> None:
    if logits.node.shape[logits.index("C")] == 1:
        raise ShapeError(
            f"It needs a logit for each of two or more classes, but got {logits}, for which it is "
            "always zero. For one logit use binary_cross_entropy."
        )
    if made_by(logits) == "softmax":
        raise _not_logits("softmax", "Softmax")


def check_binary_logits(logits: Tensor) -> None:
    if (source := made_by(logits)) not in (None, "distance"):
        raise _not_logits(str(source), "Sigmoid")


def _not_logits(source: str, layer: str) -> UsageError:
    fault = "it would apply a second time" if source == layer.lower() else "is no logit"
    return UsageError(
        f"It takes logits, but got the output of a {source}, which {fault}. Train the model "
        f"without its {source}, and get probabilities from nk.Sequential(model, nk.{layer}())."
    )


def _like(x: Tensor, axes: tuple[str, ...]) -> Tensor:
    return Tensor(build.parameter(tuple(x.extents[a] for a in axes), floating(x).dtype), axes)


def _subtracts(root: Node, a: Node, b: Node) -> bool:
    differences = (x for x in ordered([root]) if x.op == p.Elementwise("subtract"))
    return any(set(map(viewed, x.operands)) == {a, b} for x in differences)
