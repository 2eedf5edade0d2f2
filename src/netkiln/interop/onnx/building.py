"""The layers that the nodes of an ONNX graph become, with their names and their weights.

ONNX does not say which constants are weights, so that follows from their use.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.interop.onnx import positional
from netkiln.interop.onnx.batching import Batching, output_axes
from netkiln.interop.onnx.layer import OnnxMask, OnnxNode
from netkiln.interop.onnx.operators import OPERATORS
from netkiln.interop.onnx.positional import dims, shape_of
from netkiln.interop.onnx.source import Flowing, GraphDef, Known, NodeDef, Origin, Value
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Shape, symbol
from netkiln.layers.normalization import BatchNorm
from netkiln.module.composite import claim
from netkiln.module.layer import Node, connect, placeholder_for
from netkiln.module.store import joined
from netkiln.support.trees import members

_BY_ELEMENT = {"Add": "bias", "Mul": "scale"}
_TOKENS = {"Concat": "token", "Expand": "token", "Tile": "token", "Slice": "table"}
"""How a class token joins a sequence, and how a table of positions is cut to its length."""
_REARRANGING = ("Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_MASKING = 1e4
"""Added values from this size on stand for minus infinity."""


def origin_of(initializer: str | None, graph: GraphDef) -> Origin:
    """None is for a Constant node, in which an exporter without initializers keeps the weights."""
    if graph.weights is not None:
        return Origin.WEIGHT if initializer in graph.weights else Origin.CONSTANT
    return Origin.CONSTANT if initializer is None and graph.initializers else Origin.STORED


def may_fold(step: NodeDef, operands: Sequence[Known | None]) -> bool:
    """Not if training the result would differ from training a weight among the operands."""
    if step.kind in ("Expand", "Tile"):
        return weight_name(step, 0, operands) is None
    return step.kind in _REARRANGING or all(x.origin is not Origin.WEIGHT for x in operands if x)


def origin_of_folded(step: NodeDef, operands: Sequence[Known | None], result: Array) -> Origin:
    if any(x.origin is Origin.WEIGHT for x in operands if x):
        return Origin.WEIGHT
    # A root of stored values is a statistic, such as a running deviation, and so is what a stored
    # number makes of one.
    sizes = [x.array.size for x in operands if x and x.origin is Origin.STORED]
    is_stored = step.kind != "Sqrt" and max(sizes, default=0) >= min(result.size, 2)
    return Origin.STORED if is_stored else Origin.CONSTANT


def weight_name(step: NodeDef, index: int, operands: Sequence[Value | None]) -> str | None:
    """The name under which an operand is trained, or None for a constant."""
    value = operands[index]
    if not isinstance(value, Known) or value.array.dtype.kind != "f" or not value.array.size:
        return None
    usual = _BY_ELEMENT.get(step.kind) or OPERATORS[step.kind].weights.get(index)
    if value.origin is not Origin.STORED:
        return (usual or "weight") if value.origin is Origin.WEIGHT else None
    if step.kind in _TOKENS:
        return _TOKENS[step.kind] if _looks_learned(value.array) else None
    if step.kind not in _BY_ELEMENT:
        return None if usual == "table" and value.array.ndim < 2 else usual
    # Exporters spell out a bias or a norm's scale as a stored vector, inside the network.
    array, other = value.array, operands[1 - index]
    if not (isinstance(other, Flowing) and other.is_inner):
        return None
    if array.size == 1:
        is_bias = step.kind == "Add" and array.ndim > 0 and other.shape[-1:] == (1,)
        return "bias" if is_bias and _is_product(other) else None
    if max(array.shape) == array.size:
        return usual if np.all(abs(array) < _MASKING) else None
    return "table" if step.kind == "Add" and _looks_learned(array) else None


def is_shared(value: Known) -> bool:
    """For a weight that several nodes read. Exporters also merge those that are still uniform."""
    return value.origin is Origin.WEIGHT or bool(np.any(value.array != value.array.flat[0]))


def _looks_learned(array: Array) -> bool:
    """Masks, grids of coordinates and tables of sines repeat values or start with a round one."""
    if array.ndim < 2 or array.shape[-1] < 2 or not np.all(abs(array) < _MASKING):
        return False
    row = array[(0,) * (array.ndim - 1)]
    return bool(row[0] % 0.5) and np.unique(row).size > row.size // 2


def _is_product(x: Flowing) -> bool:
    return x.node.call is not None and getattr(x.node.call.layer, "operator", "") == "MatMul"


def storage_order(step: NodeDef, index: int, rank: int) -> tuple[int, ...]:
    """Kernels are kept as netkiln's own are: the window, the inputs, then the outputs."""
    if step.kind in ("Conv", "ConvTranspose") and index == 1 and rank > 2:
        return (*range(2, rank), *((1, 0) if step.kind == "Conv" else (0, 1)))
    if step.kind == "Gemm" and index == 1 and rank == 2 and step.attributes.get("transB"):
        return (1, 0)
    if step.kind in ("RNN", "GRU", "LSTM") and index in (1, 2) and rank == 3:
        return (0, 2, 1)
    return tuple(range(rank))


