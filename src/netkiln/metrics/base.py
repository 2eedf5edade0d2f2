"""How a score is gathered batch by batch, so that it does not depend on how the data was cut."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from netkiln import ops
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.losses.meaning import Meaning
from netkiln.losses.targets import resized
from netkiln.tensor.core import Tensor, floating


class Mixed(NamedTuple):
    """The targets of the examples that were blended in, and the share that the own ones keep."""

    target: Tensor
    weight: Tensor | None
    share: Tensor


class Comparison(NamedTuple):
    """One batch of an output, with its target and the weight of each position."""

    output: Tensor
    target: Tensor
    weight: Tensor | None
    meaning: Meaning
    mixed: Mixed | None = None

    def parts(self) -> list[Comparison]:
        """Itself without what was blended in, and then with just that."""
        own, mixed = self._replace(mixed=None), self.mixed
        return [own, own._replace(target=mixed.target, weight=mixed.weight)] if mixed else [own]

    @property
    def is_binary(self) -> bool:
        """Whether each value answers a question of its own with yes or no."""
        return self.meaning.is_binary(self.output)

    def spoiled(self, total: Tensor) -> Tensor:
        """A count over the batch, or NaN if an output that it has judged is NaN."""
        is_nan = per_position(ops.isnan(self.output))
        judged = is_nan & (per_position(resized(self.target, self.output)) | True)
        return ops.where(ops.unmask(judged.any()), math.nan, total.astype("float64"))

    def weighted(self, values: Tensor) -> Tensor:
        if self.weight is None:
            return values
        if not set(self.weight.axes) <= set(values.axes):
            raise ShapeError(
                f"With the weights {self.weight} it must give a value for each of their positions, "
                f"but it gave {values}. Leave the mean to the trainer."
            )
        return values * self.weight

    def total(self, values: Tensor, kept: str = "") -> Tensor:
        """The weighted sum over the valid positions, along all axes but `kept`."""
        summed = [axis for axis in values.axes if axis != kept]
        return ops.unmask(self.weighted(values).sum(*summed))

    def counted(self, values: Tensor) -> Tensor:
        """The number of valid positions that some values stand for, whatever their weight."""
        return values.count() if values.axes else self.positions()

    def total_weight(self, values: Tensor, kept: str = "") -> Tensor:
        """What `total` gives for ones: the valid positions' number, or their weight."""
        if self.weight is None:
            return values.count(*(axis for axis in values.axes if axis != kept))
        return self.total(ops.full_like(values, 1), kept)

    def positions(self) -> Tensor:
        """The number of places, C aside, where both the output and the target are valid."""
        output, target = (per_position(x) for x in (self.output, self.target))
        return (output & target if output.extents == target.extents else output).count()


class Measure(NamedTuple):
    """A loss on one batch. Both means are zero if nothing in it counts."""

    mean: Tensor
    """The weighted mean, which is reported."""
    pull: Tensor
    """The mean of weight * value, which is differentiated. No weight cancels another in it."""
    positions: Tensor
    statistics: dict[str, Tensor]

    def blended(self, other: Measure, share: Tensor) -> Measure:
        def blend(a: Tensor, b: Tensor) -> Tensor:
            return a + (1 - share).astype(floating(a).dtype) * (b - a)

        sums = {
            k: blend(x.astype("float64"), other.statistics[k]) for k, x in self.statistics.items()
        }
        mean, pull = blend(self.mean, other.mean), blend(self.pull, other.pull)
        return Measure(mean, pull, self.positions, sums)


class Metric:
    """A score in three parts: the statistics of a batch, their merging, and a formula on them."""

    keeps_all: ClassVar[bool] = False
    """Whether the statistics are values for every position, which are kept instead of merged."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        raise NotImplementedError

    def merge(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """On float64 tensors and arrays alike. `old` starts as zeros."""
        return {key: old[key] + value for key, value in new.items()}

    def result(self, statistics: Mapping[str, Array]) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class MeanMetric(Metric):
    """The mean of a function on tensors. One that gives a scalar counts for its valid positions."""

    function: Callable[..., Tensor]

    @property
    def unwrapped(self) -> Callable[..., Tensor]:
        """The function behind a `functools.partial`."""
        return getattr(self.function, "func", self.function)

    @property
    def name(self) -> str:
        return str(getattr(self.unwrapped, "__name__", type(self.unwrapped).__name__))

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        return self.measure(batch).statistics

    def measure(self, batch: Comparison) -> Measure:
        if batch.mixed:
            own, other = map(self.measure, batch.parts())
            return own.blended(other, batch.mixed.share)
        values = self.values(batch)
        count = batch.counted(values)
        if not values.axes:
            mean = ops.unmask(batch.weighted(values))
            total = mean.astype("float64") * count
            return Measure(mean, mean, count, {"total": total, "mass": count})
        total, total_weight = batch.total(values), batch.total_weight(values)
        pull = batch.weighted(values).mean()
        mean = pull if batch.weight is None else ratio(total, total_weight)
        return Measure(mean, pull, count, {"total": total, "mass": total_weight})

    def values(self, batch: Comparison) -> Tensor:
        reduces = "reduce" in inspect.signature(self.function).parameters
        options = {"reduce": False} if reduces else {}
        try:
            values = self.function(batch.output, batch.target, **options)
        except Error:
            raise
        except (TypeError, AttributeError) as error:
            raise UsageError(
                "A loss or a metric takes the two nk.Tensors (output, target) and computes with "
                f"nk.ops, not with NumPy or PyTorch. This one failed on them: {error}"
            ) from error
        if not isinstance(values, Tensor):
            raise UsageError(f"It must return a tensor, but returned {values!r}.")
        return values

    def result(self, statistics: Mapping[str, Array]) -> float:
        return float(ratio(statistics["total"].item(), statistics["mass"].item()))


def per_position(x: Tensor) -> Tensor:
    """Whether any value along C, if there is one, is true."""
    return x.any("C") if "C" in x.axes else x.astype("bool")


def ratio(part: Any, whole: Any) -> Any:
    """part / whole, and zero where both are, on tensors and arrays alike."""
    return part / (whole + (whole == 0))
