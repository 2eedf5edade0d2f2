"""What a model's output stands for, such as logits or distances: by its loss, and by its IR."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.engines.reference import Interpreter
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, ordered
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import symbols_of
from netkiln.tensor.core import Tensor, floating
from netkiln.tensor.trace import active, once_per_trace, tracing

Kind = Literal[
    "logit",
    "unaligned logit",
    "margin",
    "probability",
    "log probability",
    "distance",
    "estimate",
    "log estimate",
    "embedding",
    "score",
]
"""An "estimate" is of the target itself. Of a "score" it is only known that more means likelier."""

_SURE = 1 - 2**-24
_SMALLEST = 1e-37
_TRIAL_SCORES = (-64, -4, -1, -1 / 16, 1 / 16, 15 / 16, 4, 64)


class Meaning(NamedTuple):
    kind: Kind
    multilabel: bool = False
    """Whether the values along C answer separate questions, rather than compete."""
    threshold: float = 0
    """Where a single value turns from no to yes. For an estimate it is that of labels 0 and 1."""
    scale: float = 1
    offset: float = 0
    """All of the above is said of scale * output + offset."""
    blocks: int = 1
    """How many values it has for each column of the target, in as many blocks along C."""
    central: int | None = 0
    """The block that estimates the target: the mean or the median, if there is one."""

    @property
    def is_direct(self) -> bool:
        return (self.scale, self.offset) == (1, 0)

    def _as_taken(self, x: Tensor) -> Tensor:
        return x if self.is_direct else floating(x) * self.scale + self.offset

    def is_binary(self, x: Tensor) -> bool:
        return self.multilabel or x.extents.get("C", 1) == 1

    def ranks(self, x: Tensor) -> Tensor:
        """Values that rise with the chance of a class."""
        if self.kind == "embedding":
            raise UsageError("It needs a score for each class, but this loss trains embeddings.")
        x = self._as_taken(x)
        return -floating(x) if self.kind == "distance" else x

    def says_yes(self, x: Tensor) -> Tensor:
        return self.ranks(x) > (-self.threshold if self.kind == "distance" else self.threshold)

    def logits(self, x: Tensor) -> Tensor:
        x = floating(self._as_taken(x))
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
        if self.blocks > 1:
            if self.central is None:
                raise UsageError("It needs one estimate of the target. Add 0.5 to the quantiles.")
            width = x.size("C") // self.blocks
            return ops.slice(x, "C", self.central * width, (self.central + 1) * width)
        if self.kind == "log estimate":
            return ops.exp(self._as_taken(x))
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


@once_per_trace
def _declarations(source: Node) -> list[tuple[Meaning, float, float]]:
    """What losses have taken scale * source + offset for, each with that scale and offset."""
    return []


def declare(x: Tensor, meaning: Meaning) -> None:
    """A loss says what it takes x for. So a function that calls that loss says the same."""
    active("A loss")  # raises outside a step
    source, scale, offset = _affine_source(x.node)
    _declarations(source).append((meaning, scale, offset))


def declared(x: Tensor) -> Meaning | None:
    """What the losses of this step have taken x for. One that classifies outranks an estimate."""
    source, own_scale, own_offset = _affine_source(x.node)
    found = []
    for meaning, scale, offset in _declarations(source):
        scale /= own_scale
        scaled = meaning._replace(scale=scale, offset=offset - scale * own_offset)
        found.append(meaning if meaning.kind == "estimate" else scaled)  # as its target may be
    return min(found, key=lambda x: (x.kind == "estimate", not x.is_direct), default=None)


def taken_by(loss: Callable[..., Tensor], output: Tensor) -> Meaning | None:
    """What a loss takes an output for, as far as trying it on one shows."""
    for target_axes in (output.axes, tuple(axis for axis in output.axes if axis != "C")):
        x, target = (_like(output, axes) for axes in (output.axes, target_axes))
        with tracing():
            found = None
            with contextlib.suppress(Exception):  # the first step reports it, on the real target
                value = loss(x, target).node
                found = declared(x) or _inferred(value, x, target)
            if found := found or declared(x):
                return found
    return None


def _inferred(loss: Node, x: Tensor, target: Tensor) -> Meaning | None:
    """An output that a loss adds to its target, or takes the logarithm of, estimates the target."""

    def terms(*functions: str) -> list[set[Node]]:
        nodes = (node for node in ordered([loss]) if _is(node, *functions))
        return [{_summed(_affine_source(y)[0]) for y in node.operands} for node in nodes]

    if {x.node, target.node} in terms("add", "subtract"):
        return ESTIMATES
    measured = _measured(loss, x.node, target.node) if SCORES.is_binary(x) else None
    is_rising = measured is None or measured.scale > 0
    return ESTIMATES if is_rising and {x.node} in terms("log", "log1p") else measured


def _measured(loss: Node, x: Node, target: Node) -> Meaning | None:
    """A single score says yes on that side of a threshold where the label 1 costs less than 0."""
    interpreter = Interpreter(dict.fromkeys(symbols_of(*x.shape), 1))

    def cost(value: float, label: int) -> float:
        pairs = (x, value), (target, label)
        given = {k: np.full([*map(interpreter.size, k.shape)], v, k.dtype) for k, v in pairs}
        with np.errstate(all="ignore"):
            return float(interpreter.run([loss], given)[loss].sum())

    def vote(value: float) -> float:
        return float(np.sign(cost(value, 0) - cost(value, 1)))

    votes = [(value, sign) for value in _TRIAL_SCORES if abs(sign := vote(value)) == 1]
    turns = [(a, b, sign) for (a, other), (b, sign) in itertools.pairwise(votes) if sign != other]
    if not turns:
        return None
    low, high, sign = turns[-1]  # the last, as a loss on distances may turn below zero too
    while high - low > 1e-6 * max(abs(high), 1) and (side := vote((low + high) / 2)):
        low, high = (low, (low + high) / 2) if side == sign else ((low + high) / 2, high)
    return SCORES._replace(scale=sign, offset=-sign * (low + high) / 2)


def meaning_of(output: Tensor, taken: Meaning | None) -> Meaning:
    """`taken` is what its loss says. A probability stays one under a loss that takes anything."""
    computed = _COMPUTED.get(made_by(output) or "", SCORES)
    is_vague = taken is not None and taken.kind == "score" and taken.scale > 0
    if taken is None or (is_vague and computed.kind.endswith("probability")):
        return computed
    if computed is PROBABILITIES and taken.kind in ("estimate", "margin") and taken.is_direct:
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


def check_logarithms(x: Tensor) -> None:
    """Refuse what a last activation has kept positive, as other libraries' Poisson losses want."""
    node = viewed(x.node)
    is_softplus = _is(node, "add") and _is(viewed(node.operands[1]), "log1p")
    if is_softplus or _is(node, "exp", "relu"):
        raise UsageError(
            "It takes the logarithm of the rate, but got an output that cannot be negative. Train "
            "the model without its last activation, and get rates from np.exp(model.predict(x))."
        )


