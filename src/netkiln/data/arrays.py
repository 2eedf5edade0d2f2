"""From data as users hold it to the arrays that engines take."""

from __future__ import annotations

import math
from numbers import Complex, Number, Real
from typing import Any

import numpy as np

from netkiln.data.frames import as_python, has_nulls, is_null, mixed_columns
from netkiln.errors import DataError, UsageError
from netkiln.ir.dtypes import DTYPES
from netkiln.ir.graph import Array

_NEAREST = {"float16": "float32", "int8": "int32", "int16": "int32", "uint16": "int32"}
_TEXT = (
    "text. For features, give nk.Input their categories=. For labels, number them: "
    "classes, y = np.unique(y, return_inverse=True)"
)
_MAX_RANK = 64
"""NumPy's own limit. It also ends the walk through a list that holds itself."""
_cast = np.errstate(all="ignore", over="raise")(np.asarray)


def numeric(value: Any, what: str, *, nulls: bool = False) -> Array:
    """`value` as an array of real numbers or bools, without a copy where it is one already.

    NaN is a number. A value that is marked as missing is an error, or with `nulls` becomes NaN.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    array = _as_array(value, what, nulls)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "V" and np.can_cast(array.dtype, "float32"):  # bfloat16 and the like
        return array.astype("float32")
    found = _TEXT if array.dtype.kind in "SUT" else f"{array.dtype} values"
    raise DataError(f"{what} must hold real numbers, but holds {found}.")


def clean(value: Any, what: str, dtype: str | None = None) -> Array:
    """A contiguous, aligned array of `dtype`, or of the nearest supported dtype to its own.

    A number may round to a float. Any other conversion that would change a value is an error.
    """
    array = numeric(value, what)
    if dtype is None:
        widest = "float64" if array.dtype.kind == "f" else "int64"
        name = _NEAREST.get(array.dtype.name, array.dtype.name)
        dtype = name if name in DTYPES else widest
    try:
        converted = _cast(array, dtype, order="C")
    except FloatingPointError:
        raise _unfit(array[np.isfinite(array)], what, dtype) from None
    if converted.dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        changed = converted != array
        if changed.any():
            raise _unfit(array[changed][:1], what, dtype)
        if array.dtype.kind == "f" and dtype == "int64" and (abs(converted) >= 2**53).any():
            raise DataError(
                f"{what} must hold int64 values, but holds floats from 2^53 up, which may have "
                "been rounded. Make all of its numbers, or all columns, integers."
            )
    return converted if converted.flags.aligned else converted.copy()


def _unfit(values: Array, what: str, dtype: str) -> DataError:
    return DataError(
        f"{what} must hold {dtype} values, but holds {max(values.min(), values.max(), key=abs)}, "
        f"which {dtype} cannot represent. Convert the data, or declare another dtype."
    )


def _as_array(value: Any, what: str, nulls: bool) -> Array:
    if columns := mixed_columns(value):
        parts = [numeric(x, f"{what}, in column {name!r},", nulls=nulls) for name, x in columns]
        return _rectangular(what, np.stack, parts, -1 if isinstance(value, np.void) else 1)
    if has_nulls(value):
        value = as_python(value)
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], np.ndarray) and any(map(has_nulls, value)):
            value = list(map(as_python, value))
    elif hasattr(type(value), "detach"):
        return _rectangular(what, _from_torch, value)
    elif not hasattr(value, "__array__"):
        value = as_python(value)
    try:
        array = _rectangular(what, np.asarray, value)
    except DataError:
        if not isinstance(value, list | tuple):
            raise
    else:
        if array.dtype != object:
            return array
        if not array.ndim and not isinstance(value, Number | np.ndarray) and not nulls:
            ways_out = (x for x in ("toarray", "collect") if hasattr(value, x))
            raise DataError(
                f"{what} must be an array, but is a {type(value).__name__}."
                + "".join(f" Call its {method}()." for method in ways_out)
            )
        value = array.tolist()
    return _rectangular(what, np.array, _unboxed(value, what, nulls))


def _from_torch(tensor: Any) -> Array:
    """Also of one that records gradients, lies on a GPU, or has a float type that NumPy lacks."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.asarray((tensor.float() if is_narrow else tensor).numpy(force=True))


def _unboxed(item: Any, what: str, nulls: bool, depth: int = 0) -> Any:
    """Nested lists of any objects as nested lists of what NumPy takes for numbers."""
    if type(item) in (float, bool) or (type(item) is int and -(2**63) <= item < 2**63):
        return item
    if isinstance(item, list | tuple) and depth < _MAX_RANK:
        return [_unboxed(part, what, nulls, depth + 1) for part in item]
    if is_null(item):
        if nulls:
            return math.nan
        raise DataError(
            f"{what} has missing values. Fill them in, or hide padding with nk.Masked. An "
            "nk.Input with columns= can fill them for you, with missing=."
        )
    if hasattr(item, "__array__") or hasattr(item, "as_py"):
        return numeric(item, what, nulls=nulls)
    if isinstance(item, Real) or (isinstance(item, Number) and not isinstance(item, Complex)):
        return _rectangular(what, float, item)  # a Decimal is the latter
    found = _TEXT if isinstance(item, str | bytes) else f"a {type(item).__name__}"
    raise DataError(f"{what} must hold real numbers, but holds {found}.")


def _rectangular(what: str, convert: Any, *arguments: Any) -> Array:
    try:
        return convert(*arguments)  # type: ignore[no-any-return]
    except UsageError:  # of a tensor that is being traced
        raise
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise DataError(f"{what} is not a rectangular array of numbers: {error}") from None
