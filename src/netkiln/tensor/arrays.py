"""From data as users hold it to the arrays that engines take."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from netkiln.errors import DataError
from netkiln.ir.graph import DTYPES, Array

_NEAREST = {"float16": "float32", "int8": "int32", "int16": "int32", "uint16": "int32"}


def numeric(value: Any, what: str) -> Array:
    """`value` as an array of real numbers or bools, without a copy where it is one already."""
    # NumPy loads its masked arrays when they are first named, which is slow.
    if "numpy.ma" in sys.modules and np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise DataError(f"{what} is a NumPy masked array with missing values. Fill them first.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # data frames of mixed or nullable columns
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} is not a rectangular array of numbers: {error}") from None
    if array.dtype == object and not array.ndim:
        way_out = " Call its toarray()." if hasattr(value, "toarray") else ""
        raise DataError(f"{what} must be an array, but is a {type(value).__name__}.{way_out}")
    if array.dtype.kind not in "biuf":
        found = "None or other objects" if array.dtype == object else f"{array.dtype} values"
        raise DataError(f"{what} must hold real numbers, but holds {found}.")
    return array


def clean(value: Any, what: str, dtype: str | None = None) -> Array:
    """A contiguous, aligned array of `dtype`, or of the nearest supported dtype to its own.

    Floats may round. Any other conversion that would change a value is an error.
    """
    array = numeric(value, what)
    if dtype is None:
        widest = "float64" if array.dtype.kind == "f" else "int64"
        name = _NEAREST.get(array.dtype.name, array.dtype.name)
        dtype = name if name in DTYPES else widest
    with np.errstate(all="ignore"):
        converted = np.require(array, dtype, ["C", "A", "E"])
    if converted.dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        changed = converted != array
        if changed.any():
            raise DataError(
                f"{what} must hold {dtype} values, but holds {array[changed].flat[0]}, which "
                f"{dtype} cannot represent. Convert the data, or declare another dtype."
            )
    return converted