def _not_logits(source: str, layer: str) -> UsageError:
    fault = "it would apply a second time" if source == layer.lower() else "is no logit"
    return UsageError(
        f"It takes logits, but got the output of a {source}, which {fault}. Train the model "
        f"without its {source}, and get probabilities from nk.Sequential(model, nk.{layer}())."
    )


def _like(x: Tensor, axes: tuple[str, ...]) -> Tensor:
    return Tensor(build.parameter(tuple(x.extents[a] for a in axes), floating(x).dtype), axes)


def _summed(node: Node) -> Node:
    """The node behind views and reductions."""
    node = viewed(node)
    return _summed(node.operands[0]) if isinstance(node.op, p.Reduce) else node


def _affine_source(node: Node) -> tuple[Node, float, float]:
    """A node, a scale and an offset such that this node is scale * that one + offset."""
    scale, offset = 1.0, 0.0
    while _is(node := viewed(node), "negative", "add", "subtract", "multiply", "divide"):
        match node.op, list(map(literal, node.operands)):
            case p.Elementwise("negative"), _:
                scale = -scale
            case p.Elementwise("add"), [None, float(k)] | [float(k), None]:
                offset += scale * k
            case p.Elementwise("subtract"), [None, float(k)]:
                offset -= scale * k
            case p.Elementwise("subtract"), [float(k), None]:
                scale, offset = -scale, offset + scale * k
            case p.Elementwise("multiply"), [None, float(k)] | [float(k), None] if k:
                scale *= k
            case p.Elementwise("divide"), [None, float(k)] if k:
                scale /= k
            case _:
                break
        node = min(node.operands, key=lambda x: literal(x) is not None)
    return node, scale, offset


