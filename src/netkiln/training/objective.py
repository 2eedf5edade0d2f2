"""What a trainer computes from outputs and targets: the loss, its class weights, the metrics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from netkiln import losses, metrics, ops
from netkiln.data.axes import BATCH, TensorType
from netkiln.data.ports import FreeTargetPort, TargetPort
from netkiln.errors import DataError, UsageError
from netkiln.graph.network import Network
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array, Node, ordered
from netkiln.ir.sizes import Size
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
from netkiln.metrics.base import Comparison, MeanMetric, Measure, Metric, Mixed, ratio
from netkiln.metrics.classification import Accuracy
from netkiln.module.augmenting import Change
from netkiln.module.layer import LossKey
from netkiln.module.settings import Setting
from netkiln.ops.operands import labelled
from netkiln.support.arguments import look_up, real_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, floating, masked_by
from netkiln.tensor.factors import eliminated
from netkiln.tensor.named import joint_extents
from netkiln.training.added import added_loss, as_comparison, finest
from netkiln.training.history import VALIDATION

Losses: TypeAlias = str | Score | Mapping[str, str | Score]
Metrics: TypeAlias = Sequence[str | Score | Metric] | Mapping[str, Sequence[str | Score | Metric]]
Statistics: TypeAlias = dict[str, dict[str, Tensor]]

_LOGIT_CHECKS: dict[object, Any] = {
    losses.binary_cross_entropy: check_binary_logits,
    losses.cross_entropy: check_class_logits,
    losses.kl_divergence: check_class_logits,
}
_OUTPUT_CHECKS = _LOGIT_CHECKS | {losses.ctc: check_class_logits, losses.poisson: check_logarithms}


class Objective:
    """The weighted sum of the trained outputs' losses and the added ones, and the metrics."""

    def __init__(
        self,
        network: Network,
        loss: Losses | None,
        chosen: Metrics,
        loss_weights: Mapping[str, float] | None,
    ) -> None:
        names = output_names(network.output_types)
        positions = {name: index for index, name in enumerate(names)}
        by_output = (
            {}
            if loss is None
            else loss
            if isinstance(loss, Mapping)
            else dict.fromkeys(names, loss)
        )
        if not by_output and not network.added_losses:
            raise UsageError(
                f"loss is {'None' if loss is None else 'an empty dict'}, and no layer adds one. "
                'Give a loss for at least one output, as in nk.Trainer(model, "mse").'
            )
        self.places = sorted(look_up("output", name, positions) for name in by_output)
        """Those of the trained outputs among all."""
        self.loss_of = {names[i]: _loss(by_output[names[i]]) for i in self.places}
        self.taken: dict[str, Meaning | None] = {}
        """What its loss takes each trained output for."""
        self.meanings: dict[str, Meaning] = {}
        self._learn_meanings(network.training_outputs)
        types = members(network.output_types)
        self.targets = [self._port(names[i], types[i], len(names) > 1) for i in self.places]
        self._added = {_score_name(*key): key for key in network.added_losses}
        self.added_ports = self._ports_for_weights(network.added_losses)
        has_parts = len(self.targets) > 1 or self._added
        own = {f"{name}_loss" if has_parts else "loss": name for name in self.loss_of}
        self._terms = own | {score: name for score, (name, _) in self._added.items()}
        """For the score of each mean in the loss, the name of its loss weight."""
        self.loss_scores = {score: self.loss_of[name] for score, name in own.items()}
        self.loss_scores |= dict.fromkeys(self._added, MeanMetric(added_loss))
        factors = _loss_factors(loss_weights, self._terms.values(), bool(self._added))
        self._factors = {k: Setting(x, f"loss_weights.{k}") for k, x in factors.items()}
        is_weighted = has_parts or list(factors.values()) != [1]
        self.settings = {x.name: x for x in self._factors.values() if is_weighted}
        """The loss weights, unless there is just one loss as it is."""
        self.scores: dict[str, Metric] = dict(self.loss_scores)
        self.metrics_of: dict[str, list[Metric]] = {}
        self._compared: dict[str, int] = {}
        self._choose_metrics(chosen)

    def _learn_meanings(self, outputs: Any) -> None:
        """It refuses an output that its loss could never take."""
        for output, (name, loss) in zip(self.trained(outputs), self.loss_of.items()):
            for function, check in _OUTPUT_CHECKS.items():
                if loss.unwrapped is function:
                    with labelled(loss.name):
                        check(output)
            self.taken[name] = taken_by(loss.function, output)
            self.meanings[name] = meaning_of(output, self.taken[name])

    def _port(self, name: str, output: TensorType, is_one_of_several: bool) -> TargetPort:
        label = f"The target {name!r}" if is_one_of_several else "The target"
        usual = "N L?" if self.meanings[name].kind == "unaligned logit" else None
        axes = getattr(self.loss_of[name].unwrapped, "target_axes", usual)
        return (
            FreeTargetPort(name, label, output, axes) if axes else TargetPort(name, label, output)
        )

    def _ports_for_weights(self, added: Mapping[LossKey, Tensor]) -> list[TargetPort]:
        """The sample weights of an added loss have the axes of those of the first target."""
        rows = TensorType((BATCH,), (None,)) if (x := finest(added)) is None else x.type
        like = self.targets[0].output if self.targets else rows
        ports = [TargetPort(name, "", like) for name, earlier in added if not earlier]
        for port in ports:
            if _score_name(port.name).startswith(VALIDATION):
                raise UsageError(
                    f"The added loss {port.name!r} would be reported as {_score_name(port.name)}, "
                    "like a score on validation rows. Rename it."
                )
            if port.name in self.loss_of:
                raise UsageError(
                    f"An output and an added loss are named {port.name!r}. Rename one."
                )
        return ports

    def _choose_metrics(self, chosen: Metrics) -> None:
        trained = {target.name: index for index, target in enumerate(self.targets)}
        if chosen and not trained:
            raise UsageError("A metric needs a target, so its output needs a loss. Give loss= too.")
        per_output = chosen if isinstance(chosen, Mapping) else dict.fromkeys(trained, chosen)
        for output, group in per_output.items():
            index = look_up("trained output", output, trained)
            self.metrics_of[output] = [_metric(x) for x in members(group or ())]
            for metric in self.metrics_of[output]:
                name = f"{output}_{metric.name}" if len(trained) > 1 else metric.name
                if name in ("loss", *self.scores):
                    raise UsageError(f"Two results are named {name!r}. Rename one's function.")
                self.scores[name], self._compared[name] = metric, index

    @property
    def names(self) -> list[str]:
        """Those of the results, in which added losses of one name are summed."""
        later = {score for score, (_, earlier) in self._added.items() if earlier}
        return [name for name in dict.fromkeys(["loss", *self.scores]) if name not in later]

    @property
    def factors(self) -> dict[str, float]:
        """The loss weight of each trained output and added name, as it is now."""
        return {name: x.cell.item() for name, x in self._factors.items()}

    @property
    def term_factors(self) -> list[float]:
        """The same for each of the `loss_scores`."""
        return [self._factors[name].cell.item() for name in self._terms.values()]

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

    def compare(
        self,
        outputs: Any,
        added: Mapping[LossKey, Tensor],
        targets: Sequence[Tensor],
        weights: Sequence[Tensor],
        rows: Size,
    ) -> list[Comparison]:
        """One for each of the `loss_scores`."""
        found, trained = [], self.trained(outputs)
        for index, (output, (name, loss)) in enumerate(zip(trained, self.loss_of.items())):
            with labelled(loss.name):
                target = _target(targets[index], output, self.targets[index])
            weight = _checked_weight(weights[index], output) if weights else None
            meaning = self.meanings[name]
            if self._is_margin(self.targets[index]):
                meaning = meaning._replace(multilabel=covers_classes(output, target))
            found.append(Comparison(output, target, weight, meaning))
        if unknown := added.keys() - self._added.values():
            raise UsageError(
                f"The loss {min(unknown)[0]!r} was not added when the model was built. A layer "
                "must add the same losses each time it runs."
            )
        like = trained[0] if trained else finest(added)
        by_name = {
            port.name: _checked_weight(x, x.astype("float32") if like is None else like)
            for port, x in zip(self.added_ports, weights[len(trained) :])
        }
        for score, key in self._added.items():
            with labelled(score):
                found.append(as_comparison(added.get(key), by_name.get(key[0]), rows))
        return found

    def _is_margin(self, target: TargetPort) -> bool:
        """Whether margins compete depends on the shape of their labels."""
        return (taken := self.taken[target.name]) is not None and taken.kind == "margin"

    def losses(self, batches: Sequence[Comparison]) -> dict[str, Measure]:
        measures = {}
        for (name, loss), batch in zip(self.loss_scores.items(), batches):
            with labelled(name if name in self._added else loss.name):
                measures[name] = loss.measure(batch)
        return measures

    def weighted(self, losses: Iterable[Tensor]) -> list[Tensor]:
        """A value for each of the `loss_scores`, each times its loss weight."""
        terms = list(losses)
        if self.settings:
            factors = (self._factors[name] for name in self._terms.values())
            terms = [k.astype(x.dtype) * x for k, x in zip(factors, terms)]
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

    def results(
        self, statistics: Mapping[str, Mapping[str, Array]], settings: Mapping[str, float] = {}
    ) -> dict[str, float]:
        """An output with nothing to score adds nothing to the loss, and its own scores are NaN.

        Loss weights among the `settings` count in place of those in force.
        """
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
        factors = {k: settings.get(x.name, x.cell.item()) for k, x in self._factors.items()}
        terms = (factors[name] * scores[score] for score, name in self._terms.items())
        total = sum(itertools.compress(terms, counts))
        for port in self.added_ports:
            own = [
                scores[k]
                for k, name in self._terms.items()
                if name == port.name and counts[outputs[k]]
            ]
            scores[_score_name(port.name)] = sum(own) if own else math.nan
        return {name: total if name == "loss" else scores[name] for name in self.names}


