"""The arithmetic that a program asks for, before any engine fuses or skips some of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import Size, evaluate


def flops(roots: Sequence[Node], sizes: Mapping[str, int]) -> Iterator[tuple[Node, int]]:
    """Each node that computes on floats, in loops too, with its count of operations.

    A multiplication with its addition counts as two, and any other function as one. A `While`
    counts for one turn, and a `Cond` for both branches.
    """

    def volume(shape: Iterable[Size]) -> int:
        return math.prod(max(evaluate(size, sizes), 0) for size in shape)

    for node in ordered(roots):
        match node.op:
            case p.Scan(body, length):
                steps = volume([length])
                yield from ((inner, steps * count) for inner, count in flops(body.results, sizes))
            case p.Recompute(body) | p.While(body) | p.Cond(body):
                yield from flops(body.results, sizes)
            case _ if node.dtype not in FLOATS:
                pass
            case p.Contract() as op:
                yield node, 2 * volume(op.sizes(*node.operands).values())
            case p.Reduce() | p.OverlapAdd():
                yield node, volume(node.operands[0].shape)
            case p.Scatter(function) if function != "set":
                yield node, volume(node.operands[2].shape)
            case p.Elementwise(function) if function != "where":
                yield node, volume(node.shape)
