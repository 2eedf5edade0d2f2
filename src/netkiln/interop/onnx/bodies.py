"""The body of a loop, as the plain values that `OnnxNode.body` holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netkiln.data.axes import BATCH, TensorType
from netkiln.errors import FormatError
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.positional import position
from netkiln.interop.onnx.source import Flowing, Step, Value
from netkiln.ir.sizes import Shape, symbol
from netkiln.module.layer import Call, Node


def parameter_types(step: Step, operands: Sequence[Value]) -> list[tuple[Shape, str]]:
    """What a body takes. In a Scan, the carries and then one step of each sequence."""
    if step.kind == "Loop":
        return [((), "int64"), ((), "bool"), *((x.shape, x.dtype) for x in operands[2:])]
    count = step.attributes["num_scan_inputs"]
    if not 0 < count <= len(operands):
        raise FormatError(f"It scans {count} of its {len(operands)} inputs.")
    shapes = [list(x.shape) for x in operands]
    for shape, at in zip(shapes[-count:], step.attributes.get("scan_input_axes") or [0] * count):
        del shape[position(at, len(shape))]
    return [(tuple(shape), x.dtype) for shape, x in zip(shapes, operands)]


def without_invariants(step: Step) -> tuple[Step, dict[str, str]]:
    """Keras hands a Loop its weights as carries that never change, which hides that they are any.

    It gives the step without such carries, and the outer name for each of their inner ones.
    """
    if step.kind != "Loop":
        return step, {}
    graph = step.attributes["body"]
    copied = {x.outputs[0]: x.inputs[0] for x in graph.steps if x.kind == "Identity"}
    carries = zip(graph.inputs[2:], graph.outputs[1:], step.outputs)
    fixed = [
        at for at, (x, y, last) in enumerate(carries) if x.name == copied.get(y, y) and not last
    ]

    def others(items: list[Any], offset: int) -> list[Any]:
        return [x for at, x in enumerate(items) if at - offset not in fixed]

    body = graph._replace(inputs=others(graph.inputs, 2), outputs=others(graph.outputs, 1))
    lean = Step(
        step.name, step.kind, others(step.inputs, 2), others(step.outputs, 0), {"body": body}
    )
    return lean, {graph.inputs[at + 2].name: step.inputs[at + 2] for at in fixed}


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
