"""Making loops and branches from functions on nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Region, next_serial, ordered

_passed: WeakKeyDictionary[Region, dict[int, int]] = WeakKeyDictionary()


def while_loop(
    first: Sequence[Node], turn: Callable[[list[Node]], Sequence[Node]], *, is_counted: bool
) -> list[Node]:
    """The last carries of a `While` whose body is `turn`."""
    start, parameters = next_serial(), [build.parameter(*x.type) for x in first]
    body, outer = build.close_over(parameters, turn(parameters), start, hoists=False)
    return p.While(body, len(first), is_counted).results(*first, *outer)


def counted_loop(
    start: Node, stop: Node, first: Sequence[Node], turn: Callable[[Node, list[Node]], list[Node]]
) -> list[Node]:
    """The carries after `turn(number, carries)` for each number from `start` to `stop` - 1."""

    def counted(carries: list[Node]) -> list[Node]:
        following = build.apply("add", carries[1], 1)
        return [build.apply("less", following, stop), following, *turn(carries[1], carries[2:])]

    return while_loop([build.apply("less", start, stop), start, *first], counted, is_counted=True)[
        2:
    ]


def cond(holds: Node, then: Sequence[Node], otherwise: Sequence[Node], since: int) -> list[Node]:
    """One list of values or the other. Of what was made from `since` on, only its part is run."""
    stand_in = build.parameter((), "bool")
    body, outer = build.close_over([stand_in], [*then, *otherwise], since, hoists=False)
    return p.Cond(body).results(holds, *outer)


def has_while(roots: Iterable[Node], since: int = 0) -> bool:
    """Whether computing these may take any time at all, in the nodes from serial `since` on."""
    regions = (
        x.op for x in ordered(roots) if isinstance(x.op, p.MultiResult) and x.serial >= since
    )
    return any(isinstance(op, p.While) or has_while(op.body.results) for op in regions)


def overwritten(node: Node) -> dict[int, int]:
    """For each result that is a changed copy of an operand, the index of that operand."""
    match node.op:
        case p.Scatter():
            return {0: 0}
        case p.While(_, carries):
            return {index: index for index in range(carries)}
        case p.Cond() as op:
            if op.body not in _passed:
                _passed[op.body] = _passed_through(op)
            return _passed[op.body]
    return {}


def _passed_through(op: p.Cond) -> dict[int, int]:
    """Each operand is paired with one result at most."""
    results = {
        op.body.parameters.index(x): index
        for branch in op.branches
        for index, x in enumerate(map(original, branch.results))
        if isinstance(x.op, p.Parameter)
    }
    return {index: operand for operand, index in results.items()}


def original(node: Node) -> Node:
    """The value that this one is a changed copy of, through any number of changes."""
    while True:
        maker, index = (
            (node.operands[0], node.op.index) if isinstance(node.op, p.Result) else (node, 0)
        )
        if (operand := overwritten(maker).get(index)) is None:
            return node
        node = maker.operands[operand]
