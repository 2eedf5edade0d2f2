"""Preprocessors that change values: scaling, standardizing, clipping and encoding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import numpy as np

from netkiln import ops
from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, axis_names
from netkiln.data.frames import Names, are_places, at_places, column_names, labels, mixed_columns
from netkiln.data.padding import Padded, as_padded, is_list
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.layers.common import AxisName, as_float, refuse_one_value
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.support.arguments import (
    Count,
    Finite,
    Rule,
    listing,
    real_number,
)
from netkiln.tensor.core import Tensor

LARGE_OFFSET = 2**10
"""In units of the result. Beyond it, float32 would keep fewer than four digits of that."""
MAX_SHOWN = 8
VALUES_AT_A_TIME = 2**20


@dataclass(frozen=True)
class Rescale(Preprocessor):
    """x * scale + offset, as floats."""

    scale: Finite
    offset: Finite = 0.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if has_large_offset(self):
            return (x.astype("float64") * self.scale + self.offset).astype(scope.dtype)
        return as_float(scope, x) * self.scale + self.offset


@dataclass(frozen=True)
class Clip(Preprocessor):
    """x held between `low` and `high`, as floats. None is no bound."""

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        low = float("-inf") if self.low is None else real_number("low of Clip", self.low)
        if self.high is not None:
            real_number("high of Clip", self.high, low)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.clip(as_float(scope, x), self.low, self.high)


@dataclass(frozen=True)
class OneHot(Preprocessor):
    """Each whole number from 0 to size - 1 as a vector along `axis`. Any other is an error.

    The axis comes last, or takes the place of one of that name and of size 1.
    """

    size: Count
    axis: AxisName = "C"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self.axis not in x.axes:
            return ops.one_hot(x, self.size, self.axis, scope.dtype)
        vectors = ops.one_hot(x.squeeze(self.axis), self.size, self.axis, scope.dtype)
        return vectors.transpose(*x.axes)


@dataclass(frozen=True)
class L2Normalize(Preprocessor):
    """x / max(|x|, eps), with the Euclidean length |x| taken over `axes`."""

    axes: str = "C"
    eps: Annotated[float, Rule(real_number, least=1e-18)] = 1e-12  # its square is a float32

    def __post_init__(self) -> None:
        super().__post_init__()
        if not axis_names(self.axes):
            raise UsageError('axes of L2Normalize must name an axis, such as "C".')

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        refuse_one_value(scope, x, axis_names(self.axes), "Leave the layer out.")
        # The bound goes under the root, whose slope at zero is infinite.
        return x / ops.sqrt(ops.clip((x * x).sum(*axis_names(self.axes)), self.eps**2))


@dataclass(frozen=True)
class Sort(Preprocessor):
    """The values along `axis` in rising order. After predicted quantiles, none can cross."""

    axis: AxisName = "C"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.sort(as_float(scope, x), self.axis)


@dataclass(frozen=True)
class StopGradient(Preprocessor):
    """x itself, but no gradient flows back through it."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.stop_gradient(x)