def output_names(outputs: Any) -> list[str]:
    """The keys of a dict of outputs, or else "output", "output_1" and so on."""
    if isinstance(outputs, Mapping):
        return list(outputs)
    return ["output", *(f"output_{index}" for index in range(1, len(members(outputs))))]


def _score_name(name: str, earlier: int = 0) -> str:
    return f"{name}_loss#{earlier}" if earlier else f"{name}_loss"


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


def _target(target: Tensor, output: Tensor, port: TargetPort) -> Tensor:
    """As a rule it has entered the step with an axis C, which class numbers do not need."""
    if not isinstance(port, FreeTargetPort):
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
    given: Mapping[str, float] | None, names: Iterable[str], has_added: bool
) -> dict[str, float]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"loss_weights is a dict by output name, but got {given!r}.")
    factors = dict.fromkeys(names, 1.0)
    for name, factor in (given or {}).items():
        look_up("loss" if has_added else "trained output", name, factors)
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


def augmented(batch: Comparison, outputs: Any, changes: Sequence[Change]) -> Comparison:
    """With the targets of the examples as those layers changed them that the output comes from."""
    if not changes:
        return batch
    # A change within a `Recompute` is behind no output, and so counts for all.
    behind = {*ordered([batch.output.node])}
    elsewhere, followed = {*ordered(y.node for y in members(outputs))} - behind, set[Node]()
    for change in changes:
        if elsewhere.issuperset(x.node for x in change.results):
            continue
        own, *others = (_following(x, change) for x in batch.parts())
        if own.target is not batch.target and (
            results := behind & {x.node for x in change.results}
        ):
            if followed and followed.isdisjoint(ordered(results)):
                raise UsageError(
                    f"Two branches of the output {batch.output} are augmented each by its own "
                    "draws, so its target cannot follow both. Augment before they part, or give "
                    "all inputs to one call, as in nk.RandomFlip()(image, depth)."
                )
            followed = results
        if change.share is not None:
            batch = batch._replace(mixed=Mixed(own.target, own.weight, change.share))
        elif batch.mixed:
            batch = own._replace(mixed=Mixed(others[0].target, others[0].weight, batch.mixed.share))
        else:
            batch = own
    return batch


def _following(batch: Comparison, change: Change) -> Comparison:
    weight = None if batch.weight is None else change.follow(batch.weight, batch.output)
    return batch._replace(target=change.follow(batch.target, batch.output), weight=weight)


def weighted_by_class(batch: Comparison, table: Tensor) -> Comparison:
    if batch.mixed:
        own, other = (weighted_by_class(x, table) for x in batch.parts())
        return own._replace(mixed=batch.mixed._replace(weight=other.weight))
    shares = membership(batch)
    weight = (shares * table.astype(shares.dtype)).sum(CLASS)
    return batch._replace(weight=weight if batch.weight is None else weight * batch.weight)


def class_tables(
    given: ClassWeight | None, objective: Objective, count: Callable[[int], Array]
) -> dict[int, Array]:
    """A weight for each class, by the number of the target. `count` finds the classes' sizes."""
    targets, classes = objective.targets, objective.classes()
    if given is not None and not targets:
        raise UsageError("class_weight needs labels, but this trainer has no loss on an output.")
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
