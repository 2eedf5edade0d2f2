"""One pass over an ONNX graph, which folds each node or makes it a layer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln.errors import Error, FormatError
from netkiln.formats.onnx import bodies, folding, literals, roles
from netkiln.formats.onnx.axes import output_axes
from netkiln.formats.onnx.batching import Batching
from netkiln.formats.onnx.layer import OnnxNode
from netkiln.formats.onnx.operators import OPERATORS, Context
from netkiln.formats.onnx.positional import dims, shape_of
from netkiln.formats.onnx.source import Flowing, Graph, Known, Step, Unreadable, Value
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Shape, symbol
from netkiln.layers.base import connect
from netkiln.layers.naming import claim
from netkiln.layers.node import Node, leaves
from netkiln.layers.normalization import BatchNorm
from netkiln.tensor.types import BATCH

STRUCTURAL = ("Constant", "If", "Shape", "Size")
"""The operators that never become layers."""

_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")


class Converter:
    """`arrays` collects the weights by name, and `problems` all that is not supported.

    A node that depends on one with a problem is passed over, but for its kind and attributes.
    """

    def __init__(
        self, graph: Graph, opset: int, inputs: Mapping[str, Flowing], batching: Batching
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self.problems: list[tuple[str, str, str]] = []
        """The kind, the name and the reason."""
        self._graph, self._opset, self._inputs, self._batching = graph, opset, inputs, batching
        self._values: dict[str, Value | Unreadable | None] = {**inputs}
        self._tied: dict[str, Flowing] = {}
        self._uses: Counter[str] = Counter()
        self._names: set[str] = set()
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
                    found[name] = self._output(name)
            except Error as error:
                self.problems.append(("output", name, str(error)))
        return found

    def _run(self, graph: Graph) -> None:
        for name, array in graph.initializers.items():
            self._values[name] = array if isinstance(array, Unreadable) else Known(array, True)
        steps = graph.needed_steps()
        # Exporters merge equal weights by Identity nodes, which must not tie them together.
        self._uses.update(
            x for s in steps if s.kind not in ("Identity", "Shape") for x in s.inputs if x
        )
        for step in steps:
            results: Sequence[Value | Unreadable | None] = [None] * len(step.outputs)
            try:
                _check_kind(step)
                if all(self._values.get(name, name) is not None for name in step.reads()):
                    results = self._convert(step)
            except Exception as error:  # an operator can fail in any way on a malformed node
                label = vars(error).get("label", "")
                reason = str(error).removeprefix(f"{label}: ")
                self.problems.append((step.kind, step.name or step.outputs[0], reason))
            self._values |= {name: x for name, x in zip(step.outputs, results) if name}

    def _operands(self, step: Step) -> list[Any]:
        operands: list[Value | None] = []
        for name in step.inputs:
            if name and name not in self._values:
                raise FormatError(f"It reads {name!r}, which no earlier node gives.")
            value = self._values.get(name)
            if isinstance(value, Unreadable):
                raise FormatError(f"It reads {name!r}. {value.reason}")
            operands.append(value if step.kind == "Identity" else self._tied.get(name, value))
        return operands

    def _convert(self, step: Step) -> Sequence[Value | Unreadable | None]:
        operands = self._operands(step)
        if step.kind == "Constant":
            value = folding.constant(step.attributes)
            if not isinstance(value, np.ndarray):
                return [Unreadable("Its type is not supported.")]
            # Some exporters write no initializers, and keep the weights in these nodes.
            return [Known(value, stored=not self._graph.initializers)]
        if step.kind in ("Shape", "Size"):
            return [Known(folding.of_shape(step.kind, operands[0].shape, step.attributes))]
        if step.kind == "If":
            return self._branch(step, operands[0])
        if step.kind in ("Scan", "Loop"):
            return self._loop(step)
        step = _normalized(step, operands)
        if step.kind == "Concat":
            operands = [x for x in operands if 0 not in x.shape] or operands
        if step.kind == "CastLike" and isinstance(operands[0], Known):
            operands[1] = Known(np.zeros((), operands[1].dtype))
        if not any(isinstance(x, Flowing) for x in operands):
            arrays = [x and x.array for x in operands]
            context = Context(self._opset, len(step.outputs))
            folded = folding.fold(step.kind, arrays, step.attributes, context)
            if folded is not None:
                # A root of stored values is a statistic, such as a running deviation, and so is
                # what a stored number makes of one.
                sizes = [x.array.size for x in operands if x and x.stored and step.kind != "Sqrt"]
                return [Known(x, max(sizes, default=0) >= min(x.size, 2)) for x in folded]
        if step.kind in _SQUASHING and step.outputs[0] in self._graph.outputs:
            operands = list(self._layer(Step("logits", "Identity", [""], ["logits"], {}), operands))
        if step.kind == "BatchNormalization" and _is_plain_batch_norm(step, operands):
            return [self._batch_norm(step, *operands)]
        return self._layer(step, operands)

    def _branch(self, step: Step, condition: Value) -> Sequence[Value | Unreadable | None]:
        if not isinstance(condition, Known):
            raise FormatError("Its condition depends on the data or on a variable size.")
        branch = step.attributes["then_branch" if condition.array.item() else "else_branch"]
        self._run(branch)
        return [self._values.get(name) for name in branch.outputs]

    def _loop(self, whole: Step) -> Sequence[Flowing | None]:
        if whole.kind == "Scan" and self._opset < 9:
            raise FormatError("Its batched form of opset 8 is not supported.")
        step, invariants = bodies.without_invariants(whole)
        self._values |= {inner: self._values[outer] for inner, outer in invariants.items()}
        attributes, by_example = dict(step.attributes), self._batching is not Batching.AXIS
        graph, operands, parameters = attributes.pop("body"), self._operands(step), []
        types = bodies.parameter_types(step, operands)
        for (shape, dtype), declared in zip(types, graph.inputs, strict=True):
            axes = self._axes(step, shape, [])
            parameters.append(bodies.parameter(axes, shape, dtype, by_example=by_example))
            self._values[declared.name] = parameters[-1]
        self._run(graph)
        if any(self._values.get(name, name) is None for name in graph.outputs):
            return [None] * len(whole.outputs)
        body, outer = bodies.closed(parameters, list(map(self._flowing, graph.outputs)))
        results = self._layer(step._replace(attributes=attributes), operands, body=(body, outer))
        # The layers of the body have become sub-layers of the loop.
        loop = next(y.node.call.layer.name for y in results if y and y.node.call)
        inner = {layer.name for layer, _ in body[2]}
        for key in [key for key in self.arrays if key.rpartition(".")[0] in inner]:
            self.arrays[f"{loop}.{key}"] = self.arrays.pop(key)
        by_name = dict(zip(step.outputs, results))
        return [by_name.get(name) for name in whole.outputs]

    def _flowing(self, name: str) -> Flowing:
        """A tensor as a node, even if it is constant."""
        step = Step(name, "Identity", [name], [name], {})
        (value,) = self._operands(step)
        (found,) = filter(None, self._layer(step, [value]) if isinstance(value, Known) else [value])
        return found

    def _axes(self, step: Step, shape: Shape, operands: Sequence[Flowing]) -> tuple[str, ...]:
        by_example, unit = self._batching is not Batching.AXIS, self._batching is Batching.UNIT
        return output_axes(step, shape, operands, by_example=by_example, unit_batch=unit)

    def _output(self, output: str) -> Flowing:
        value = self._flowing(output)
        axes = list(value.axes)
        if self._batching is not Batching.AXIS and BATCH not in value.node.type.axes:
            axes.append(f"+{BATCH}")
        elif BATCH in axes[1:] and all(x.axes[0] == BATCH for x in self._inputs.values()):
            # A model puts N first, but this output is to keep the order that the file gives it.
            axes[axes.index(BATCH)] = claim("Batch", set(axes))
        else:
            return value
        sizes = [BATCH] * (f"+{BATCH}" in axes)
        operands = (("input", " ".join(value.axes)),)
        name = self._name(output, "Identity")
        layer = OnnxNode("Identity", operands, (" ".join(axes),), sizes=tuple(sizes), name=name)
        node = connect(layer, [value.node, *(self._having(x, []) for x in sizes)])
        return value._replace(node=node)

    def _layer(
        self,
        step: Step,
        operands: list[Any],
        *,
        weight: str | None = None,
        body: tuple[tuple[Any, ...], Sequence[Node]] = ((), ()),
    ) -> list[Flowing | None]:
        """`weight` makes the one operand a weight of that name. `body` has its outer values."""
        weights: dict[int, str] = {}
        for index in range(len(operands)):
            role = weight or roles.weight_name(step, index, operands)
            source = step.inputs[index] if len(step.inputs) == len(operands) else ""
            # Exporters also merge weights that have not left their first value.
            if role and not weight and self._uses[source] > 1 and np.ptp(operands[index].array):
                operands[index] = self._tie(source, operands[index], role)
            elif role:
                weights[index] = claim(role, set(weights.values()))
        name, specs = self._name(step.name, step.kind), list[Any]()
        for index, x in enumerate(operands):
            if index in weights:
                order = roles.storage_order(step, index, x.array.ndim)
                self.arrays[f"{name}.{weights[index]}"] = x.array.transpose(order)
                specs.append(("weight", weights[index], x.array.dtype.name, x.shape, order))
            elif isinstance(x, Known):
                specs.append(("constant", *literals.encode(x.array)))
            else:
                specs.append(x and ("input", " ".join(x.axes)))
        flowing = [x for x in operands if isinstance(x, Flowing)]
        known = [x.array for x in operands if isinstance(x, Known)]
        sizes = tuple(sorted({axis for x in known for axis in literals.symbols_in(x)}))
        inputs = [*(x.node for x in flowing), *body[1], *(self._having(x, flowing) for x in sizes)]
        layer = OnnxNode(
            step.kind,
            tuple(specs),
            tuple("..." if output else None for output in step.outputs),
            attributes=tuple(step.attributes.items()),
            sizes=sizes,
            body=body[0],
            opset=self._opset,
            name=name,
        )
        # The names of the axes follow from the shapes, so the layer is first tried without them.
        shapes = [_onnx_shape(node) for node in leaves(connect(layer, inputs))]
        axes = [self._axes(step, shape, flowing) for shape in shapes]
        specified = (" ".join(x) for x in axes)
        layer = replace(layer, outputs=tuple(x and next(specified) for x in layer.outputs))
        is_inner = bool(weights or body[0]) or step.kind.startswith("Reduce")
        is_inner |= any(x.is_inner for x in flowing)
        nodes = leaves(connect(layer, inputs))
        results = (Flowing(*row, is_inner) for row in zip(nodes, axes, shapes))
        return [next(results) if output else None for output in step.outputs]

    def _tie(self, source: str, value: Known, role: str) -> Flowing:
        """A weight that several nodes read gets a layer of its own."""
        if source not in self._tied:
            step = Step(source, "Identity", [source], [source], {})
            (self._tied[source],) = filter(None, self._layer(step, [value], weight=role))
        return self._tied[source]

    def _batch_norm(self, step: Step, x: Flowing, *constants: Known) -> Flowing:
        """netkiln's own, which updates its statistics in training unless it is frozen."""
        momentum = round(1 - step.attributes.get("momentum", 0.9), 6)
        name, eps = self._name(step.name, step.kind), step.attributes.get("epsilon", 1e-5)
        for key, value in zip(("scale", "bias", "mean", "variance"), constants, strict=True):
            self.arrays[f"{name}.{key}"] = value.array
        node = BatchNorm(eps=eps, momentum=momentum, name=name)(x.node)
        return x._replace(node=node, is_inner=True)

    def _having(self, axis: str, nearby: Sequence[Flowing]) -> Node:
        """A node that has a variable axis of the inputs at its full size."""
        nodes = (x.node for x in [*nearby, *self._inputs.values()])
        return next(x for x in nodes if x._placeholder().extents.get(axis) == symbol(axis))

    def _name(self, given: str, kind: str) -> str:
        """PyTorch's "/block/fc/Gemm" gives block.fc.Gemm, so that freeze("block") finds it."""
        stem = re.sub(r"[/.]+", ".", given).strip(".") or kind.lower()
        return claim(stem, self._names)


