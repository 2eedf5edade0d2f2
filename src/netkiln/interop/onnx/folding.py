"""Working out at import what does not depend on the data: constants, and arithmetic on sizes.

Sizes may be symbolic, in arrays of objects. A rule gives None where it cannot decide.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.config import settings
from netkiln.errors import FormatError
from netkiln.interop.onnx.operators import OPERATORS, NodeInfo
from netkiln.interop.onnx.positional import settled, shape_of, symbols_in
from netkiln.interop.onnx.source import dtype_of
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Shape, Size, product
from netkiln.jit.step import Compiled
from netkiln.serialization.kinds import checked
from netkiln.tensor.rows import larger, smaller
from netkiln.tensor.trace import tracing

LARGEST_GROWTH = 2**16
"""A constant that grows by more values than this stays a layer, and takes no memory in a file."""


def of_shape(kind: str, shape: Shape, attributes: Mapping[str, Any]) -> Array:
    """The result of Shape or Size."""
    bounds = (checked(f"Its {key}", attributes.get(key), int | None) for key in ("start", "end"))
    sizes = list(shape[slice(*bounds)])
    return settled(np.array(sizes if kind == "Shape" else product(shape), object))


def constant(attributes: Mapping[str, Any]) -> Any:
    if len(attributes) != 1:
        raise FormatError(f"It has {len(attributes)} values, where one belongs.")
    ((key, value),) = attributes.items()
    dtypes = {"value_float": "float32", "value_int": "int64"}
    if key.rstrip("s") not in dtypes:
        return value
    return np.array(checked("Its value", value, float | Sequence[float]), dtypes[key.rstrip("s")])


def fold(
    kind: str,
    operands: Sequence[Array | None],
    attributes: Mapping[str, Any],
    context: NodeInfo,
    stored: int,
) -> list[Array] | None:
    """The outputs of a node whose inputs are all known, or None if it has to stay a layer.

    No chain of nodes makes a constant much larger than the `stored` values of the whole file.
    """
    arrays, operator = [x for x in operands if x is not None], OPERATORS[kind]
    is_symbolic = any(map(symbols_in, arrays))
    shapes = [x for at, x in enumerate(operands) if at in operator.static and x is not None]
    on_sizes = all(x.dtype.kind in "iOb" and x.ndim <= 1 and x.size <= 64 for x in arrays)
    size = sum(x.size for x in arrays)
    is_view = kind in _VIEWS and size <= stored + LARGEST_GROWTH
    if kind in _RULES and (on_sizes or is_view) and not any(map(symbols_in, shapes)):
        # Where NumPy refuses, the operator tells what is wrong.
        with suppress(ValueError, IndexError, OverflowError):
            if (found := _RULES[kind](*operands, **attributes)) is not None:
                return [settled(found)]
    if is_symbolic or kind == "Dropout":
        return None
    with tracing():
        count = sum(product(shape_of(y)) for y in operator(operands, attributes, context))
    if not isinstance(count, int) or count > min(size, stored) + LARGEST_GROWTH:
        return None
    with settings(engine="numpy"):
        results = Compiled(lambda: operator(operands, attributes, context), [], seed=0).run(())
    return list(map(np.asarray, results))


def _each(function: Callable[[Any, Any], Any], dtype: Any = None) -> Callable[..., Any]:
    """A rule from a function of two sizes."""

    def rule(*operands: Array) -> Any:
        found = np.asarray(functools.reduce(np.frompyfunc(function, 2, 1), operands), object)
        if any(x is None for x in found.flat):
            return None
        return found if symbols_in(found) else found.astype(dtype or _integers(operands))

    return rule


def _integers(operands: Sequence[Array]) -> Any:
    return "int64" if operands[0].dtype == object else operands[0].dtype


def _less(a: Size, b: Size) -> bool | None:
    return True if larger(b - a, 1) == b - a else False if larger(a - b, 0) == a - b else None


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _quotient(a: Size, b: Size) -> Size | None:
    """ONNX rounds toward zero. A symbolic divisor is a size, and positive unless it never is."""
    if b == 0 or _less(b, 0):
        return None
    if a // b * b == a:
        return a // b
    return (a + (b - 1) * smaller(larger(-a, 0), 1)) // b


def _mod(a: Array, b: Array, fmod: int = 0) -> Any:
    return None if fmod else _each(lambda x, y: None if _less(y, 1) else x % y)(a, b)


def _cast(x: Array, to: int, **unused: Any) -> Array | None:
    if x.dtype != object:
        return x.astype(dtype_of(to))
    return x if dtype_of(to) in ("int32", "int64") else None


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    return x[int(starts[0]) : int(ends[0]) : 1 if steps is None else int(steps[0])]


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist()) or None


def _product(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    if noop_with_empty_axes or x.dtype not in (object, "int64"):
        return None
    return np.full([1] * (keepdims and x.ndim), product(x.ravel().tolist()), object)


def _filled(shape: Array, value: tuple[str, Any] = ("float32", 0)) -> Array | None:
    is_small = math.prod(shape.tolist()) <= LARGEST_GROWTH
    return np.full(shape.tolist(), value[1], value[0]) if is_small else None


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    sizes = shape.tolist()
    return x.reshape([x.shape[at] if n == 0 and not allowzero else n for at, n in enumerate(sizes)])


_VIEWS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: x.squeeze(_axes(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
}
_RULES: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    "Add": _each(lambda a, b: a + b),
    "Sub": _each(lambda a, b: a - b),
    "Mul": _each(lambda a, b: a * b),
    "Div": _each(_quotient),
    "Mod": _mod,
    "Neg": lambda x: -x,
    "Max": _each(larger),
    "Min": _each(smaller),
    "Equal": _each(_equal, bool),
    "Less": _each(_less, bool),
    "Greater": _each(lambda a, b: _less(b, a), bool),
    "LessOrEqual": _each(lambda a, b: _less(a, b + 1), bool),
    "GreaterOrEqual": _each(lambda a, b: _less(b, a + 1), bool),
    "Where": np.where,
    "Cast": _cast,
    "ConstantOfShape": _filled,
    "Gather": lambda x, at, axis=0: None if symbols_in(at) else np.take(x, at, axis),
    "Slice": _slice,
    "ReduceProd": _product,
}
