"""ONNX's codes for element types."""

from __future__ import annotations

from netkiln.errors import FormatError
from netkiln.ir.dtypes import DTYPES

_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16"
)
_WIDENED = {"float16": "float32", "bfloat16": "float32"}


def dtype_of(code: int) -> str:
    """The dtype in which values of this type are computed."""
    name = dict(enumerate(_NAMES.split())).get(code, f"number {code}")
    if name not in (*DTYPES, *_WIDENED):
        raise FormatError(f"The element type {name} is not supported.")
    return _WIDENED.get(name, name)
