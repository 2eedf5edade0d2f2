"""One pass over an ONNX graph, which folds each node or makes it a layer, loop bodies included."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.data.axes import BATCH, TensorType
from netkiln.errors import Error, FormatError
from netkiln.graph.graph import calls_behind
from netkiln.interop.onnx import building, folding
from netkiln.interop.onnx.batching import Batching
from netkiln.interop.onnx.building import LayerBuilder
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.operators import OPERATORS, NodeInfo
from netkiln.interop.onnx.positional import position
from netkiln.interop.onnx.source import Flowing, GraphDef, Known, NodeDef, Origin, Unreadable, Value
from netkiln.ir.sizes import Shape, symbol
from netkiln.module.layer import Call, Node
from netkiln.serialization import explanation
from netkiln.serialization.kinds import checked


def parameter_types(step: NodeDef, operands: Sequence[Value]) -> list[tuple[Shape, str]]:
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


def without_invariants(step: NodeDef) -> tuple[NodeDef, dict[str, str]]:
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
    lean = NodeDef(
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
    own, calls = [x.node for x in parameters], list[Call]()
    for call in calls_behind(y.node for y in results):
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


STRUCTURAL = {
    "Constant": {"value", "value_float", "value_floats", "value_int", "value_ints"},
    "If": {"then_branch", "else_branch"},
    "Shape": {"start", "end"},
    "Size": set(),
}
"""The operators that never become layers, and their attributes."""

_GRAPHS = {
    "If": {"then_branch": GraphDef, "else_branch": GraphDef},
    "Loop": {"body": GraphDef},
    "Scan": {"body": GraphDef},
}
_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")


class Converter:
    """`problems` collects all that is not supported.

    A node that depends on one with a problem is passed over, but for its kind and attributes.
    """

    def __init__(self, graph: GraphDef, builder: LayerBuilder) -> None:
        self.problems: list[tuple[str, str, str]] = []
        """The kind, the name and the reason."""
        self._graph, self._builder = graph, builder
        self._values: dict[str, Value | Unreadable | None] = {**builder.inputs}
        self._stored = 0
        """The number of values that the file has held so far."""
        for x in graph.inputs:
            if isinstance(x.dtype, Unreadable):
                self.problems.append(("input", x.name, x.dtype.reason))
                self._values[x.name] = None

    def outputs(self) -> dict[str, Flowing]:
        self._run(self._graph)
        found = {}
        for name in self._graph.outputs:
            try:
                if self._values.get(name, name) is not None:
                    found[name] = self._builder.output(name, self._flowing(name))
            except Error as error:
                self.problems.append(("output", name, str(error)))
        return found

    def _run(self, graph: GraphDef) -> None:
        for name, array in graph.initializers.items():
            self._stored += getattr(array, "size", 0)
            origin = building.origin_of(name, self._graph)
            self._values[name] = array if isinstance(array, Unreadable) else Known(array, origin)
        steps = graph.needed_steps()
        # Exporters merge equal weights by Identity nodes, which must not tie them together.
        self._builder.uses.update(
            x for s in steps if s.kind not in ("Identity", "Shape") for x in s.inputs if x
        )
        for step in steps:
            results: Sequence[Value | Unreadable | None] = [None] * len(step.outputs)
            try:
                _check_kind(step)
                if all(self._values.get(name, name) is not None for name in step.reads()):
                    results = self._convert(step)
            except Exception as error:  # an operator can fail in any way on a malformed node
                self.problems.append((step.kind, step.name or step.outputs[0], _reason(error)))
            self._values |= {name: x for name, x in zip(step.outputs, results) if name}

    def _operands(self, step: NodeDef) -> list[Any]:
        operands: list[Value | None] = []
        for name in step.inputs:
            if name and name not in self._values:
                raise FormatError(f"It reads {name!r}, which no earlier node gives.")
            value = self._values.get(name)
            if isinstance(value, Unreadable):
                raise FormatError(f"It reads {name!r}. {value.reason}")
            operands.append(
                value if step.kind == "Identity" else self._builder.tied.get(name, value)
            )
        return operands

    def _convert(self, step: NodeDef) -> Sequence[Value | Unreadable | None]:
        operands = self._operands(step)
        if step.kind == "Constant":
            value = folding.constant(step.attributes)
            if not isinstance(value, np.ndarray):
                return [Unreadable("Its type is not supported.")]
            self._stored += value.size
            return [Known(value, building.origin_of(None, self._graph))]
        if step.kind in ("Shape", "Size"):
            return [Known(folding.of_shape(step.kind, operands[0].shape, step.attributes))]
        if step.kind == "If":
            return self._branch(step, operands[0])
        if step.kind == "Scan" and self._builder.opset < 9:
            raise FormatError("Its batched form of opset 8 is not supported.")
        arrays = [x.array if isinstance(x, Known) else x for x in operands]
        OPERATORS[step.kind].check(arrays, _plain(step.attributes))
        if step.kind in ("Scan", "Loop"):
            return self._loop(step)
        for index, (name, x) in enumerate(zip(step.inputs, operands)):
            if isinstance(x, Known) and x.origin is Origin.WEIGHT and self._builder.uses[name] > 1:
                operands[index] = self._builder.tie(name, x, "weight")
        step = _normalized(step, operands)
        if step.kind == "Concat":
            operands = [x for x in operands if 0 not in x.shape] or operands
        if step.kind == "CastLike" and isinstance(operands[0], Known):
            operands[1] = Known(np.zeros((), operands[1].dtype))
        if not any(isinstance(x, Flowing) for x in operands) and building.may_fold(step, operands):
            arrays = [x and x.array for x in operands]
            context = NodeInfo(self._builder.opset, len(step.outputs))
            folded = folding.fold(step.kind, arrays, step.attributes, context, self._stored)
            if folded is not None:
                return [Known(x, building.origin_of_folded(step, operands, x)) for x in folded]
        if step.kind in _SQUASHING and step.outputs[0] in self._graph.outputs:
            operands = list(
                self._builder.layer(NodeDef("logits", "Identity", [""], ["logits"], {}), operands)
            )
        if step.kind == "BatchNormalization" and _is_plain_batch_norm(step, operands):
            return [self._builder.batch_norm(step, *operands)]
        return self._builder.layer(step, operands)

    def _branch(self, step: NodeDef, condition: Value) -> Sequence[Value | Unreadable | None]:
        if not isinstance(condition, Known) or condition.array.size != 1:
            raise FormatError("Its condition depends on the data or on a variable size.")
        branch = step.attributes["then_branch" if condition.array.item() else "else_branch"]
        self._run(branch)
        if len(branch.outputs) != len(step.outputs) or not self._values.keys() >= {*branch.outputs}:
            raise FormatError("Its branch does not give all of its outputs.")
        return [self._values[name] for name in branch.outputs]

    def _loop(self, whole: NodeDef) -> Sequence[Flowing | None]:
        step, invariants = without_invariants(whole)
        self._values |= {inner: self._values[outer] for inner, outer in invariants.items()}
        attributes, by_example = dict(step.attributes), self._builder.batching is not Batching.AXIS
        graph, operands, parameters = attributes.pop("body"), self._operands(step), []
        types = parameter_types(step, operands)
        if len(types) != len(graph.inputs):
            raise FormatError(f"Its body takes {len(graph.inputs)} inputs, but gets {len(types)}.")
        for (shape, dtype), declared in zip(types, graph.inputs):
            axes = self._builder.axes(step, shape, [])
            parameters.append(parameter(axes, shape, dtype, by_example=by_example))
            self._values[declared.name] = parameters[-1]
        self._run(graph)
        if any(self._values.get(name, name) is None for name in graph.outputs):
            return [None] * len(whole.outputs)
        body, outer = closed(parameters, list(map(self._flowing, graph.outputs)))
        results = self._builder.layer(
            step._replace(attributes=attributes), operands, body=(body, outer)
        )
        # The layers of the body have become sub-layers of the loop.
        loop = next(y.node.call.layer.name for y in results if y and y.node.call)
        inner = {layer.name for layer, _ in body[2]}
        for key in [key for key in self._builder.arrays if key.rpartition(".")[0] in inner]:
            self._builder.arrays[f"{loop}.{key}"] = self._builder.arrays.pop(key)
        by_name = dict(zip(step.outputs, results))
        return [by_name.get(name) for name in whole.outputs]

    def _flowing(self, name: str) -> Flowing:
        """A tensor as a node, even if it is constant."""
        (value,) = self._operands(NodeDef(name, "Identity", [name], [name], {}))
        return self._builder.alone(name, value) if isinstance(value, Known) else value


def _check_kind(step: NodeDef) -> None:
    if step.kind not in STRUCTURAL and step.kind not in OPERATORS:
        raise FormatError("This operator is not supported.")
    for value in step.attributes.values():
        if isinstance(value, Unreadable):
            raise FormatError(value.reason)
    checked("It", step.attributes, _GRAPHS.get(step.kind, {}))
    if step.kind not in STRUCTURAL:
        OPERATORS[step.kind].check_attributes(_plain(step.attributes))
    elif odd := step.attributes.keys() - STRUCTURAL[step.kind]:
        raise FormatError(f"Its attribute {min(odd)!r} is not supported.")
    elif len(list(filter(None, step.inputs))) != len(step.inputs) or len(step.inputs) != (
        step.kind != "Constant"
    ):
        raise FormatError(f"It cannot take {len(step.inputs)} inputs.")


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The only tensor among the attributes of operators is one number."""
    return {
        key: (x.dtype.name, x.item()) if isinstance(x, np.ndarray) and x.size == 1 else x
        for key, x in attributes.items()
    }