_MOVES = p.Broadcast, p.Reshape, p.Slice, p.Gather, p.Pad, p.Windows, p.StopGradient, p.Cast
_DEPTH = 100
"""How many operations may lie between a sigmoid or softmax and the output."""


def made_by(x: Tensor) -> str | None:
    """Which of "sigmoid", "softmax", "log_sigmoid", "log_softmax" and "distance" it is, if any.

    Probabilities stay such through views, choices, masks, dropout, pools, means and mixtures,
    whichever layer or function wrote those.
    """
    return _made_by(x.node)


def _made_by(root: Node) -> str | None:
    node = viewed(root)
    if source := _probability(root):
        return source
    if terms := _terms_of_mean(node):  # as of an ensemble, which may have any number of them
        sources = set(map(_made_by, terms))
        return sources.pop() if len(sources) == 1 else None
    if _is(node, "log") and (source := _probability(node.operands[0])):
        return f"log_{source}"
    if _is(node, "subtract") and _is(total := viewed(node.operands[1]), "log"):
        return "log_softmax" if _exponent_of_sum(total.operands[0]) else None
    return "distance" if _is_distance(node) else None


def _terms_of_mean(node: Node) -> list[Node]:
    """The a, b, ... of (a + b + ...) / their number, if that is what the node is."""
    count = literal(node.operands[1]) if _is(node, "divide") else None
    if count is None or count < 1 or count % 1:
        return []
    terms = [node.operands[0]]
    while len(terms) < count and _is(total := viewed(terms[-1]), "add"):
        terms[-1:] = reversed(total.operands)
    return terms if len(terms) == count else []


def viewed(node: Node) -> Node:
    """The node behind views, casts, choices of steps, masking and blocks."""
    while True:
        if isinstance(node.op, _MOVES):
            node = node.operands[0]
        elif isinstance(node.op, p.Result):
            node = _inner(node.operands[0], node.op.index)
        elif _is(node, "where") and len(kept := _varying(*node.operands[1:])) == 1:
            node = kept[0]
        else:
            return node


class _Bound(NamedTuple):
    """Values from 0 to `most`, or sums of an unknown number of such."""

    source: str
    most: float = 1
    is_sum: bool = False
    is_weighted: bool = False
    """Whether a softmax weighs them, so that their sum is a mean."""


def _probability(root: Node) -> str | None:
    @functools.cache
    def bound(node: Node, depth: int) -> _Bound | None:
        if depth > _DEPTH:
            return None
        if _is(node, "sigmoid") or _is_softmax(node):
            return _Bound("sigmoid" if _is(node, "sigmoid") else "softmax")
        parts: list[_Bound] = []
        for x in _sources(node):
            if (part := bound(x, depth + 1)) is None:
                return None
            parts.append(part)
        return _combined(node, parts) if parts else None

    found = bound(root, 0)
    return found.source if found and not found.is_sum and 0 < found.most < 1.001 else None


def _sources(node: Node) -> list[Node]:
    """The operands that must hold probabilities if the node is to."""
    match node.op:
        case p.Result(index):
            return [_inner(node.operands[0], index)]
        case p.Elementwise("where"):
            kept = _varying(*node.operands[1:])
            is_dropout = len(kept) == 1 and _is(kept[0], "multiply")
            if is_dropout and 0 in map(literal, node.operands[1:]) and _is_drawn(node.operands[0]):
                return [x for x in kept[0].operands if viewed(x).rank]  # not 1 / (1 - rate)
            return kept
        case p.Elementwise("add" | "multiply" | "maximum" | "minimum" | "relu"):
            return _varying(*node.operands)
        case p.Elementwise("divide"):
            return [node.operands[0]] if _is_count(node.operands[1]) else _averaged(*node.operands)
        case p.Elementwise("exp") if _is(logs := _summed(node.operands[0]), "log", "log1p"):
            return [_affine_source(logs.operands[0])[0]]  # a product, as in noisy-or pooling
        case p.Elementwise("subtract"):
            return [node.operands[1]] if literal(node.operands[0]) == 1 else []
        case p.Concat() | p.Contract() | p.Reduce():
            return list(node.operands)
    return [node.operands[0]] if isinstance(node.op, _MOVES) and node.dtype in FLOATS else []


