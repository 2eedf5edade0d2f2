"""Products of narrow numbers: four bytes, or two bfloat16, of one sum lie in a word of 32 bits.

A CPU multiplies two such words and adds up the parts in one instruction, so a product of words is
tiled as one of float32 is. A word holds terms that lie a quarter or a half of their axis apart,
which any layout reads in whole vectors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.kernels import Bucket, Kernel
from netkiln.engines.rounding import gains_by_rounding
from netkiln.ir import primitives as p
from netkiln.ir.graph import Make, Node, Primitive, Type, ordered, rewrite
from netkiln.ir.quantization import ByteContract
from netkiln.ir.sizes import Shape, ceil_div

BYTES, HALVES = "dot_int8", "dot_bfloat16"
PARTS = {BYTES: 4, HALVES: 2}
"""The functions of two words, each with the numbers in a word."""


@dataclass(frozen=True)
class Rounded(p.Contract):
    """A product whose factors may be rounded to bfloat16."""


@dataclass(frozen=True)
class WordContract(p.Contract):
    """Its term is a function of `PARTS`."""

    function: str

    def infer(self, *operands: Node) -> Type:
        return Type(
            super().infer(*operands).shape, "int32" if self.function == BYTES else "float32"
        )


@dataclass(frozen=True)
class Words(Primitive):
    """The operand in words along an axis, with zeros in the parts that are left over."""

    axis: int
    function: str

    def infer(self, *operands: Node) -> Type:
        shape = operands[0].shape
        length = ceil_div(shape[self.axis], PARTS[self.function])
        return Type(p.replaced(shape, self.axis, length), "int32")

    def element(self, node: Node, at: Shape, read: Callable[[Node, Shape], Expr]) -> Expr:
        (x,), count = node.operands, PARTS[self.function]
        bits, parts = 32 // count, []
        for number in range(count):
            place = at[self.axis] + number * node.shape[self.axis]
            part = read(x, p.replaced(at, self.axis, place))
            if number and x.shape[self.axis] % count != 0:
                part = e.guard([x.shape[self.axis] - 1 - place], part, e.literal(0, x.dtype))
            if self.function == HALVES:
                part = Expr("apply", "int32", "bfloat16", (), part)
            part = e.apply("and", part, e.literal(2**bits - 1, "int32"))
            parts.append(e.apply("shift_left", part, e.literal(number * bits, "int32")))
        return functools.reduce(functools.partial(e.apply, "or"), parts)


def word_function(kernel: Kernel) -> str | None:
    """The function of `PARTS` that a kernel sums, if any."""
    term = kernel.reduction and kernel.reduction.unguarded()[1]
    return term.detail if term and term.detail in PARTS else None


def with_rounding(roots: Sequence[Node], given: Sequence[Node], bucket: Bucket) -> list[Node]:
    """Mark the products that gain from bfloat16. Those that later rewrites make stay exact."""

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        node = Node(op, operands)
        if isinstance(op, p.Contract) and gains_by_rounding(node, bucket.most):
            return Rounded(op.left, op.right, op.result)(*operands)
        return node

    return _rewritten(roots, given, make)


def in_words(roots: Sequence[Node], given: Sequence[Node], bucket: Bucket) -> list[Node]:
    """Equal roots, with each narrow product as one of words. No window may have padding."""
    made: dict[tuple[Node, int, str], Node] = {}

    def words(x: Node, axis: int, function: str) -> Node:
        if (x, axis, function) not in made:
            inner = _axis_beneath(x, axis)
            if inner is None:
                new = Words(axis, function)(x)
            elif isinstance(x.op, p.Broadcast):
                source = words(x.operands[0], inner, function)
                new = p.Broadcast(p.replaced(x.shape, axis, source.shape[inner]), x.op.axes)(source)
            else:
                new = x.op(words(x.operands[0], inner, function))
            made[x, axis, function] = new
        return made[x, axis, function]

    def make(op: Primitive, operands: tuple[Node, ...]) -> Node:
        if not isinstance(op, ByteContract | Rounded):
            return Node(op, operands)
        function = BYTES if isinstance(op, ByteContract) else HALVES
        sides = list(zip(operands, (op.left, op.right)))
        summed = {k: size for k, size in op.sizes(*operands).items() if k not in op.result}
        if not summed:
            return Node(op, operands)

        def merit(label: int) -> tuple[bool, bool, int]:
            is_full = bucket.most(summed[label]) >= PARTS[function] - 1
            is_small = not any(_is_repeated(x, own.index(label)) for x, own in sides)
            return is_full, is_small, bucket.most(summed[label])

        label = max(summed, key=merit)
        packed = (words(x, own.index(label), function) for x, own in sides)
        return WordContract(op.left, op.right, op.result, function)(*packed)

    if not any(isinstance(x.op, ByteContract | Rounded) for x in ordered(roots)):
        return list(roots)
    return _rewritten(roots, given, make)


def _rewritten(roots: Sequence[Node], given: Sequence[Node], make: Make) -> list[Node]:
    made = rewrite(roots, dict(zip(given, given)), make)
    return [made[x] for x in roots]


def _axis_beneath(x: Node, axis: int) -> int | None:
    """Where x is a view that leaves this axis as it is: the axis of its operand."""
    match x.op:
        case p.Broadcast(_, axes) if axis in axes:
            return axes.index(axis)
        case p.Windows(windows) if axis < x.rank - len(windows):
            return None if any(window.axis == axis for window in windows) else axis
    return None


def _is_repeated(x: Node, axis: int) -> bool:
    """Whether words along this axis would hold each window by itself, and so take more room."""
    inner = _axis_beneath(x, axis)
    return isinstance(x.op, p.Windows) if inner is None else _is_repeated(x.operands[0], inner)
