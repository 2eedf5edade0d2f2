"""Run each loop once, and let it compute only what is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Region, ordered, origin


def merge_scans(
    roots: list[Node], parameters: Mapping[Node, Node], simplify: Callable[[Region], Region]
) -> list[Node]:
    """Merge scans that differ only in their outputs, then prune and simplify each body."""
    # Going backwards, all that is asked of a loop is known before its own needs are worked out.
    nodes = ordered(roots)
    first: dict[Hashable, Node] = {}
    leaders = {x: first.setdefault(_loop_key(x), x) for x in nodes if isinstance(x.op, p.Scan)}
    if not leaders:
        return roots
    picks: defaultdict[Node, list[Node]] = defaultdict(list)
    loops: dict[Node, _Loop] = {}
    live = set(roots)
    for node in reversed(nodes):
        if node in picks:
            loops[node] = _Loop(node, picks[node], simplify)
            live.update(loops[node].operands)
        elif node in live and isinstance(node.op, p.Result):
            picks[leaders[node.operands[0]]].append(node)
        elif node in live:
            live.update(node.operands)

    copies = dict(parameters)
    for node in nodes:
        with origin(node.origin):
            if node in loops:
                loop = loops[node]
                results = loop.op.results(*(copies[x] for x in loop.operands))
                copies.update((pick, results[index]) for pick, index in loop.indices.items())
            elif node in live and node not in copies:
                copies[node] = node.op(*(copies[x] for x in node.operands))
    return [copies[x] for x in roots]


def _loop_key(node: Node) -> Hashable:
    op = node.op
    assert isinstance(op, p.Scan)
    return node.operands, op.body.parameters, op.body.results[: op.carries], op.reverse, op.length


class _Loop:
    """The scan that gives just the picked results, the operands it needs, and each pick's place."""

    def __init__(self, node: Node, picks: list[Node], simplify: Callable[[Region], Region]) -> None:
        op = node.op
        assert isinstance(op, p.Scan)
        last: dict[Node, int] = {}
        stacked: dict[Node, Node] = {}
        for pick in reversed(picks):
            source = pick.operands[0].op
            assert isinstance(pick.op, p.Result) and isinstance(source, p.Scan)
            if pick.op.index < op.carries:
                last[pick] = pick.op.index
            else:
                stacked[pick] = source.body.results[pick.op.index]

        parameters = op.body.parameters
        body = simplify(Region(parameters, (*op.body.results[: op.carries], *stacked.values())))
        stacked = dict(zip(stacked, body.results[op.carries :]))
        outputs = list(dict.fromkeys(stacked.values()))
        carries: list[int] = []
        wanted = set(last.values())
        while True:
            carries = sorted(wanted)
            results = (*(body.results[index] for index in carries), *outputs)
            used = set(ordered(results))
            wanted |= {index for index in range(op.carries) if parameters[index] in used}
            if len(wanted) == len(carries):
                break
        kept = carries + [i for i in range(op.carries, len(parameters)) if parameters[i] in used]

        self.op = replace(
            op,
            body=Region(tuple(parameters[index] for index in kept), results),
            carries=len(carries),
            sequences=sum(0 <= index - op.carries < op.sequences for index in kept),
        )
        self.operands = [node.operands[index] for index in kept]
        self.indices = {pick: carries.index(index) for pick, index in last.items()}
        self.indices |= {pick: len(carries) + outputs.index(x) for pick, x in stacked.items()}
