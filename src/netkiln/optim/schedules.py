"""Plugins that multiply the learning rate by a factor that changes as training goes on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from netkiln import ops
from netkiln.errors import DataError, UsageError
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin
from netkiln.optim.update import Update
from netkiln.support.arguments import look_up, whole_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Schedule(Plugin):
    """A factor on the rate that follows from the number of updates. Override `factor`."""

    def factor(self, count: Tensor) -> Tensor:
        """The factor after `count` updates, a float64 scalar that is 0 for the first update."""
        raise UsageError(f"{type(self).__name__} must define factor.")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return update.scaled(delta, self.factor(update.count.astype("float64")))

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class Scheduled(Plugin):
    """Multiply a setting by a schedule. It changes no delta, and may stand anywhere in the chain.

    Args:
        setting: A name in `trainer.settings`, such as "dropout.rate" or "WeightDecay.strength".
        schedule: It gives the factor, by the number of updates.

    >>> fading = nk.optim.Scheduled("dropout.rate", nk.optim.Linear(1000))
    >>> optimizer = nk.optim.Optimizer(nk.optim.adam(1e-3), fading)
    """

    setting: str
    schedule: Schedule

    def __post_init__(self) -> None:
        if not isinstance(self.setting, str) or not isinstance(self.schedule, Schedule):
            raise UsageError(
                'Scheduled takes a name and a schedule, as in Scheduled("dropout.rate", '
                f"Linear(1000)), but got {self.setting!r} and {self.schedule!r}."
            )

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class WarmUp(Schedule):
    """A factor that rises to 1 in a line.

    Args:
        steps, start: The number of updates that the line takes, and its first factor.
        then: The schedule that begins at its end. With None the factor stays at 1.
    """

    steps: int
    then: Schedule | None = None
    start: float = 0.0

    def __post_init__(self) -> None:
        fields.whole(self, "steps")
        fields.reals(self, "start")
        if not isinstance(self.then, Schedule | None):
            raise UsageError(
                f"then of WarmUp is a schedule such as Cosine(1000), but is {self.then!r}. Any "
                "other plugin can follow WarmUp in the chain."
            )

    def factor(self, count: Tensor) -> Tensor:
        later = 1 if self.then is None else self.then.factor(count - self.steps)
        rising = self.start + (1 - self.start) * count / self.steps
        return ops.where(count < self.steps, rising, later)


@dataclass(frozen=True)
class Linear(Schedule):
    """A factor that falls from 1 in a line.

    Args:
        steps, end: The number of updates that the fall takes, and the factor from then on.
        power: The exponent of a polynomial fall.
    """

    steps: int
    end: float = 0.0
    power: float = 1.0

    def __post_init__(self) -> None:
        fields.whole(self, "steps")
        fields.reals(self, "end", "power")

    def factor(self, count: Tensor) -> Tensor:
        return self.end + (1 - self.end) * (ops.relu(self.steps - count) / self.steps) ** self.power


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine wave from 1 to `end` over `steps` updates; then `end`."""

    steps: int
    end: float = 0.0

    def __post_init__(self) -> None:
        fields.whole(self, "steps")
        fields.reals(self, "end")

    def factor(self, count: Tensor) -> Tensor:
        return _half_wave(1, self.end, count / self.steps)


@dataclass(frozen=True)
class Exponential(Schedule):
    """The factor decay^(count / steps).

    Args:
        decay, steps: The factor falls by `decay` over every `steps` updates.
        staircase: Whether it falls all at once, at their end.
    """

    decay: float
    steps: int = 1
    staircase: bool = False

    def __post_init__(self) -> None:
        fields.reals(self, "decay")
        fields.whole(self, "steps")
        fields.flag(self, "staircase")

    def factor(self, count: Tensor) -> Tensor:
        return self.decay ** (count // self.steps if self.staircase else count / self.steps)


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Multiply by `decay` each time that the count of updates reaches one of the `milestones`."""

    milestones: tuple[int, ...]
    decay: float = 0.1

    def __post_init__(self) -> None:
        given: object = self.milestones
        if not isinstance(given, Iterable):
            raise UsageError(
                f"milestones of StepDecay is a list of update counts, but is {given!r}. To fall "
                "at equal intervals, use Exponential(decay, steps, staircase=True)."
            )
        counts = tuple(whole_number("A milestone of StepDecay", x, 0) for x in given)
        object.__setattr__(self, "milestones", counts)
        fields.reals(self, "decay")

    def factor(self, count: Tensor) -> Tensor:
        factor = ops.full_like(count, 1)
        for milestone in self.milestones:
            factor = ops.where(count < milestone, factor, factor * self.decay)
        return factor


@dataclass(frozen=True)
class OneCycle(Schedule):
    """A factor that rises to 1 along half a cosine wave, and falls along another.

    Args:
        steps, rise: The number of updates, and the share of them in which the factor rises.
        start, end: The first and the last factor.
    """

    steps: int
    rise: float = 0.3
    start: float = 0.04
    end: float = 4e-6

    def __post_init__(self) -> None:
        fields.whole(self, "steps")
        fields.reals(self, "rise", below=1)
        fields.reals(self, "start", "end")

    def factor(self, count: Tensor) -> Tensor:
        peak = int(self.rise * self.steps)
        rising = _half_wave(self.start, 1, count / max(peak, 1))
        falling = _half_wave(1, self.end, (count - peak) / (self.steps - peak))
        return ops.where(count < peak, rising, falling)


@dataclass(frozen=True)
class Plateau(Plugin):
    """Lower the rate when a score stalls. `fit` reports after each epoch, to `updater.observe`.

    Args:
        monitor, mode: The score, and "min" or "max". For a loss, the mode may be None.
        decay, floor: What the factor on the rate is multiplied by, and its least value.
        patience: It waits for so many reports in a row without progress, and acts on the next.
        threshold: The share by which a score must beat the best so far.
    """

    monitor: str = "val_loss"
    decay: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    floor: float = 0.0
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str):
            raise UsageError(f"monitor of Plateau is the name of a score, but is {self.monitor!r}.")
        if self.mode not in ("min", "max") and (self.mode or not self.monitor.endswith("loss")):
            raise UsageError(
                f'mode of Plateau must say whether {self.monitor!r} should fall ("min") or rise '
                f'("max"), but is {self.mode!r}.'
            )
        fields.reals(self, "decay", "threshold", "floor", below=1)
        fields.whole(self, "patience", 0)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        update.setting("best", -math.inf if self.mode == "max" else math.inf)
        update.setting("waited", 0)
        return update.scaled(delta, update.setting("factor", 1))

    def largest_delta(self, largest: float) -> float:
        return largest

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        score, best = float(look_up("score", self.monitor, scores)), settings["best"]
        if math.isnan(score):
            raise DataError(f"The score {self.monitor!r} is NaN, so it cannot be watched.")
        gain = score - best if self.mode == "max" else best - score
        if math.isfinite(score) and (math.isinf(best) or gain > self.threshold * abs(best)):
            return {"best": score, "waited": 0}
        if settings["waited"] < self.patience:
            return {"waited": settings["waited"] + 1}
        return {"waited": 0, "factor": max(settings["factor"] * self.decay, self.floor)}


def _half_wave(start: float, end: float, progress: Tensor) -> Tensor:
    return end + (start - end) / 2 * (1 + ops.cos(math.pi * ops.minimum(progress, 1)))
