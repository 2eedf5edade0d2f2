"""ONNX's operators as functions on tensors, one family a file. None needs the onnx package."""

# Importing a family registers it.
from netkiln.interop.onnx.operators import elementwise, recurrent, reductions, shaping, sliding  # noqa: F401
from netkiln.interop.onnx.operators.table import OPERATORS, NodeInfo, Operator

__all__ = ["OPERATORS", "NodeInfo", "Operator"]