def _check_kind(step: Step) -> None:
    if step.kind in STRUCTURAL:
        return
    if step.kind not in OPERATORS:
        raise FormatError("This operator is not supported.")
    for key in OPERATORS[step.kind].unknown(step.attributes):
        raise FormatError(f"Its attribute {key!r} is not supported.")
    for value in step.attributes.values():
        if isinstance(value, Unreadable):
            raise FormatError(value.reason)


def _normalized(step: Step, operands: Sequence[Any]) -> Step:
    """With attributes that are plain values, and without unused outputs at the end."""
    attributes = {
        key: (x.dtype.name, x.item()) if isinstance(x, np.ndarray) else x
        for key, x in step.attributes.items()
    }
    if step.kind == "Range":
        attributes["dtype"] = operands[0].dtype
    outputs = list(step.outputs)
    while not outputs[-1] and step.kind != "Split":
        outputs.pop()
    return step._replace(attributes=attributes, outputs=outputs)


def _onnx_shape(node: Node) -> Shape:
    x = node._placeholder()
    return tuple(size for axis, size in zip(dims(x), shape_of(x)) if axis != BATCH)


def _is_plain_batch_norm(step: Step, operands: Sequence[Any]) -> bool:
    x, *constants = operands
    return (
        isinstance(x, Flowing)
        and x.axes[1:2] == ("C",)
        and all(isinstance(value, Known) and value.shape == x.shape[1:2] for value in constants)
        and len(step.outputs) == 1
        and step.attributes.get("training_mode", 0) == 0
        and step.attributes.get("epsilon", 1) > 0
    )
