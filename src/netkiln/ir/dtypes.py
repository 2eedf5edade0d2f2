"""The dtypes that programs compute in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from netkiln.errors import ShapeError

FLOATS = ("float32", "float64")
INTEGERS = ("uint8", "int32", "uint32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)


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
    """The widest float if there is one, so that an integer never widens float32."""
    names = set(dtypes)
    floats = names.intersection(FLOATS)
    if floats or len(names) == 1:
        return max(floats or names)
    return str(np.result_type(*names).name)
