"""ONNX's operators as functions on tensors, one family a file. None needs the onnx package."""

from netkiln.interop.onnx.operators import (  # noqa: F401 - importing a family registers it
    activations,
    elementwise,
    indexing,
    loops,
    normalization,
    products,
    recurrent,
    reductions,
    resizing,
    shaping,
    sliding,
)
from netkiln.interop.onnx.operators.table import OPERATORS, Context, Operator

__all__ = ["OPERATORS", "Context", "Operator"]
