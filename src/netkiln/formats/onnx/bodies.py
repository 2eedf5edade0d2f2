"""The body of a loop, as the plain values that `OnnxNode.body` holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netkiln.formats.onnx.layer import UNIT
from netkiln.formats.onnx.source import Flowing, Step, Value
from netkiln.ir.sizes import Shape, symbol
from netkiln.layers.node import Call, Node
from netkiln.tensor.types import BATCH, TensorType


def step_shapes(step: Step, operands: Sequence[Value]) -> list[Shape]:
    """The shapes that the body of a Scan takes: its carries, then one step of each sequence."""
    count = step.attributes["num_scan_inputs"]
    shapes = [list(x.shape) for x in operands]
    for shape, at in zip(shapes[-count:], step.attributes.get("scan_input_axes") or [0] * count):
        del shape[at]
    return list(map(tuple, shapes))


def parameter(axes: Sequence[str], shape: Shape, dtype: str, *, by_example: bool) -> Flowing:
    sizes = {BATCH: symbol(BATCH)} if by_example else {}
    extents = sizes | {axis: size for axis, size in zip(axes, shape) if axis != UNIT}
    fixed = tuple(size if isinstance(size, int) else None for size in extents.values())
    node = Node(TensorType(tuple(extents), fixed, dtype), shape=tuple(extents.values()))
    return Flowing(node, tuple(axes), shape, is_inner=True)


def closed(
    parameters: Sequence[Flowing], results: Sequence[Flowing]
) -> tuple[tuple[Any, ...], list[Node]]:
    """The body, and the nodes that it reads from outside, as they do not change between steps."""
    own, found, pending = [x.node for x in parameters], set[Call](), [y.node for y in results]
    while pending:
        if (call := pending.pop().call) and call not in found:
            found.add(call)
            pending += call.inputs
    calls: list[Call] = []
    for call in sorted(found, key=lambda call: call.serial):
        if any(x in own or x.call in calls for x in call.inputs):
            calls.append(call)
    read = [*(x for call in calls for x in call.inputs), *(y.node for y in results)]
    outer = list(dict.fromkeys(x for x in read if x not in own and x.call not in calls))
    sources = {x: number for number, x in enumerate([*own, *outer, *calls])}

    def place(node: Node) -> tuple[int, int]:
        is_made = node.call is not None and node not in sources
        return (sources[node.call or node], node.index) if is_made else (sources[node], 0)

    body = (
        tuple(" ".join(x.axes) for x in parameters),
        len(outer),
        tuple((call.layer, tuple(map(place, call.inputs))) for call in calls),
        tuple((place(y.node), " ".join(y.axes)) for y in results),
    )
    return body, outer
