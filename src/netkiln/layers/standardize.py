"""Centring and scaling by fixed statistics, and taking those from data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, axis_names
from netkiln.data.frames import Names, are_places, at_places, column_names, labels, mixed_columns
from netkiln.data.padding import Padded, as_padded, is_list
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.layers.shaping import as_float
from netkiln.layers.values import LARGE_OFFSET, Rescale
from netkiln.module.layer import Preprocessor, Scope
from netkiln.support.arguments import listing
from netkiln.tensor.core import Tensor

MAX_SHOWN = 8
VALUES_AT_A_TIME = 2**20


@dataclass(frozen=True)
class Standardize(Preprocessor):
    """(x - mean) / std. Each statistic is a number, or an array with the axes `axes`.

    Statistics from a frame, or given as a Series, keep the names of their `columns`. These then
    decide which column gets which.
    """

    mean: Any
    std: Any
    axes: str = "C"
    columns: Any = field(default=None, kw_only=True)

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
    ) -> Standardize:
        """The layer that gives x a mean of 0 and a deviation of 1 at each place along `axes`.

        x has the axes `layout`, and may be `nk.Masked` or a list of sequences. A feature that never
        changes is only centred.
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

    @property
    def _has_large_offset(self) -> bool:
        return bool((np.abs(self.mean) / LARGE_OFFSET > self.std).any())

    def _in_order(self, names: Names) -> Standardize:
        """The layer for the same columns in another order."""
        places = {name: place for place, name in enumerate(self.columns)}
        mean, std = (
            [x[places[name]] for name in names] if isinstance(x, tuple) else x
            for x in (self.mean, self.std)
        )
        return replace(self, mean=mean, std=std, columns=names)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        is_wide = self._has_large_offset
        x = x.astype("float64") if is_wide else as_float(scope, x)
        y = (x - self._along(x, self.mean)) / self._along(x, self.std)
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
