"""The dtypes that programs compute in: one table, which engines and exporters read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from netkiln.errors import ShapeError


class DType(NamedTuple):
    kind: Literal["bool", "unsigned", "signed", "float"]
    itemsize: int
    llvm: str
    onnx: int
    accumulator: str
    """The dtype in which a sum of such values is taken."""

    def holds(self, other: DType) -> bool:
        """Whether it has every value of the other. An integer never counts as held by a float."""
        if (self.kind, other.kind) == ("signed", "unsigned"):
            return self.itemsize > other.itemsize
        return other.kind == "bool" or (self.kind == other.kind and self.itemsize >= other.itemsize)


# By NumPy's name, narrowest first.
DTYPE_TABLE = {
    "bool": DType("bool", 1, llvm="i1", onnx=9, accumulator="int64"),
    "uint8": DType("unsigned", 1, llvm="i8", onnx=2, accumulator="int64"),
    "int32": DType("signed", 4, llvm="i32", onnx=6, accumulator="int64"),
    "uint32": DType("unsigned", 4, llvm="i32", onnx=12, accumulator="int64"),
    "int64": DType("signed", 8, llvm="i64", onnx=7, accumulator="int64"),
    "float32": DType("float", 4, llvm="float", onnx=1, accumulator="float32"),
    "float64": DType("float", 8, llvm="double", onnx=11, accumulator="float64"),
    "int8": DType("signed", 1, llvm="i8", onnx=3, accumulator="int64"),
}
DTYPES = tuple(name for name in DTYPE_TABLE if name != "int8")
"""int8 only stores quantized weights, and nothing but a cast reads it."""
FLOATS = tuple(name for name, x in DTYPE_TABLE.items() if x.kind == "float")
SIGNED = tuple(name for name, x in DTYPE_TABLE.items() if x.kind == "signed")
INTEGERS = tuple(name for name in DTYPES if DTYPE_TABLE[name].kind in ("signed", "unsigned"))


def itemsize(dtype: str) -> int:
    return DTYPE_TABLE[dtype].itemsize


def extreme(dtype: str, *, highest: bool) -> float:
    """The value that no other of this dtype lies beyond."""
    if dtype in FLOATS:
        return np.inf if highest else -np.inf
    if dtype == "bool":
        return highest
    return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)


def dtype_name(dtype: Any) -> str:
    if type(dtype) is str and dtype in DTYPES:  # asking NumPy for a name is slow
        return dtype
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if name not in DTYPES:
        raise ShapeError(f"The dtype {name} is not supported. Choose from {', '.join(DTYPES)}.")
    return str(name)


def promote(dtypes: Iterable[str]) -> str:
    """The narrowest dtype that holds them all, or all floats: no integer widens float32."""
    names = set(dtypes)
    given = [DTYPE_TABLE[name] for name in names.intersection(FLOATS) or names]
    return next(name for name, x in DTYPE_TABLE.items() if all(map(x.holds, given)))
