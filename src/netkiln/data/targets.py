"""The arrays that go with an output: its target, and the weights of its examples."""

from __future__ import annotations

from typing import Any

import numpy as np

from netkiln.data.arrays import clean, numeric
from netkiln.data.axes import BATCH, TensorType
from netkiln.data.padding import Argument, Masked, Padded, Ragged, Role, as_padded, is_list
from netkiln.errors import ShapeError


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
        self.positions = tuple(axis for axis in axes if axis != "C")
        self._add_channel = (slice(None),) * axes.index("C") + (None,)
        self._rank = len(axes)

    def rows(self, value: Any) -> Any:
        """An array, or a `Padded` if the value has a mask."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
            if isinstance(value, Masked):
                batch = as_padded(value, self._axes_of(value), self.argument.variable, self.label)
                return self._with_channel(batch)
            if is_ragged(value, self.argument):
                return self.listed(self.sequences(value)[:])
            value = numeric(value, self.label)
        if value.ndim == self._rank - 1:
            return value[self._add_channel]
        if value.ndim != self._rank:
            raise self._misfit(value.shape)
        return value

    def sequences(self, value: Any) -> Ragged:
        return Ragged(value, self._axes_of(value), self.argument.variable, self.label)

    def listed(self, batch: Padded) -> Padded:
        return self._with_channel(_as_list(batch))

    def converted(self, rows: Any) -> Any:
        return rows

    def _axes_of(self, value: Any) -> tuple[str, ...]:
        is_flat = rank_of(value, self.label) == self._rank - 1
        return self.positions if is_flat else self.argument.axes

    def _with_channel(self, batch: Padded) -> Padded:
        if batch.values.ndim != len(batch.axes):
            raise self._misfit(batch.values.shape)
        values = batch.values if "C" in batch.axes else batch.values[self._add_channel]
        return Padded(values, self.argument.axes, batch.masks)

    def _misfit(self, shape: tuple[int, ...]) -> ShapeError:
        way_out = " For one target a sequence, add nk.LastStep() or a global pool to the model."
        return ShapeError(
            f"{self.label} must have the axes of the output {self.output}, with or without C, "
            f"but has the shape {shape}." + way_out * ("T" in self.positions[len(shape) :])
        )


class SampleWeight:
    """Weights along the first `rank` axes of an output, C aside: (N,), or (N, T) for each step."""

    def __init__(self, target: Target, rank: int) -> None:
        self.name = self.label = "sample_weight"
        self._is_column = rank == 2 and len(target.positions) == 1
        rank -= self._is_column
        if not 1 <= rank <= len(target.positions):
            raise ShapeError(
                f"sample_weight needs a weight for each example of the output {target.output}, or "
                f"for each position ({', '.join(target.positions)}), but it has {rank} axes."
            )
        self.argument = Argument(self.name, target.positions[:rank], target.argument.variable)

    def rows(self, value: Any) -> Any:
        if isinstance(value, Masked):
            return self.argument.padded(value)
        if is_ragged(value, self.argument):
            return self.listed(self.sequences(value)[:])
        weights = numeric(value, self.label)
        if self._is_column and weights.shape[1] != 1:
            raise ShapeError(
                f"sample_weight needs one weight for each example, but has the shape "
                f"{weights.shape}."
            )
        return weights[:, 0] if self._is_column else weights

    def sequences(self, value: Any) -> Ragged:
        return Ragged(value, self.argument.axes, self.argument.variable, self.label)

    def listed(self, batch: Padded) -> Padded:
        return _as_list(batch)

    def converted(self, rows: Any) -> Any:
        return rows if isinstance(rows, Padded) else clean(rows, self.label, "float64")


def _as_list(batch: Padded) -> Padded:
    masks = {layout._replace(role=Role.LIST): valid for layout, valid in batch.masks.items()}
    return Padded(batch.values, batch.axes, masks)


def is_ragged(value: Any, argument: Argument) -> bool:
    """Whether this is a list of examples whose lengths may differ."""
    return has_steps(argument) and is_list(value)


def has_steps(argument: Argument) -> bool:
    return any(axis in argument.variable for axis in argument.axes[1:])


def rank_of(value: Any, label: str) -> int:
    if isinstance(value, Masked):
        return int(value.values.ndim)
    if is_list(value):
        examples = (numeric(example, label) for example in value)
        return 1 + next((x.ndim for x in examples if x.shape != (0,)), 1)
    return numeric(value, label).ndim
