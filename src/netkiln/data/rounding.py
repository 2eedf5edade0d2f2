"""Data whose differences a model needs, but float32 would lose."""

from __future__ import annotations

from enum import Flag, auto
from typing import Any

import numpy as np

from netkiln.errors import DataError
from netkiln.ir.graph import Array

EXACT_UP_TO = 2**24
"""Beyond it, float32 no longer holds every whole number."""
LARGE = 1024
"""Up to here, float32 is off by 3e-5 at most."""
LEAST_STEPS = 16
"""A spread of fewer rounding errors than this counts as erased."""


class Cancelling(Flag):
    """What a model subtracts from an input in float32."""

    NOTHING = 0
    A_CENTER = auto()
    """A mean, a weight, or other values of the same input."""
    ANOTHER_INPUT = auto()
    A_STATISTIC = auto()
    """State such as a running mean, which has no room for more digits of the data."""

    @property
    def takes_digits(self) -> bool:
        """Whether the model computes the right differences from an input in float64."""
        return bool(self) and Cancelling.A_STATISTIC not in self


def has_large_values(values: Array, limit: float = LARGE) -> bool:
    """Whether any is beyond the limit, in a dtype with more digits than float32."""
    if values.itemsize < (8 if values.dtype.kind == "f" else 4) or not values.size:
        return False
    if values.dtype.kind == "f" and values.size < 4096 and np.vdot(values, values) <= limit**2:
        return False  # one call in place of two
    return bool(np.fmax.reduce(values, None) > limit or np.fmin.reduce(values, None) < -limit)


def check_rounding(values: Array, valid: Any, cancelling: Cancelling, what: str) -> None:
    """Refuse a batch whose large values lie too close together for float32.

    Such values are in every example, so a look at two spares all other data the rest.
    """
    if values.itemsize < 4:
        return
    first = values[0] if values.dtype.kind == "f" else values[0].astype("float64")
    if (square := np.vdot(first, first)) < LARGE**2:
        return
    with np.errstate(all="ignore"):
        if square < EXACT_UP_TO**2:
            gaps = abs(first - values[-1])
            if not np.any((gaps > 0) & (gaps < abs(first) * (LEAST_STEPS / EXACT_UP_TO))):
                return
        exact = values.astype("float64")
        counted = valid & np.isfinite(exact)
        is_large = counted & (abs(exact) > LARGE)
        errors = np.where(is_large, abs(exact - exact.astype("float32")), 0)
        if Cancelling.ANOTHER_INPUT in cancelling:  # which may be as close as any
            is_lost = bool(errors.any())
        else:
            is_lost = any(_is_erased(exact, counted, errors, axis) for axis in range(exact.ndim))
    if is_lost:
        raise DataError(
            f"{what} holds values such as {values.flat[errors.argmax()]}, of which the model takes "
            f"differences, but float32 rounds them by up to {errors.max():g}. Declare "
            'nk.Input(dtype="float64"), or put nk.Standardize.from_data(x) first. If those digits '
            "do not matter, convert the data to float32."
        )


def _is_erased(exact: Array, counted: Array, errors: Array, axis: int) -> bool:
    """Whether a column's spread is lost or, along a later axis, that within most examples."""
    highs = exact.max(axis, where=counted, initial=-np.inf)
    spread = highs - exact.min(axis, where=counted, initial=np.inf)
    is_real = spread > abs(highs) * 2.0**-44  # and not the noise of float64 itself
    is_lost = is_real & (spread < LEAST_STEPS * errors.max(axis))
    return bool(np.any(is_lost.mean(0) > 0.5 if axis else is_lost))
