"""Neural networks whose whole training step compiles to one call of native vector code."""

from netkiln import ops
from netkiln.config import settings
from netkiln.errors import DataError, Error, ShapeError, UsageError
from netkiln.tensor.core import Tensor
from netkiln.tensor.gradient import grad
from netkiln.tensor.step import compile
from netkiln.tensor.types import TensorType
from netkiln.tensor.variables import Weight

__all__ = [
    "DataError",
    "Error",
    "ShapeError",
    "Tensor",
    "TensorType",
    "UsageError",
    "Weight",
    "compile",
    "grad",
    "ops",
    "settings",
]
