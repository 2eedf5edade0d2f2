"""DL4J's losses, which take a layer's activations and are summed over all but the batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.interop.dl4j.functions import in_place_of
from netkiln.losses.meaning import ESTIMATES, PROBABILITIES, SCORES, Meaning, declare
from netkiln.losses.targets import class_labels, class_numbers, covers_classes, elementwise_target
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor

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
