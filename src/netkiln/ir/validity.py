"""What a program assumes about its symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from netkiln.errors import ShapeError
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import Shape, Size, evaluate, product


def size_conditions(roots: Sequence[Node]) -> dict[Size, Node]:
    """Formulas that must not be negative, each with the first node that depends on that."""
    found: dict[Size, Node] = {}
    shapes: set[Shape] = set()
    for node in ordered(roots):
        if isinstance(node.op, p.MultiResult):
            found = size_conditions(node.op.body.results) | found
        not_empty = [] if node.shape in shapes else [size - 1 for size in node.shape]
        shapes.add(node.shape)
        for condition in (*not_empty, *_conditions(node)):
            if not isinstance(condition, int) or condition < 0:
                found.setdefault(condition, node)
    return found


def check_sizes(conditions: Mapping[Size, Node], sizes: Mapping[str, int]) -> None:
    """The last line of defence: at other sizes, compiled code would leave its arrays."""
    for condition, node in conditions.items():
        if evaluate(condition, sizes) < 0:
            where = f"{node.origin}: " if node.origin else ""
            raise ShapeError(f"{where}The sizes {dict(sizes)} do not fit {node.type}.")


def _conditions(node: Node) -> Iterator[Size]:
    match node.op:
        case p.Reshape(shape):
            gap = product(shape) - product(node.operands[0].shape)
            yield from (gap, -gap)
        case p.Slice(axis, start, step, size):
            for end in (start, start + (size - 1) * step):
                yield from (end, node.operands[0].shape[axis] - 1 - end)
