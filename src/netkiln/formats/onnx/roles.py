"""Which constants of a graph are weights. ONNX does not say, so it follows from their use."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netkiln.formats.onnx.operators import OPERATORS
from netkiln.formats.onnx.source import Flowing, Known, Step, Value

_BY_ELEMENT = {"Add": "bias", "Mul": "scale"}
_MASKING = 1e4
"""Added values from this size on stand for minus infinity."""


def weight_name(step: Step, index: int, operands: Sequence[Value | None]) -> str | None:
    """The name under which an operand is trained, or None for a constant."""
    value = operands[index]
    if not (isinstance(value, Known) and value.stored and value.array.dtype.kind == "f"):
        return None
    if step.kind not in _BY_ELEMENT:
        name = OPERATORS[step.kind].weights.get(index)
        return None if name == "table" and value.array.ndim < 2 else name
    # Exporters spell out a bias or a norm's scale as a stored vector, inside the network.
    array, other = value.array, operands[1 - index]
    if not (isinstance(other, Flowing) and other.is_inner):
        return None
    if array.size == 1:
        is_bias = step.kind == "Add" and array.ndim > 0 and other.shape[-1:] == (1,)
        return "bias" if is_bias and _is_product(other) else None
    is_vector = max(array.shape) == array.size
    return _BY_ELEMENT[step.kind] if is_vector and np.all(abs(array) < _MASKING) else None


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
