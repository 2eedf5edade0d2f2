"""Which constants of a graph are weights. ONNX does not say, so it follows from their use."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netkiln.interop.onnx.operators import OPERATORS
from netkiln.interop.onnx.source import Flowing, Graph, Known, Origin, Step, Value
from netkiln.ir.graph import Array

_BY_ELEMENT = {"Add": "bias", "Mul": "scale"}
_TOKENS = {"Concat": "token", "Expand": "token", "Tile": "token", "Slice": "table"}
"""How a class token joins a sequence, and how a table of positions is cut to its length."""
_REARRANGING = ("Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_MASKING = 1e4
"""Added values from this size on stand for minus infinity."""


def origin_of(initializer: str | None, graph: Graph) -> Origin:
    """None is for a Constant node, in which an exporter without initializers keeps the weights."""
    if graph.weights is not None:
        return Origin.WEIGHT if initializer in graph.weights else Origin.CONSTANT
    return Origin.CONSTANT if initializer is None and graph.initializers else Origin.STORED


def may_fold(step: Step, operands: Sequence[Known | None]) -> bool:
    """Not if training the result would differ from training a weight among the operands."""
    if step.kind in ("Expand", "Tile"):
        return weight_name(step, 0, operands) is None
    return step.kind in _REARRANGING or all(x.origin is not Origin.WEIGHT for x in operands if x)


def origin_of_folded(step: Step, operands: Sequence[Known | None], result: Array) -> Origin:
    if any(x.origin is Origin.WEIGHT for x in operands if x):
        return Origin.WEIGHT
    # A root of stored values is a statistic, such as a running deviation, and so is what a stored
    # number makes of one.
    sizes = [x.array.size for x in operands if x and x.origin is Origin.STORED]
    is_stored = step.kind != "Sqrt" and max(sizes, default=0) >= min(result.size, 2)
    return Origin.STORED if is_stored else Origin.CONSTANT


def weight_name(step: Step, index: int, operands: Sequence[Value | None]) -> str | None:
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


def storage_order(step: Step, index: int, rank: int) -> tuple[int, ...]:
    """Kernels are kept as netkiln's own are: the window, the inputs, then the outputs."""
    if step.kind in ("Conv", "ConvTranspose") and index == 1 and rank > 2:
        return (*range(2, rank), *((1, 0) if step.kind == "Conv" else (0, 1)))
    if step.kind == "Gemm" and index == 1 and rank == 2 and step.attributes.get("transB"):
        return (1, 0)
    if step.kind in ("RNN", "GRU", "LSTM") and index in (1, 2) and rank == 3:
        return (0, 2, 1)
    return tuple(range(rank))
