"""DL4J's losses and the stages of its updaters. Files know all classes by their names here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.interop.dl4j.formulas import (
    Attention,
    BatchNorm,
    Constraint,
    Function,
    LearnedAttention,
    Noise,
    RecurrentAttention,
    Regularized,
    RReLU,
    Shaped,
    WeightNoise,
    in_place_of,
)
from netkiln.ir import primitives as p
from netkiln.ir.sizes import symbol
from netkiln.losses.meaning import ESTIMATES, PROBABILITIES, SCORES, Meaning, declare
from netkiln.losses.targets import class_labels, class_numbers, covers_classes, elementwise_target
from netkiln.optim import fields
from netkiln.optim.plugin import Adaptive, Plugin
from netkiln.optim.statistics import bias_correction, norm, over_root, running_mean
from netkiln.optim.update import Update
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor

__all__ = [
    "Adam",
    "Attention",
    "BatchNorm",
    "BatchSize",
    "Constraint",
    "Function",
    "LearnedAttention",
    "Loss",
    "Noise",
    "RReLU",
    "RecurrentAttention",
    "Regularized",
    "Renormalize",
    "Schedule",
    "Shaped",
    "WeightNoise",
]


EPS = 1e-5
SMALLEST = 1e-35
"""Down to this probability, the gradient of the logits is that of a cross-entropy on logits."""


def _cross_entropy(p: Tensor, y: Tensor) -> Tensor:
    return -y * in_place_of(ops.log(ops.clip(p, SMALLEST)), ops.log(ops.clip(p, 1e-10)))


def _binary_cross_entropy(p: Tensor, y: Tensor) -> Tensor:
    p = in_place_of(p, ops.clip(p, EPS, 1 - EPS))
    return -y * ops.log(p) - (1 - y) * ops.log1p(-p)


def _divergence(p: Tensor, y: Tensor) -> Tensor:
    y = ops.clip(y, EPS, 1)
    return y * ops.log(y / in_place_of(p, ops.clip(p, EPS, 1)))


def _cosine(x: Tensor, y: Tensor) -> Tensor:
    lengths = [ops.sqrt(ops.clip((v * v).sum("C"), EPS**2)) for v in (x, y)]
    return -x * y / (lengths[0] * lengths[1])


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine_proximity": _cosine,
    "hinge": lambda x, y: ops.relu(1 - x * y),
    "kld": _divergence,
    "l1": lambda x, y: abs(x - y),
    "l2": lambda x, y: (x - y) ** 2,
    "mae": lambda x, y: abs(x - y) / x.size("C"),
    "mape": lambda x, y: abs((x - y) / y) * (100 / x.size("C")),
    "mcxent": _cross_entropy,
    "mse": lambda x, y: (x - y) ** 2 / x.size("C"),
    "msle": lambda x, y: ops.log((x + 1) / (y + 1)) ** 2 / x.size("C"),
    "poisson": lambda x, y: x - y * ops.log(x),
    "squared_hinge": lambda x, y: ops.relu(1 - x * y) ** 2,
    "wasserstein": lambda x, y: x * y / x.size("C"),
    "xent": _binary_cross_entropy,
}

_TAKES = {
    **dict.fromkeys(["mcxent", "kld"], PROBABILITIES),
    **dict.fromkeys(["hinge", "squared_hinge"], Meaning("margin")),
    **dict.fromkeys(["cosine_proximity", "wasserstein"], SCORES),
    "xent": PROBABILITIES._replace(multilabel=True),
}


@dataclass(frozen=True)
class Loss:
    """A loss of DL4J by its name, such as "mcxent", which takes probabilities and not logits.

    It gives one value for each example: the sum over the outputs, each times its entry in
    `weights`, and over all steps or pixels. Outputs and targets are first divided by `scale`
    after `shift` is taken off, as by a normalizer of the labels.

    Args:
        kind: Its name, such as "mcxent", "xent" or "mse".
        weights, shift, scale: A number for each output along C, or none to leave the step out.
    """

    kind: str
    weights: tuple[float, ...] = ()
    _: KW_ONLY
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        look_up("DL4J loss", self.kind, LOSSES)
        for name in ("weights", "shift", "scale"):
            values = tuple(real_number(f"{name} of Loss", x) for x in getattr(self, name))
            object.__setattr__(self, name, values)

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        def along(values: tuple[float, ...], default: float) -> Tensor | float:
            return ops.constant(values, "C", output.dtype) if values else default

        declare(output, _TAKES.get(self.kind, ESTIMATES))
        if self.kind == "mcxent" and not covers_classes(output, target):
            target = class_labels(output, target) == class_numbers(output)
        pair = [output, elementwise_target(output, target)]
        if self.shift or self.scale:
            pair = [(x - along(self.shift, 0)) / along(self.scale, 1) for x in pair]
        values = LOSSES[self.kind](*pair) * along(self.weights, 1)
        return values.sum(*(axis for axis in values.axes if axis != BATCH))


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
