"""The stages of DL4J's updaters that differ from the library's own plugins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.ir import primitives as p
from netkiln.ir.sizes import symbol
from netkiln.optim import fields
from netkiln.optim.plugin import Adaptive, Plugin
from netkiln.optim.statistics import bias_correction, norm, over_root, running_mean
from netkiln.optim.update import Update
from netkiln.support.arguments import look_up
from netkiln.tensor.core import Tensor

ADAM_SLOTS = {
    "adam": ("mean", "square"),
    "adabelief": ("mean", "square"),
    "adamax": ("mean", "peak"),
    "amsgrad": ("mean", "square", "peak"),
    "nadam": ("mean", "square"),
}


@dataclass(frozen=True)
class Adam(Adaptive):
    """DL4J's "adam", "amsgrad", "adabelief", "adamax" or "nadam": eps is added before any bias
    correction, and Nadam's v has none."""

    kind: str = "adam"
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        look_up("kind of Adam", self.kind, ADAM_SLOTS)
        fields.reals(self, "beta1", "beta2", below=1)
        fields.reals(self, "eps")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        mean = running_mean(update, "mean", delta, self.beta1)
        scale = 1 / bias_correction(update, self.beta1)
        if self.kind == "adamax":
            peak = update.slot("peak")
            return scale * mean / peak.set(ops.maximum(self.beta2 * peak.value, abs(delta)) + 1e-32)
        new = delta * delta
        if self.kind == "adabelief":
            new = (delta - mean) ** 2 + self.eps / (1 - self.beta2)
        square = running_mean(update, "square", new, self.beta2)
        if self.kind == "amsgrad":
            peak = update.slot("peak")
            square = peak.set(ops.maximum(peak, square))
        if self.kind == "nadam":
            mean = self.beta1 * mean + (1 - self.beta1) * delta
        else:
            scale = scale * ops.sqrt(bias_correction(update, self.beta2))
        return scale * mean / (ops.sqrt(square) + self.eps)

    def largest_delta(self, largest: float) -> float:
        return over_root(2 * largest, 0 if self.kind == "adamax" else self.eps)  # it adds no eps


@dataclass(frozen=True)
class BatchSize(Plugin):
    """delta times the number of examples in the step's batch, or with `divide` over it."""

    divide: bool = False

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        count = Tensor(p.SizeOf(symbol(BATCH))(), ()).astype(delta.dtype)
        return delta * (1 / count if self.divide else count)


@dataclass(frozen=True)
class Renormalize(Plugin):
    """Scale all deltas by one factor, so that their joint Euclidean norm is 1, unless it is 0."""

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        size = norm(*deltas.values())
        return {name: delta / ops.where(size == 0, 1, size) for name, delta in deltas.items()}


def _map(count: Tensor, *pairs: float) -> Tensor:
    factor = ops.full_like(count, 1)
    for start, value in sorted(zip(pairs[::2], pairs[1::2])):
        factor = ops.where(count < start, factor, value)
    return factor


SCHEDULES: dict[str, Callable[..., Tensor]] = {
    "exponential": lambda i, gamma: gamma**i,
    "inverse": lambda i, gamma, power: (1 + gamma * i) ** -power,
    "map": _map,
    "poly": lambda i, power, last: ops.where(i < last, (1 + i / last) ** power, 0),
    "sigmoid": lambda i, gamma, middle: ops.sigmoid(gamma * (i - middle)),
    "step": lambda i, decay, steps: decay ** ops.floor(i / steps),
}


@dataclass(frozen=True)
class Schedule(Plugin):
    """A schedule of DL4J as a factor on the rate. It counts updates, or epochs from `epoch` on."""

    kind: str
    settings: tuple[float, ...]
    epoch: int | None = None

    def __post_init__(self) -> None:
        look_up("DL4J schedule", self.kind, SCHEDULES)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        count = update.count if self.epoch is None else update.setting("epoch", self.epoch)
        return update.scaled(delta, SCHEDULES[self.kind](count.astype("float64"), *self.settings))

    def largest_delta(self, largest: float) -> float:
        return largest

    def observe(
        self, scores: Mapping[str, float], settings: Mapping[str, float]
    ) -> Mapping[str, float]:
        return {name: epoch + 1 for name, epoch in settings.items()}
