"""Centring and scaling by fixed statistics, and taking those from data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.layers.base import Preprocessor, Scope
from netkiln.layers.shaping import as_float
from netkiln.tensor.arrays import clean
from netkiln.tensor.core import Tensor
from netkiln.tensor.padded import Padded, as_padded
from netkiln.tensor.types import BATCH, axis_names

MAX_SHOWN = 8
VALUES_AT_A_TIME = 2**20


@dataclass(frozen=True)
class Standardize(Preprocessor):
    """(x - mean) / std. Each statistic is a number, or an array with the axes `axes`."""

    mean: Any
    std: Any
    axes: str = "C"

    def __post_init__(self) -> None:
        for setting in ("mean", "std"):
            what = f"{setting} of Standardize"
            array = clean(getattr(self, setting), what, "float64")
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
        data = as_padded(x, names, set(names) - set(kept), "The data of Standardize")
        if data.values.ndim != len(names):
            raise ShapeError(
                f"The data of Standardize has the shape {data.values.shape}, which does not fit "
                f'the layout {layout!r}. Name each of its axes, as in layout="N H W C".'
            )
        return cls(*_statistics(data, kept), axes, name=name)

    def __repr__(self) -> str:
        if max(np.size(self.mean), np.size(self.std)) <= MAX_SHOWN:
            return super().__repr__()
        name = f", name={self.name!r}" if self.name else ""
        return f"Standardize(..., ..., axes={self.axes!r}{name})"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        return (x - self._along(x, self.mean)) / self._along(x, self.std)

    def _along(self, x: Tensor, statistic: Any) -> Tensor:
        axes = axis_names(self.axes) if isinstance(statistic, tuple) else ()
        for axis in axes:
            x.index(axis)
        return ops.constant(statistic, axes, x.dtype)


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
        mean = values.sum(over, "float64", where=valid) / count
        squares = sum(
            np.square(values[start : start + step] - mean, dtype="float64").sum(
                over, where=valid[start : start + step]
            )
            for start in range(0, len(values), step)
        )
        std = np.sqrt(squares / count)
    if not np.isfinite(std).all():
        raise DataError(
            "The data of Standardize holds NaN or infinity, or a feature without any valid value. "
            "Fill those in, or hide them with nk.Masked."
        )
    is_rounding = std <= count * np.finfo("float64").eps * np.abs(mean)
    return mean, np.where(is_rounding, 1.0, std)
