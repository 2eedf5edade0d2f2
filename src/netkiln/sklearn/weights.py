"""The weight of each row, from `sample_weight` and `class_weight`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.support.arguments import listing, real_number


def checked_weights(given: Any, count: int) -> Array | None:
    if given is None:
        return None
    if np.isscalar(given):
        given = np.full(count, given)
    weights: Array = check_array(given, ensure_2d=False, dtype="f8", input_name="sample_weight")
    if weights.shape != (count,):
        raise ShapeError(f"sample_weight must have the shape {(count,)}, but has {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise DataError(
            "Sample weights must be from 0 up, and not all zero, but they run from "
            f"{weights.min()} to {weights.max()}."
        )
    return weights


def class_weights(given: Any, labels: Sequence[Any], y: Array, weights: Array | None) -> Array:
    """A weight for each of the labels, whose places y holds."""
    if hasattr(given, "items"):  # also a Series
        given = dict(given.items())
        # A fold may lack a class, so a strange key is a slip only if some class has no weight.
        if (strange := given.keys() - labels) and labels - given.keys():
            raise UsageError(
                f"class_weight has the keys {listing(strange)}, but the classes are "
                f"{listing(labels)}."
            )
        return np.array([real_number("A class weight", given.get(x, 1), 0) for x in labels])
    if isinstance(given, str) and given == "balanced":
        totals = np.bincount(y, weights, len(labels))
        return np.asarray(totals.mean() / np.where(totals > 0, totals, np.inf))
    raise UsageError(f'class_weight is "balanced" or a dict by label, not {given!r}.')
