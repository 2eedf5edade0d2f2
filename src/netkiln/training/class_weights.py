"""Weighing each position of a loss by its class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from netkiln import ops
from netkiln.data.ports import TargetPort
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.losses.targets import class_labels, covers_classes, distribution, elementwise_target
from netkiln.metrics.base import Comparison, ratio
from netkiln.ops.labels import labelled
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor, floating

ClassWeight: TypeAlias = "str | Sequence[float] | Array | Mapping[Any, float | ClassWeight]"
CLASS = "Class"


def membership(batch: Comparison) -> Tensor:
    """How far each position belongs to each class. A yes-or-no output has the classes 0 and 1."""
    output, target = floating(batch.output), batch.target
    with labelled("class_weight"):
        if batch.is_binary:
            y = elementwise_target(output, target)
            ops.check(abs(y) <= 1, "One score has the classes 0 and 1, but got {value}.", value=y)
            y = ops.relu(y.squeeze("C") if y.extents.get("C") == 1 else y)
            return ops.where(ops.arange(CLASS, 2) == 1, y, 1 - y)
        if covers_classes(output, target):
            return distribution(output, target).rename(C=CLASS)
        classes = ops.arange(CLASS, output.size("C"))
        return (class_labels(output, target) == classes).astype(output.dtype)


def weighted_by_class(batch: Comparison, table: Tensor) -> Comparison:
    shares = membership(batch)
    weight = (shares * table.astype(shares.dtype)).sum(CLASS)
    return batch._replace(weight=weight if batch.weight is None else weight * batch.weight)


def tables(
    given: ClassWeight | None,
    targets: Sequence[TargetPort],
    classes: Sequence[int],
    count: Callable[[int], Array],
) -> dict[int, Array]:
    """A weight for each class, by the number of the target. `count` finds the classes' sizes."""
    numbers = {target.name: index for index, target in enumerate(targets)}
    if isinstance(given, Mapping) and _is_by_output(given, len(targets)):
        chosen = {look_up("trained output", name, numbers): x for name, x in given.items()}
    elif given is not None and len(targets) > 1:
        raise UsageError("With several trained outputs, class_weight is a dict by output name.")
    else:
        chosen = {} if given is None else {0: given}
    return {
        index: _balanced(count(index))
        if isinstance(weights, str) and look_up("class_weight", weights, {"balanced": True})
        else _table(weights, classes[index])
        for index, weights in sorted(chosen.items())
    }


def _is_by_output(given: Mapping[Any, Any], outputs: int) -> bool:
    is_by_label = outputs == 1 and all(isinstance(x, Real) for x in given.values())
    return bool(given) and all(isinstance(key, str) for key in given) and not is_by_label


def _balanced(counts: Array) -> Array:
    """Every class that occurs gets the same total weight, and an example the mean weight 1."""
    return np.asarray(ratio(counts.sum() * (counts > 0), np.count_nonzero(counts) * counts))


def _table(weights: Any, classes: int) -> Array:
    if hasattr(weights, "items"):  # a pandas Series too goes by its keys, which may be in any order
        weights = dict(weights.items())
        for key in weights:
            if key not in range(classes):
                raise UsageError(
                    f"class_weight has the key {key!r}, but the classes are 0..{classes - 1}."
                )
        weights = [weights.get(number, 1) for number in range(classes)]
    if np.shape(weights) != (classes,):
        raise UsageError(
            f'class_weight is "balanced", a dict by class number, or {classes} numbers, but got '
            f"{weights!r}."
        )
    return np.array([real_number("A class weight", x, 0) for x in np.asarray(weights).tolist()])
