"""What a trainer computes from outputs and targets: the loss, its class weights, the metrics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from netkiln import losses, metrics, ops
from netkiln.data.ports import TargetPort
from netkiln.errors import DataError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.losses.meaning import (
    Meaning,
    check_binary_logits,
    check_class_logits,
    check_logarithms,
    meaning_of,
    taken_by,
)
from netkiln.losses.targets import (
    Score,
    class_labels,
    covers_classes,
    distribution,
    elementwise_target,
    resized,
)
from netkiln.metrics.base import Comparison, MeanMetric, Measure, Metric, ratio
from netkiln.metrics.classification import Accuracy
from netkiln.module.settings import Setting
from netkiln.ops.operands import labelled
from netkiln.support.arguments import look_up, real_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, floating, masked_by
from netkiln.tensor.factors import eliminated
from netkiln.tensor.named import joint_extents
from netkiln.training.history import VALIDATION

Losses: TypeAlias = str | Score | Mapping[str, str | Score]
Metrics: TypeAlias = Sequence[str | Score | Metric] | Mapping[str, Sequence[str | Score | Metric]]
Statistics: TypeAlias = dict[str, dict[str, Tensor]]

_LOGIT_CHECKS: dict[object, Any] = {
    losses.binary_cross_entropy: check_binary_logits,
    losses.cross_entropy: check_class_logits,
    losses.kl_divergence: check_class_logits,
}
_OUTPUT_CHECKS = _LOGIT_CHECKS | {losses.poisson: check_logarithms}


class Objective:
    """The weighted sum of one loss for each trained output, and the metrics on those outputs."""

    def __init__(
        self,
        output_types: Any,
        loss: Losses,
        chosen: Metrics,
        loss_weights: Mapping[str, float] | None,
    ) -> None:
        types = members(output_types)
        names = output_names(output_types)
        positions = {name: index for index, name in enumerate(names)}
        by_output = loss if isinstance(loss, Mapping) else dict.fromkeys(names, loss)
        if not by_output:
            raise UsageError("loss is an empty dict. Give a loss for at least one output.")
        self.places = sorted(look_up("output", name, positions) for name in by_output)
        """Those of the trained outputs among all."""
        self.targets = [
            TargetPort(
                names[i], f"The target {names[i]!r}" if names[1:] else "The target", types[i]
            )
            for i in self.places
        ]
        trained = {target.name: index for index, target in enumerate(self.targets)}
        prefixes = {name: f"{name}_" if len(trained) > 1 else "" for name in trained}
        self.loss_of = {name: _loss(by_output[name]) for name in trained}
        self.metrics_of: dict[str, list[Metric]] = {}
        self.taken: dict[str, Meaning | None] = {}
        """What its loss takes each trained output for."""
        self.meanings: dict[str, Meaning] = {}
        factors = _loss_factors(loss_weights, trained)
        self._factors = {k: Setting(x, f"loss_weights.{k}") for k, x in factors.items()}
        is_weighted = list(factors.values()) != [1]
        self.settings = {x.name: x for x in self._factors.values() if is_weighted}
        """The loss weights, unless there is just one loss as it is."""
        self.loss_scores = {f"{prefixes[name]}loss": x for name, x in self.loss_of.items()}
        self.scores: dict[str, Metric] = dict(self.loss_scores)
        self._compared: dict[str, int] = {}
        per_output = chosen if isinstance(chosen, Mapping) else dict.fromkeys(trained, chosen)
        for output, group in per_output.items():
            index = look_up("trained output", output, trained)
            self.metrics_of[output] = [_metric(x) for x in members(group or ())]
            for metric in self.metrics_of[output]:
                name = prefixes[output] + metric.name
                if name in ("loss", *self.scores):
                    raise UsageError(f"Two results are named {name!r}. Rename one's function.")
                self.scores[name], self._compared[name] = metric, index

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(["loss", *self.scores]))

    @property
    def factors(self) -> dict[str, float]:
        """The loss weight of each trained output, as it is now."""
        return {name: x.cell.item() for name, x in self._factors.items()}

    def mode(self, name: str) -> str | None:
        """Whether a score should fall ("min") or rise ("max"). Of a user's metric it is unknown."""
        name = name if name in self.names else name.removeprefix(VALIDATION)
        if name == "loss" or name in self.loss_scores:
            return "min"
        metric = self.scores[name]
        if type(metric) is not MeanMetric:
            return "max"
        return "min" if metric.unwrapped in losses.NAMED.values() else None

    def classes(self) -> list[int]:
        """The number of classes of each trained output, were it a classifier."""
        return [
            2
            if self.meanings[x.name].multilabel and not self._is_margin(x)
            else max(2, x.output.sizes.get("C") or 1)
            for x in self.targets
        ]

    def trained(self, outputs: Any) -> list[Tensor]:
        return [members(outputs)[position] for position in self.places]

    def check(self, outputs: Any) -> None:
        """Learn what each output means. Refuse one that its loss could never take."""
        for output, (name, loss) in zip(self.trained(outputs), self.loss_of.items()):
            for function, check in _OUTPUT_CHECKS.items():
                if loss.unwrapped is function:
                    with labelled(loss.name):
                        check(output)
            self.taken[name] = taken_by(loss.function, output)
            self.meanings[name] = meaning_of(output, self.taken[name])

    def compare(
        self, outputs: Any, targets: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[Comparison]:
        found = []
        for index, (output, (name, loss)) in enumerate(
            zip(self.trained(outputs), self.loss_of.items())
        ):
            with labelled(loss.name):
                target = _target(targets[index], output)
            weight = _checked_weight(weights[index], output) if weights else None
            meaning = self.meanings[name]
            if self._is_margin(self.targets[index]):
                meaning = meaning._replace(multilabel=covers_classes(output, target))
            found.append(Comparison(output, target, weight, meaning))
        return found

    def _is_margin(self, target: TargetPort) -> bool:
        """Whether margins compete depends on the shape of their labels."""
        return (taken := self.taken[target.name]) is not None and taken.kind == "margin"

    def losses(self, batches: Sequence[Comparison]) -> dict[str, Measure]:
        measures = {}
        for (name, loss), batch in zip(self.loss_scores.items(), batches):
            with labelled(loss.name):
                measures[name] = loss.measure(batch)
        return measures

    def weighted(self, losses: Iterable[Tensor]) -> list[Tensor]:
        """A value for each trained output, each times its loss weight."""
        terms = list(losses)
        if self.settings:
            terms = [k.astype(x.dtype) * x for k, x in zip(self.settings.values(), terms)]
        return terms

    def total(self, losses: Iterable[Tensor]) -> Tensor:
        first, *others = self.weighted(losses)
        return sum(others, first)

    def metrics(self, batches: Sequence[Comparison]) -> Statistics:
        statistics = {}
        for name, index in self._compared.items():
            with labelled((metric := self.scores[name]).name):
                statistics[name] = metric.statistics(_converted(batches[index], metric))
        return statistics

    def results(self, statistics: Mapping[str, Mapping[str, Array]]) -> dict[str, float]:
        """An output with nothing to score adds nothing to the loss, and its own scores are NaN."""
        counts = [bool(statistics[name]["mass"]) for name in self.loss_scores]
        if not any(counts):
            raise DataError(
                "No position counts: wherever the output and the target are both valid, if "
                "anywhere, the weight is 0. Look at the masks, the lengths and the weights."
            )
        outputs = dict(zip(self.loss_scores, itertools.count())) | self._compared
        scores = {
            name: metric.result(statistics[name]) if counts[outputs[name]] else math.nan
            for name, metric in self.scores.items()
        }
        terms = (k * scores[name] for name, k in zip(self.loss_scores, self.factors.values()))
        total = sum(itertools.compress(terms, counts))
        return {"loss": total} | {name: x for name, x in scores.items() if name != "loss"}


def output_names(outputs: Any) -> list[str]:
    """The keys of a dict of outputs, or else "output", "output_1" and so on."""
    if isinstance(outputs, Mapping):
        return list(outputs)
    return ["output", *(f"output_{index}" for index in range(1, len(members(outputs))))]


def _converted(batch: Comparison, metric: Metric) -> Comparison:
    """A built-in loss that serves as a metric gets the output in the form that it takes."""
    function = metric.unwrapped if type(metric) is MeanMetric else None
    if function in (losses.mse, losses.mae, losses.huber):
        return batch._replace(output=batch.meaning.estimates(batch.output))
    if function is losses.poisson:
        return batch._replace(output=ops.log(batch.meaning.estimates(batch.output)))
    if function in tuple(_LOGIT_CHECKS):
        meaning = batch.meaning._replace(multilabel=function is losses.binary_cross_entropy)
        return batch._replace(output=meaning.logits(batch.output))
    return batch


def _loss(loss: str | Score) -> MeanMetric:
    return MeanMetric(_instance(loss) if callable(loss) else look_up("loss", loss, losses.NAMED))


def _metric(given: str | Score | Metric) -> Metric:
    if not isinstance(given, Metric) and not callable(given):
        given = look_up("metric", given, metrics.NAMED | losses.NAMED)
    if isinstance(given, Metric):
        return given
    return Accuracy(given) if given is metrics.accuracy else MeanMetric(_instance(given))


def _target(target: Tensor, output: Tensor) -> Tensor:
    """It has entered the step with an axis C, which class numbers do not need."""
    target = resized(target, output)
    if target.extents["C"] == 1 and output.extents.get("C") != 1:
        target = target.squeeze("C")
    both_float = target.dtype in FLOATS and output.dtype in FLOATS
    return target.astype(output.dtype) if both_float else target


def _instance(function: Score) -> Score:
    if isinstance(function, type):
        raise UsageError(f"Got the class {function.__name__}. Write {function.__name__}(...).")
    return function


def _loss_factors(
    given: Mapping[str, float] | None, trained: Mapping[str, int]
) -> dict[str, float]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"loss_weights is a dict by output name, but got {given!r}.")
    factors = dict.fromkeys(trained, 1.0)
    for name, factor in (given or {}).items():
        look_up("trained output", name, trained)
        factors[name] = real_number(f"The loss weight of {name!r}", factor, 0)
    return factors


def _checked_weight(weight: Tensor, output: Tensor) -> Tensor:
    with labelled("sample_weight"):
        weight = resized(weight, output, "weight").astype(floating(output).dtype)
        joint_extents(output, weight)
        others = [axis for axis in output.axes if axis not in weight.axes]
        weight = masked_by(weight, eliminated(output.factors, others))
        message = "A weight must be a finite number from 0 up, but is {value}."
        ops.check(ops.isfinite(weight) & (weight >= 0), message, value=weight)
        return weight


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


def class_tables(
    given: ClassWeight | None, objective: Objective, count: Callable[[int], Array]
) -> dict[int, Array]:
    """A weight for each class, by the number of the target. `count` finds the classes' sizes."""
    targets, classes = objective.targets, objective.classes()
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
