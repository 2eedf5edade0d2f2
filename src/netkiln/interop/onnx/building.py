"""The layers that the nodes of an ONNX graph become, with their names and their weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from netkiln.data.axes import BATCH
from netkiln.interop.onnx import literals, roles
from netkiln.interop.onnx.axes import output_axes
from netkiln.interop.onnx.batching import Batching
from netkiln.interop.onnx.layer import OnnxNode
from netkiln.interop.onnx.positional import dims, shape_of
from netkiln.interop.onnx.source import Flowing, Known, Step
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Shape, symbol
from netkiln.layers.normalization import BatchNorm
from netkiln.module.layer import (
    Node,
    connect,
    placeholder_for,
)
from netkiln.module.naming import claim
from netkiln.support.trees import members


class Builder:
    """`arrays` collects the weights by name. `uses` counts the nodes that read each tensor."""

    def __init__(self, opset: int, inputs: Mapping[str, Flowing], batching: Batching) -> None:
        self.opset, self.inputs, self.batching = opset, inputs, batching
        self.arrays: dict[str, Array] = {}
        self.uses: Counter[str] = Counter()
        self.tied: dict[str, Flowing] = {}
        """The weights that several nodes read, and that have a layer of their own."""
        self._names: set[str] = set()

    def axes(self, step: Step, shape: Shape, operands: Sequence[Flowing]) -> tuple[str, ...]:
        by_example, unit = self.batching is not Batching.AXIS, self.batching is Batching.UNIT
        return output_axes(step, shape, operands, by_example=by_example, unit_batch=unit)

    def output(self, output: str, value: Flowing) -> Flowing:
        axes = list(value.axes)
        if self.batching is not Batching.AXIS and BATCH not in value.node.type.axes:
            axes.append(f"+{BATCH}")
        elif BATCH in axes[1:] and all(x.axes[0] == BATCH for x in self.inputs.values()):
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

    def layer(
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
            if role and not weight and self.uses[source] > 1 and roles.is_shared(operands[index]):
                operands[index] = self.tie(source, operands[index], role)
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
            opset=self.opset,
            name=name,
        )
        # The names of the axes follow from the shapes, so the layer is first tried without them.
        shapes = [_onnx_shape(node) for node in members(connect(layer, inputs))]
        axes = [self.axes(step, shape, flowing) for shape in shapes]
        specified = (" ".join(x) for x in axes)
        layer = replace(layer, outputs=tuple(x and next(specified) for x in layer.outputs))
        is_inner = bool(weights or body[0]) or step.kind.startswith("Reduce")
        is_inner |= any(x.is_inner for x in flowing)
        nodes = members(connect(layer, inputs))
        results = (Flowing(*row, is_inner) for row in zip(nodes, axes, shapes))
        return [next(results) if output else None for output in step.outputs]

    def tie(self, source: str, value: Known, role: str) -> Flowing:
        """A weight that several nodes read gets a layer of its own."""
        if source not in self.tied:
            self.tied[source] = self.alone(source, value, role)
        return self.tied[source]

    def alone(self, name: str, value: Known, role: str | None = None) -> Flowing:
        """A layer that gives a constant, or with a role a weight."""
        step = Step(name, "Identity", [name], [name], {})
        (found,) = filter(None, self.layer(step, [value], weight=role))
        return found

    def batch_norm(self, step: Step, x: Flowing, *constants: Known) -> Flowing:
        """netkiln's own, which updates its statistics in training unless it is frozen."""
        momentum = round(1 - step.attributes.get("momentum", 0.9), 6)
        name, eps = self._name(step.name, step.kind), step.attributes.get("epsilon", 1e-5)
        for key, value in zip(("scale", "bias", "mean", "variance"), constants, strict=True):
            self.arrays[f"{name}.{key}"] = value.array
        node = BatchNorm(eps=eps, momentum=momentum, name=name)(x.node)
        return x._replace(node=node, is_inner=True)

    def _having(self, axis: str, nearby: Sequence[Flowing]) -> Node:
        """A node that has a variable axis of the inputs at its full size."""
        nodes = (x.node for x in [*nearby, *self.inputs.values()])
        return next(x for x in nodes if placeholder_for(x).extents.get(axis) == symbol(axis))

    def _name(self, given: str, kind: str) -> str:
        """PyTorch's "/block/fc/Gemm" gives block.fc.Gemm, so that freeze("block") finds it."""
        stem = re.sub(r"[/.]+", ".", given).strip(".") or kind.lower()
        return claim(stem, self._names)


def _onnx_shape(node: Node) -> Shape:
    x = placeholder_for(node)
    return tuple(size for axis, size in zip(dims(x), shape_of(x)) if axis != BATCH)
