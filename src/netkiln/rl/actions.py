"""Between an action as agents hold it and the action that an environment takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from netkiln.errors import DataError, ShapeError
from netkiln.ir.graph import Array
from netkiln.rl.layers import BestAction
from netkiln.rl.spaces import as_array


class Actions:
    """Agents hold an action as a row: choices from 0, or floats whose bounds are -1 and 1."""

    def __init__(self, best: BestAction) -> None:
        self.best, self.size, self.is_discrete = best, len(best.low), best.is_discrete
        self.dtype = "int64" if self.is_discrete else "float32"
        self.choices = sum(best.counts) if self.is_discrete else 0
        self._low, self._high = np.array(best.low, best.dtype), np.array(best.high, best.dtype)
        self._middle, self._radius = best.scale
        self._shape = (-1, *best.shape)
        self._is_index = self.is_discrete and not best.shape and not best.low[0]

    def in_space(self, rows: Array) -> Array:
        """The actions as the environment takes them, with the shape and dtype of its space."""
        if self._is_index:
            rows = rows.ravel()
        elif self.is_discrete:
            rows = (rows + self._middle).reshape(self._shape)
        else:
            rows = np.maximum(rows * self._radius + self._middle, self._low)
            rows = np.minimum(rows, self._high).reshape(self._shape)
        return rows.astype(self._low.dtype, copy=False)

    def one_by_one(self, rows: Array) -> Any:
        """The same for separate environments, which check a Python int fastest."""
        return rows.ravel().tolist() if self._is_index else self.in_space(rows)

    def as_rows(self, actions: Any, count: int) -> Array:
        """The inverse of `in_space`, for so many recorded actions."""
        given = as_array(actions)
        if given.dtype.kind not in "biuf" or given.shape[:1] != (count,):
            raise ShapeError(
                f"There must be {count} actions of real numbers, one for each observation, but "
                f"they are {given.dtype} of shape {given.shape}."
            )
        if given.size != count * self.size:
            raise ShapeError(
                f"An action must have the shape {self.best.shape} of its space, but has "
                f"{given.shape[1:]}."
            )
        given = given.reshape(count, self.size)
        with np.errstate(invalid="ignore"):
            scaled = (given - self._middle) / np.where(self._radius, self._radius, 1)
            rows: Array = scaled.astype(self.dtype)
            back = self.in_space(rows).reshape(given.shape)
            slack = 0 if self.is_discrete else 1e-5 * (self._radius + abs(given))
            fits = (abs(back - given.astype("float64")) <= slack) & (back >= self._low)
        if not (fits := fits & (back <= self._high)).all():
            row = int(np.argmin(fits.all(1)))
            raise DataError(
                f"The action {given[row]} in row {row} lies outside its space, from {self._low} to "
                f"{self._high}. Give the actions as the environment took them."
            )
        return rows
