"""Layers that drop, add or reverse the time axis."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError, UsageError
from netkiln.module.layer import Layer, Scope
from netkiln.ops.masks import mark_padding
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import eliminated


@dataclass(frozen=True)
class LastStep(Layer):
    """The last valid step of each sequence, without the axis T."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return step_at(x, -1)


@dataclass(frozen=True)
class ReverseTime(Layer):
    """The valid steps of each sequence in reverse order. The padding stays where it is."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.flip(x, "T")


@dataclass(frozen=True)
class RepeatTime(Layer):
    """Repeat along a new axis T: `count` times, or once for each step of a second input."""

    count: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count is not None:
            whole_number("count of RepeatTime", self.count)

    def forward(self, scope: Scope, x: Tensor, sequence: Tensor | None = None) -> Tensor:
        if "T" in x.axes:
            raise ShapeError(f"It adds the axis T, which {x} has already. Put LastStep first.")
        if self.count is not None and sequence is None:
            y = x.expand(T=self.count)
        elif self.count is None and sequence is not None:
            sequence.index("T")
            y = x.expand(T=sequence.extents["T"])
            features = [axis for axis in sequence.axes if axis == "C" or axis not in y.axes]
            y = masked_by(y, eliminated(sequence.factors, features))
        else:
            raise UsageError(
                "It needs either a count, as in RepeatTime(5)(x), or a sequence whose steps it "
                "follows, as in RepeatTime()(x, sequence)."
            )
        return y.transpose(*([BATCH] if BATCH in y.axes else []), "T", ...)


@dataclass(frozen=True)
class MaskSteps(Layer):
    """Mask each step whose features all equal `value`, so that later layers skip it."""

    value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("value of MaskSteps", self.value)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x.index("T")
        features = [axis for axis in x.axes if axis not in (BATCH, "T")]
        differs = x != self.value
        return mark_padding(x, differs.any(*features) if features else differs)


def step_at(x: Tensor, index: int) -> Tensor:
    """One of each row's own steps, counted from the end if negative."""
    return ops.slice(x, "T", index, index + 1 or None).squeeze("T")