def _averaged(total: Node, weight: Node) -> list[Node]:
    """The x of sum(x * w) / sum(w), if that is what they are."""
    terms = _summed(total)
    factors = list(map(viewed, terms.operands)) if _is(terms, "multiply") else []
    is_mean = isinstance(viewed(weight).op, p.Reduce) and _summed(weight) in factors
    return [factors[1 - factors.index(_summed(weight))]] if is_mean else []


def _combined(node: Node, parts: list[_Bound]) -> _Bound | None:
    mosts, weighs = [x.most for x in parts], any(x.source == "softmax" for x in parts)
    source = "softmax" if all(x.source == "softmax" for x in parts) else "sigmoid"
    whole = _Bound(source, max(mosts), any(x.is_sum for x in parts), parts[0].is_weighted)
    numbers = [x for x in map(literal, node.operands) if x is not None]
    match node.op:
        case p.Elementwise("add"):
            if all(x.is_weighted for x in parts) and not numbers:
                return whole  # a mixture
            is_signed = min(numbers, default=0) < 0
            return (
                None if is_signed else whole._replace(most=sum(mosts + numbers), is_weighted=False)
            )
        case p.Elementwise("multiply"):
            is_weighted = weighs and len(parts) == 2
            return whole._replace(most=math.prod(mosts + numbers), is_weighted=is_weighted)
        case p.Elementwise("divide"):
            if whole.is_sum or not _is_count(node.operands[1]):
                return whole._replace(is_sum=False)
            return whole._replace(most=whole.most / (numbers[0] or 1)) if numbers else None
        case p.Elementwise("subtract"):
            return _Bound("sigmoid") if whole.most <= 1 and not whole.is_sum else None
        case p.Elementwise("exp"):
            _, scale, offset = _affine_source((logs := _summed(node.operands[0])).operands[0])
            ends = [x + offset + _is(logs, "log1p") for x in (0, scale * whole.most)]
            return _Bound("sigmoid") if min(ends) >= 0 and max(ends) < 1.001 else None
        case p.Contract():
            return whole if weighs else None
        case p.Reduce("add") if not whole.is_weighted:
            return whole._replace(is_sum=True)
    return whole


def _inner(block: Node, index: int) -> Node:
    """A result of a recomputed block in terms of its operands, or that of one step of a loop."""
    assert isinstance(block.op, p.MultiResult)
    body = block.op.body
    return (body.inline(block.operands) if isinstance(block.op, p.Recompute) else body.results)[
        index
    ]


def _is(node: Node, *functions: str) -> bool:
    return isinstance(node.op, p.Elementwise) and node.op.function in functions


def _varying(*nodes: Node) -> list[Node]:
    return [x for x in nodes if literal(x) is None]


def _is_drawn(condition: Node) -> bool:
    """Whether it compares a number with floats that were made of bits, as dropout does."""
    sides = condition.operands
    return _is(condition, "less") and _is_count(sides[0]) and not viewed(sides[1]).rank


def _is_count(node: Node, depth: int = 0) -> bool:
    """Whether it follows from whole numbers and literals alone."""
    if node.dtype not in FLOATS or literal(node) is not None:
        return True
    operands = node.operands if depth < 8 else ()
    return bool(operands) and all(_is_count(x, depth + 1) for x in operands)


def _is_softmax(node: Node) -> bool:
    """Whether this is exp(a) scaled by its own sum."""
    if not _is(node, "multiply", "divide"):
        return False
    powers, total = map(viewed, node.operands)
    total = total.operands[1] if _is(total, "divide") else total
    return _is(powers, "exp") and viewed(powers.operands[0]) is _exponent_of_sum(total)


def _exponent_of_sum(node: Node) -> Node | None:
    """The a of sum(exp(a))."""
    node = viewed(node)
    if isinstance(node.op, p.Reduce) and _is(summed := viewed(node.operands[0]), "exp"):
        return viewed(summed.operands[0])
    return None


def _is_distance(node: Node) -> bool:
    """Whether it is a sum of squared or absolute differences, or the root of one."""
    total = viewed(node.operands[0]) if _is(node, "root", "sqrt") else node
    if not isinstance(total.op, p.Reduce) or total.op.function != "add":
        return False
    term = viewed(total.operands[0])
    is_even = _is(term, "abs", "multiply") and len(set(map(viewed, term.operands))) == 1
    return is_even and _is(viewed(term.operands[0]), "subtract")
