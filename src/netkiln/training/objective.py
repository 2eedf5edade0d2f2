"""What a trainer computes from outputs and targets: the loss and the metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from netkiln import losses, metrics
from netkiln.arguments import look_up
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import FLOATS, Array
from netkiln.layers.labels import labelled
from netkiln.layers.node import leaves
from netkiln.losses import Score
from netkiln.tensor.arrays import numeric
from netkiln.tensor.core import Tensor
from netkiln.tensor.step import Argument
from netkiln.tensor.types import BATCH, TensorType

Losses: TypeAlias = str | Score | Mapping[str, str | Score]
Metrics: TypeAlias = Sequence[str | Score] | Mapping[str, Sequence[str | Score]]


class Target:
    """The array that one output is compared with: of the output's shape, or without its C.

    It always enters a step with an axis C, so that (N,) and (N, 1) are one program.
    """

    def __init__(self, name: str, label: str, output: TensorType) -> None:
        if BATCH not in output.axes:
            raise ShapeError(f"The output {name!r} is {output}. To be trained it needs an axis N.")
        self.name, self.label, self.output = name, label, output
        axes = output.axes if "C" in output.axes else (*output.axes, "C")
        variable = frozenset(axis for axis, size in output.sizes.items() if size is None)
        self.argument = Argument(name, axes, variable)
        self._add_channel = (slice(None),) * axes.index("C") + (None,)
        self._rank = len(axes)

    def rows(self, value: Any) -> Array:
        array = value if type(value) is np.ndarray else numeric(value, self.label)
        if array.ndim == self._rank - 1:
            return array[self._add_channel]
        if array.ndim != self._rank:
            raise ShapeError(
                f"{self.label} must have the axes of the output {self.output}, with or without C, "
                f"but has the shape {array.shape}."
            )
        return array

    def converted(self, array: Array) -> Array:
        return array if array.dtype.kind in "biuf" else numeric(array, self.label)

    def tensor(self, target: Tensor, output: Tensor) -> Tensor:
        if target.extents["C"] == 1 and output.extents.get("C") != 1:
            target = target.squeeze("C")
        target = losses.sized_like(output, target)
        both_float = target.dtype in FLOATS and output.dtype in FLOATS
        return target.astype(output.dtype) if both_float else target


class Objective:
    """The sum of one loss for each trained output, and the metrics on those outputs."""

    def __init__(self, output_types: Any, loss: Losses, chosen: Metrics) -> None:
        types = leaves(output_types)
        names = ["output", *(f"output_{index}" for index in range(1, len(types)))]
        names = list(output_types) if isinstance(output_types, Mapping) else names
        positions = {name: index for index, name in enumerate(names)}
        by_output = loss if isinstance(loss, Mapping) else dict.fromkeys(names, loss)
        if not by_output:
            raise UsageError("loss is an empty dict. Give a loss for at least one output.")
        self._positions = sorted(look_up("output", name, positions) for name in by_output)
        self.targets = [
            Target(names[i], f"The target {names[i]!r}" if names[1:] else "The target", types[i])
            for i in self._positions
        ]
        trained = {target.name: index for index, target in enumerate(self.targets)}
        self._losses = [_resolved("loss", by_output[name], losses.NAMED) for name in trained]
        self._metrics: dict[str, tuple[int, Score]] = {}
        per_output = chosen if isinstance(chosen, Mapping) else dict.fromkeys(trained, chosen)
        for output, group in per_output.items():
            for metric in leaves(group or ()):
                function = _resolved("metric", metric, metrics.NAMED | losses.NAMED)
                name = f"{output}_{_name(function)}" if len(trained) > 1 else _name(function)
                if name in ("loss", *self._metrics):
                    raise UsageError(f"Two results are named {name!r}. Rename one's function.")
                self._metrics[name] = look_up("trained output", output, trained), function
        self.names = ["loss", *self._metrics]

    def __call__(self, outputs: Any, targets: Sequence[Tensor]) -> list[Tensor]:
        """A scalar for each of `names`."""
        trained = [leaves(outputs)[position] for position in self._positions]
        pairs = [(y, port.tensor(t, y)) for port, y, t in zip(self.targets, trained, targets)]
        first, *others = (_mean(loss, *pair) for loss, pair in zip(self._losses, pairs))
        scores = [_mean(metric, *pairs[index]) for index, metric in self._metrics.values()]
        return [sum(others, first), *scores]

    def check(self, outputs: Any) -> None:
        """Refuse, before any data has come, an output that its loss could never take."""
        for position, loss in zip(self._positions, self._losses):
            if loss is losses.cross_entropy:
                with labelled("cross_entropy"):
                    losses.check_logits(leaves(outputs)[position])


def _resolved(kind: str, score: str | Score, named: Mapping[str, Score]) -> Score:
    return score if callable(score) else look_up(kind, score, named)


def _name(score: Score) -> str:
    function = getattr(score, "func", score)  # behind a functools.partial
    return str(getattr(function, "__name__", type(function).__name__))


def _mean(score: Score, output: Tensor, target: Tensor) -> Tensor:
    with labelled(_name(score)):
        value = score(output, target)
        if not isinstance(value, Tensor):
            raise UsageError(f"It must return a tensor, but returned {value!r}.")
        return value.mean() if value.axes else value