def _reason(error: Exception) -> str:
    if not isinstance(error, Error):
        return explanation(error)
    return str(error).removeprefix(f"{vars(error).get('label', '')}: ")


def _normalized(step: NodeDef, operands: Sequence[Any]) -> NodeDef:
    """With attributes that are plain values, and without unused outputs at the end."""
    attributes = _plain(step.attributes)
    if step.kind == "Range":
        attributes["dtype"] = operands[0].dtype
    if step.kind == "Resize":
        attributes["scale_dtype"] = "float32"
    if step.kind == "BatchNormalization" and len(step.outputs) > 1:
        attributes.setdefault("training_mode", 1)  # until opset 14, its further outputs said so
    outputs = list(step.outputs)
    while not outputs[-1] and step.kind != "Split":
        outputs.pop()
    return step._replace(attributes=attributes, outputs=outputs)


def _is_plain_batch_norm(step: NodeDef, operands: Sequence[Any]) -> bool:
    x, *constants = operands
    return (
        isinstance(x, Flowing)
        and len(x.axes) > 1
        and x.axes[1] not in (BATCH, UNIT)
        and all(isinstance(value, Known) and value.shape == x.shape[1:2] for value in constants)
        and len(step.outputs) == 1
        and step.attributes.get("training_mode", 0) == 0
        and step.attributes.get("epsilon", 1) > 0
    )