class LayerBuilder:
    """`arrays` collects the weights by name. `uses` counts the nodes that read each tensor."""

    def __init__(self, opset: int, inputs: Mapping[str, Flowing], batching: Batching) -> None:
        self.opset, self.inputs, self.batching = opset, inputs, batching
        self._is_masked = False
        self.arrays: dict[str, Array] = {}
        self.uses: Counter[str] = Counter()
        self.tied: dict[str, Flowing] = {}
        """The weights that several nodes read, and that have a layer of their own."""
        self._names: set[str] = set()

    def mask_by(self, name: str) -> None:
        """Let an input mark the steps of all that follows from the inputs along its axes."""
        steps = self.inputs[name].node.type.sizes.items()
        along = {k: x for k, x in self.inputs.items() if steps <= x.node.type.sizes.items()}
        along = {name: along[name]} | along
        nodes = connect(OnnxMask(name=self._name(name, "mask")), [x.node for x in along.values()])
        marked = {k: x._replace(node=node) for (k, x), node in zip(along.items(), members(nodes))}
        self.inputs, self._is_masked = {**self.inputs, **marked}, True

    def axes(self, step: NodeDef, shape: Shape, operands: Sequence[Flowing]) -> tuple[str, ...]:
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
        sizes = [BATCH] if f"+{BATCH}" in axes else []
        operands = (("input", " ".join(value.axes)),)
        name = self._name(output, "Identity")
        layer = OnnxNode("Identity", operands, (" ".join(axes),), sizes=tuple(sizes), name=name)
        node = connect(layer, [value.node, *(self._having(x, []) for x in sizes)])
        return value._replace(node=node)

    def layer(
        self,
        step: NodeDef,
        operands: list[Any],
        *,
        weight: str | None = None,
        kind: str = "weight",
        body: tuple[tuple[Any, ...], Sequence[Node]] = ((), ()),
    ) -> list[Flowing | None]:
        """`weight` names the one operand, a variable of that `kind`. `body` has outer values."""
        weights: dict[int, str] = {}
        for index in range(len(operands)):
            role = weight or weight_name(step, index, operands)
            source = step.inputs[index] if len(step.inputs) == len(operands) else ""
            if role and not weight and self.uses[source] > 1 and is_shared(operands[index]):
                operands[index] = self.tie(source, operands[index], role)
            elif role:
                weights[index] = claim(role, set(weights.values()))
        name, specs = self.name_for(step), list[Any]()
        for index, x in enumerate(operands):
            if index in weights:
                order = storage_order(step, index, x.array.ndim)
                self.arrays[joined(name, weights[index])] = x.array.transpose(order)
                specs.append((kind, weights[index], x.array.dtype.name, x.shape, order))
            elif isinstance(x, Known):
                specs.append(("constant", *positional.encode(x.array)))
            else:
                specs.append(x and ("input", " ".join(x.axes)))
        flowing = [x for x in operands if isinstance(x, Flowing)]
        known = [x.array for x in operands if isinstance(x, Known)]
        sizes = tuple(sorted({axis for x in known for axis in positional.symbols_in(x)}))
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

    def alone(
        self, name: str, value: Known, role: str | None = None, kind: str = "weight"
    ) -> Flowing:
        """A layer that gives a constant, or with a role a weight."""
        step = NodeDef(name, "Identity", [name], [name], {})
        (found,) = filter(None, self.layer(step, [value], weight=role, kind=kind))
        return found

    def batch_norm(self, step: NodeDef, x: Flowing, *constants: Known) -> Flowing:
        """netkiln's own, which updates its statistics in training unless it is frozen."""
        if x.axes[1] != "C" or self._is_masked:
            axes, name = self.axes(step, x.shape, [x]), self._name(f"{step.name}.Identity", "")
            operands, outputs = (("input", " ".join(x.axes)),), (" ".join(axes),)
            entry = OnnxNode("Identity", operands, outputs, unmasked=True, name=name)
            x = x._replace(node=entry(x.node), axes=axes)
        return x._replace(node=self.norm_for(step, constants)(x.node), is_inner=True)

    def norm_for(self, step: NodeDef, constants: Sequence[Known], **affine: bool) -> BatchNorm:
        momentum = round(1 - step.attributes.get("momentum", 0.9), 6)
        name, eps = self.name_for(step), step.attributes.get("epsilon", 1e-5)
        for key, value in zip(("scale", "bias", "mean", "variance"), constants, strict=True):
            self.arrays[f"{name}.{key}"] = value.array
        return BatchNorm(eps=eps, momentum=momentum, name=name, **affine)

    def name_for(self, step: NodeDef) -> str:
        return self._name(step.name, step.kind)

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
