"""Refusing to train through a normalization that leaves nothing of its input."""

from __future__ import annotations

from collections.abc import Iterable

from netkiln import ops
from netkiln.errors import ShapeError
from netkiln.module.layer import Scope
from netkiln.tensor.core import Tensor


def refuse_one_value(scope: Scope, x: Tensor, axes: Iterable[str], way_out: str) -> None:
    """It is a check of the training step, so such a model can still be built, opened and run."""
    if all(x.extents.get(axis) == 1 for axis in axes) and scope.training:
        message = f"It normalizes over one value, so nothing can be learned through it. {way_out}"
        ops.check(ops.constant(False), message, ShapeError)