@dataclass(frozen=True)
class Lambda(Preprocessor):
    """A function on tensors as a layer: `Lambda(lambda a, b: abs(a - b))`."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.function, Layer):
            raise UsageError(f"{self.function} is a layer already. Use it without Lambda.")
        if not callable(self.function):
            raise UsageError(f"Lambda takes a function on tensors, but got {self.function!r}.")

    def __repr__(self) -> str:
        function = getattr(self.function, "__name__", repr(self.function))
        return f"Lambda({function}, name={self.name!r})" if self.name else f"Lambda({function})"

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@dataclass(frozen=True)
class Standardize(Preprocessor):
    """(x - mean) / std, with fixed statistics. `from_data` measures them.

    Args:
        mean, std, axes: Each statistic is a number, or an array with the axes `axes`.
        columns: Names that decide which column gets which. None takes those of a Series or frame.
        fill: Whether NaN stands for the mean, and so gives 0.
    """

    mean: Any
    std: Any
    axes: str = "C"
    columns: Any = field(default=None, kw_only=True)
    fill: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        names = tuple(self.columns) if self.columns is not None else _named(self.mean)
        names = names or _named(self.std)
        object.__setattr__(self, "columns", names or None)
        for setting in ("mean", "std"):
            what = f"{setting} of Standardize"
            array = clean(_by_name(getattr(self, setting), names, what), what, "float64")
            array = array[0] if names and array.shape == (1, len(names)) else array
            if names and array.ndim and array.shape != (len(set(names)),):
                raise ShapeError(
                    f"{what} has the shape {array.shape}, for the columns {listing(names)}. Name "
                    "each column once."
                )
            if array.ndim not in (0, len(axis_names(self.axes))) or not array.size:
                raise ShapeError(
                    f"{what} must be a number or have the axes ({self.axes}), but has the shape "
                    f"{array.shape}. Name its axes with axes=."
                )
            if not np.isfinite(array).all() or (setting == "std" and array.min() <= 0):
                raise UsageError(f"{what} must be finite, and a std above 0, but is {array}.")
            object.__setattr__(self, setting, array.tolist())
        super().__post_init__()

    @classmethod
    def from_data(
        cls, x: Any, layout: str = "N C", *, axes: str = "C", name: str | None = None
    ) -> Self:
        """The layer that gives x a mean of 0 and a deviation of 1. A constant is only centred.

        Args:
            x, layout: An array, `nk.Masked` or list of sequences, and the names of its axes.
            axes, name: The axes along which each place has its own statistics; the layer's name.
        """
        names, kept = axis_names(layout), axis_names(axes)
        if names[:1] != (BATCH,) or not set(kept) <= set(names[1:]):
            raise UsageError(
                f"The layout {layout!r} must start with N, and go on to hold {axes!r}."
            )
        what, first = "The data of Standardize", next(iter(x)) if is_list(x) else x
        columns = _named(first) if column_names(first) is not None and kept == names[-1:] else ()
        if columns and first is not x:
            x = [_by_name(example, columns, what) for example in x]
        data = as_padded(x, names, set(names) - set(kept), what)
        if data.values.ndim != len(names):
            raise ShapeError(
                f"The data of Standardize has the shape {data.values.shape}, which does not fit "
                f'the layout {layout!r}. Name each of its axes, as in layout="N H W C".'
            )
        for values in [numeric(part, what) for _, part in mixed_columns(x)] or [data.values]:
            _check_digits(values, data.valid() if values is data.values else True)
        columns = columns if len(columns) == data.values.shape[-1] else ()
        return cls(*_statistics(data, kept), axes, name=name, columns=columns or None)

    def __repr__(self) -> str:
        if max(np.size(self.mean), np.size(self.std)) <= MAX_SHOWN:
            return super().__repr__()
        name = f", name={self.name!r}" if self.name else ""
        return f"Standardize(..., ..., axes={self.axes!r}{name})"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        is_wide = has_large_offset(self)
        x = x.astype("float64") if is_wide else as_float(scope, x)
        y = (x - self._along(x, self.mean)) / self._along(x, self.std)
        y = ops.where(~ops.isnan(y), y, 0) if self.fill else y
        return y.astype(scope.dtype) if is_wide else y

    def _along(self, x: Tensor, statistic: Any) -> Tensor:
        axes = axis_names(self.axes) if isinstance(statistic, tuple) else ()
        for axis in axes:
            x.index(axis)
        return ops.constant(statistic, axes, x.dtype)


def has_large_offset(layer: Rescale | Standardize) -> bool:
    """Whether the layer's shift would cancel most digits of a float32 input."""
    if isinstance(layer, Rescale):
        return abs(layer.offset) > LARGE_OFFSET
    return bool((np.abs(layer.mean) / LARGE_OFFSET > layer.std).any())


def reordered(layer: Standardize, columns: Names) -> Standardize:
    """The layer for the same columns in another order."""
    places = {name: place for place, name in enumerate(layer.columns)}
    mean, std = (
        [x[places[name]] for name in columns] if isinstance(x, tuple) else x
        for x in (layer.mean, layer.std)
    )
    return replace(layer, mean=mean, std=std, columns=columns)


def _named(value: Any) -> Names:
    names = labels(value)
    return () if are_places(names) else names


def _by_name(value: Any, names: Names, what: str) -> Any:
    found = _named(value)
    if not names or not found or found == names:
        return value
    if set(found) != set(names):
        raise UsageError(f"{what} has the columns {listing(found)}, not {listing(names)}.")
    return at_places(value, list(map(found.index, names)))


def _check_digits(values: Array, valid: Any) -> None:
    """From 2^53 up, even float64 rounds whole numbers."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return
    limits = np.iinfo(values.dtype)
    highs = values.max(0, where=valid, initial=limits.min)
    lows = values.min(0, where=valid, initial=limits.max)
    size = np.abs(highs, dtype="float64")
    if ((size > 2**53) & (highs > lows) & (highs - lows.astype("float64") < size / 2**40)).any():
        raise DataError(
            "The data of Standardize has whole numbers above 2^53 that differ by less than float64 "
            "can tell. Subtract their least from them first."
        )


def _statistics(data: Padded, kept: tuple[str, ...]) -> tuple[Array, Array]:
    """In float64 and in two passes, a few rows at a time, so the data is never copied whole."""
    if not data.values.size:
        raise ShapeError(f"The data of Standardize is empty: its shape is {data.values.shape}.")
    order = [data.axes.index(axis) for axis in (*(a for a in data.axes if a not in kept), *kept)]
    over = tuple(range(len(order) - len(kept)))
    values = data.values.transpose(order)
    valid = np.broadcast_to(data.valid(), data.values.shape).transpose(order)
    step = max(VALUES_AT_A_TIME // values[0].size, 1)
    count = valid.sum(over)
    with np.errstate(all="ignore"):
        rough = values.sum(over, "float64", where=valid) / count
        rests, squares = np.zeros((2, *np.shape(rough)))
        for start in range(0, len(values), step):
            rest, counted = values[start : start + step] - rough, valid[start : start + step]
            rests = rests + rest.sum(over, where=counted)
            squares = squares + np.square(rest).sum(over, where=counted)
        error = rests / count  # a long sum of large values is rounded
        mean, std = rough + error, np.sqrt(np.maximum(squares / count - error**2, 0))
    if not np.isfinite(std).all():
        raise DataError(
            "The data of Standardize holds NaN or infinity, or a feature without any valid value. "
            "Fill those in, or hide them with nk.Masked."
        )
    is_rounding = std <= 4 * np.finfo("float64").eps * np.abs(mean)
    return mean, np.where(is_rounding, 1.0, std)
