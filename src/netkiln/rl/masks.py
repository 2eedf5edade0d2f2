"""The masks of allowed actions that environments give."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from netkiln.errors import DataError, ShapeError
from netkiln.ir.graph import Array

KEY, METHOD = "action_mask", "action_masks"


def checked_masks(masks: Any, choices: int, count: int) -> Array:
    """A row of bools for each of `count` masks. A compound action's may come in parts."""
    try:
        array = np.array(masks)
    except ValueError:
        try:
            array = np.array([np.concatenate(mask, None) for mask in masks])
        except (TypeError, ValueError):
            array = np.empty(0)
    if array.size != count * choices or array.shape[:1] != (count,):
        raise ShapeError(
            f"An action mask must have {choices} entries, one for each choice, but got "
            f"{reprlib.repr(masks[0] if count == 1 and len(masks) == 1 else masks)}."
        )
    if array.dtype != bool and (array.dtype.kind not in "iuf" or not np.isin(array, (0, 1)).all()):
        raise DataError(
            "An action mask holds 1 or True where an action is allowed, and 0 or False where not, "
            f"but got {reprlib.repr(array.tolist())}."
        )
    return array.astype(bool, copy=False).reshape(count, choices)


def require_choice(masks: Array, counts: list[int]) -> Array:
    """The masks, which must allow something for each part of an action."""
    if not np.logical_or.reduceat(masks, np.cumsum([0, *counts[:-1]]), 1).all():
        raise DataError(
            "An action mask allows no action, though the episode goes on. End the episode there, "
            "or allow an action that does nothing."
        )
    return masks
