"""Constant arrays as plain values, so that they are part of a layer and are saved with it.

An array of objects holds sizes. A symbolic one is written as a sum of (factor, atoms...), where an
atom is the name of a variable axis, or ("quotient" or "maximum", size, size).
"""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln.errors import FormatError
from netkiln.ir.dtypes import dtype_name
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Atom, Formula, Size, maximum, product, symbols_of, total

SIZES = "sizes"
MOST_SPELLED_OUT = 16


def encode(array: Array) -> tuple[str, tuple[int, ...], Any]:
    """The dtype, the shape and the values."""
    if array.dtype == object:
        return SIZES, array.shape, tuple(map(_written, array.flat))
    if array.size <= MOST_SPELLED_OUT:
        return array.dtype.name, array.shape, tuple(array.ravel().tolist())
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return array.dtype.name, array.shape, base64.b64encode(data).decode()


def decode(dtype: str, shape: tuple[int, ...], values: Any, sizes: Mapping[str, Size]) -> Array:
    try:
        if dtype == SIZES:
            return settled(np.array([_read(x, sizes) for x in values], object).reshape(shape))
        if isinstance(values, str):
            values = np.frombuffer(base64.b64decode(values), np.dtype(dtype).newbyteorder("<"))
        return np.asarray(values, dtype_name(dtype)).reshape(shape)
    except (TypeError, ValueError, LookupError, ArithmeticError):
        raise FormatError(
            f"{reprlib.repr(values)} is no constant of {dtype}{list(shape)}."
        ) from None


def settled(array: Any) -> Array:
    """An array of objects only if it holds a symbolic size."""
    found = np.asarray(array)
    if found.dtype != object:
        return found
    if symbols_in(found):
        sizes = [x if isinstance(x, Formula) else int(x) for x in found.flat]
        return np.array(sizes, object).reshape(found.shape)
    return found.astype("int64")


def symbols_in(array: Array) -> frozenset[str]:
    return symbols_of(*array.flat) if array.dtype == object else frozenset()


def _written(size: Size) -> Any:
    if not isinstance(size, Formula):
        return int(size)
    return tuple((factor, *map(_atom, atoms)) for atoms, factor in size.terms.items())


def _atom(atom: Atom) -> Any:
    return str(atom) if atom.kind == "symbol" else (atom.kind, *map(_written, atom.operands))


def _read(written: Any, sizes: Mapping[str, Size]) -> Size:
    def value(atom: Any) -> Size:
        if isinstance(atom, str):
            return sizes[atom]
        a, b = (_read(operand, sizes) for operand in atom[1:])
        return a // b if atom[0] == "quotient" else maximum(a, b)

    if isinstance(written, int):
        return written
    return total(factor * product(map(value, atoms)) for factor, *atoms in written)
