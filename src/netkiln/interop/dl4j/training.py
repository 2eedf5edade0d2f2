"""What a trainer takes over from a DL4J zip: losses, updaters as one chain, and their state."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln import optim
from netkiln.errors import FormatError
from netkiln.graph.model import Model
from netkiln.interop.dl4j import saved
from netkiln.interop.dl4j.archive import STATE, Archive
from netkiln.interop.dl4j.configs import Block, Config, Unsupported
from netkiln.interop.dl4j.models import Loaded, read_model
from netkiln.interop.dl4j.network import Topology, Vertex
from netkiln.interop.dl4j.saved import LOSSES, Loss
from netkiln.ir.graph import Array
from netkiln.optim import LearningRate, Only, Optimizer, Plugin, Scale, Updater
from netkiln.optim.update import COUNT

_OLD_FIELDS = {"beta1": "adamMeanDecay", "beta2": "adamVarDecay"}
_SCHEDULE_FIELDS = {
    "exponential": ("gamma",),
    "inverse": ("gamma", "power"),
    "poly": ("power", "maxIter"),
    "sigmoid": ("gamma", "stepSize"),
    "step": ("decayRate", "step"),
}


class UpdateRule(NamedTuple):
    """An updater. Neighbouring blocks with equal ones share their state."""

    adaptive: Plugin | None = None
    rate: float | None = None
    schedule: Plugin | None = None
    momentum: Plugin | None = None
    slots: tuple[str, ...] = ()


class Penalties(NamedTuple):
    """By where they enter: before the updater, before the rate, or last."""

    first: tuple[Plugin, ...] = ()
    scaled: tuple[Plugin, ...] = ()
    last: tuple[Plugin, ...] = ()


def divides_last(block: Block) -> bool:
    """Before 1.0.0-beta3, the updater saw the sum over the batch, and its result was divided."""
    legacy = block.config.findings.network.get("legacyBatchScaledL2", True)
    return "regularization" not in block.config.fields and bool(legacy)


def rule_of(block: Block) -> UpdateRule:
    if block.role == "statistic":
        return UpdateRule()
    layer, is_bias = block.config, block.role == "bias"
    data = (is_bias and layer.get("biasUpdater")) or layer.get("iupdater")
    updater = layer.child(data or layer.get("updater", "SGD"))

    def setting(key: str, default: float) -> Any:
        return updater.get(key, layer.get(_OLD_FIELDS.get(key, key), default))

    if updater.get("momentumISchedule") or layer.get("momentumSchedule"):
        raise Unsupported("a schedule of the momentum")
    match key := updater.key("updater"):
        case "none" | "noop":
            return UpdateRule()
        case "adadelta":
            adadelta = optim.Adadelta(setting("rho", 0.95), setting("epsilon", 1e-6))
            return UpdateRule(adadelta, slots=("square", "move_square"))
        case "sgd":
            rule = UpdateRule()
        case "nesterovs":
            momentum = optim.Momentum(setting("momentum", 0.9), nesterov=True)
            rule = UpdateRule(momentum=momentum, slots=("velocity",))
        case "adagrad":
            eps = setting("epsilon", 1e-6)
            rule = UpdateRule(optim.Adagrad(eps, start=eps), slots=("square",))
        case "rmsprop":
            rmsprop = optim.RMSProp(setting("rmsDecay", 0.95), setting("epsilon", 1e-8))
            rule = UpdateRule(rmsprop, slots=("square",))
        case _ if key in saved.ADAM_SLOTS:
            betas = setting("beta1", 0.9), setting("beta2", 0.999)
            adam = saved.Adam(key, *betas, setting("epsilon", 1e-8))
            rule = UpdateRule(adam, slots=saved.ADAM_SLOTS[key])
        case _:
            raise Unsupported(f"updater {updater.kind}")
    rate, schedule = _rate(layer, updater, is_bias)
    return rule._replace(rate=rate, schedule=schedule)


def _rate(layer: Config, updater: Config, is_bias: bool) -> tuple[float, Plugin | None]:
    if updater.get("learningRateSchedule"):
        return _schedule(updater.child(updater["learningRateSchedule"]))
    rate = layer.get("learningRate", updater.get("learningRate"))
    rate = layer.get("biasLearningRate", rate) if is_bias else rate
    if rate is None:
        raise Unsupported(f"updater {updater.kind} without a learning rate")
    policy = layer.findings.settings.get("learningRatePolicy") or "None"
    if policy == "Schedule":
        return _mapped({"0": rate} | layer.get("learningRateSchedule", {}), None)
    if policy != "None":
        raise Unsupported(f"learningRatePolicy {policy}")
    return rate, None


def _schedule(schedule: Config) -> tuple[float, Plugin | None]:
    key, by_epoch = schedule.key("schedule"), schedule.get("scheduleType") == "EPOCH"
    epoch = schedule.findings.network.get("epochCount", 0) if by_epoch else None
    if key == "fixed":
        return schedule["value"], None
    if key == "map":
        return _mapped(schedule["values"], epoch)
    if key not in _SCHEDULE_FIELDS:
        raise Unsupported(schedule.kind)
    settings = tuple(schedule[name] for name in _SCHEDULE_FIELDS[key])
    return schedule["initialValue"], saved.Schedule(key, settings, epoch)


def _mapped(rates: Mapping[str, float], epoch: int | None) -> tuple[float, Plugin]:
    rate = max(rates.values()) or 1.0
    pairs = sorted((int(start), value / rate) for start, value in rates.items())
    return rate, saved.Schedule("map", tuple(x for pair in pairs for x in pair), epoch)


def penalties_of(block: Block, rule: UpdateRule) -> Penalties:
    layer, is_bias = block.config, block.role == "bias"
    if block.role not in ("weight", "bias"):
        return Penalties()
    if "regularization" not in layer.fields:
        if not layer.findings.settings.get("useRegularization", True):
            return Penalties()
        l1, l2 = (
            layer.get(f"l{n}Bias", layer.get(f"biasL{n}")) if is_bias else layer.get(f"l{n}")
            for n in (1, 2)
        )
        pairs = (optim.L1, l1), (optim.L2, l2)
        return Penalties(last=tuple(kind(strength) for kind, strength in pairs if strength))
    first, scaled, last = [], [], []
    for term in map(
        layer.child, layer.get("regularizationBias" if is_bias else "regularization", ())
    ):
        key = term.key("regularization")
        if key not in ("l1", "l2", "weightdecay"):
            raise Unsupported(term.kind)
        strength, schedule = _schedule(term.child(term["coeff" if key == "weightdecay" else key]))
        if schedule or (term.get("applyLR") and rule.momentum and rule.schedule):
            raise Unsupported(f"a schedule of {term.kind}")
        if key != "weightdecay":
            first.append((optim.L1 if key == "l1" else optim.L2)(strength))
        elif term.get("applyLR") and not rule.momentum:
            scaled.append(optim.WeightDecay(strength))
        else:
            factor = rule.rate if term.get("applyLR") and rule.rate is not None else 1
            last.append(optim.WeightDecay(strength * factor))
    return Penalties(tuple(first), tuple(scaled), tuple(last))


def normalization_of(layer: Config) -> tuple[tuple[Plugin, ...], tuple[Plugin, ...]]:
    """What acts on the gradients of the whole layer, and what on each weight's."""
    limit = layer.get("gradientNormalizationThreshold", 1.0)
    match kind := layer.get("gradientNormalization", "None"):
        case "None":
            return (), ()
        case "RenormalizeL2PerLayer":
            return (saved.Renormalize(),), ()
        case "ClipL2PerLayer":
            return (optim.ClipGlobalNorm(limit),), ()
        case "RenormalizeL2PerParamType":
            return (), (saved.Renormalize(),)
        case "ClipL2PerParamType":
            return (), (optim.ClipNorm(limit),)
        case "ClipElementWiseAbsoluteValue":
            return (), (optim.ClipValue(limit),)
    raise Unsupported(f"gradientNormalization {kind}")


_LOSS_NAMES = {name.replace("_", ""): name for name in LOSSES} | {
    "binaryxent": "xent",
    "negativeloglikelihood": "mcxent",
    "sparsemcxent": "mcxent",
    "squared": "l2",
}

Stages = Sequence[Sequence[Plugin | None]]


class Trained(NamedTuple):
    """A block of parameters with all that decides its update."""

    vertex: Vertex
    block: Block
    rule: UpdateRule
    penalties: Penalties
    normalization: tuple[tuple[Plugin, ...], tuple[Plugin, ...]]

    def arrays(self, run: Array) -> dict[str, Array]:
        return {f"{self.vertex.name}.{k}": x for k, x in self.block.arrays(run).items()}


class Training(NamedTuple):
    model: Model
    losses: dict[str, Loss]
    optimizer: Optimizer
    slots: dict[tuple[str, str], Array]
    """By the names of the weight and of the slot."""
    steps: int
    epochs: int
    truncate: int | None

    def restore(self, updater: Updater) -> None:
        for key, variable in updater.state.items():
            weight, _, slot = key.rpartition(":")
            if key == COUNT or slot == "step":
                variable.assign(self.steps)
            elif (found := (weight, slot.rpartition(".")[2])) in self.slots:
                variable.assign(self.slots[found])


def read_training(archive: Archive, needs_loss: bool) -> Training:
    loaded = read_model(archive, for_training=True)
    network, configuration = loaded.network, loaded.network.configuration
    losses, trained = _losses(loaded) if needs_loss else {}, list(_trained(network))
    if parts := network.parts(lambda findings: findings.unsupported):
        raise FormatError(
            f"Its training needs what netkiln does not support: {parts}. Pass loss= for a loss, or "
            "open it with nk.load and make a trainer of your own."
        )
    if needs_loss and not losses:
        raise FormatError("No output layer of it has a loss. Pass one as loss=.")
    _note_differences(network, archive)
    truncates = configuration.get("backpropType") == "TruncatedBPTT"
    return Training(
        loaded.model,
        losses,
        _optimizer(trained, loaded.model),
        _slots(trained, archive) if archive.has(STATE) else {},
        configuration.get("iterationCount", 0),
        configuration.get("epochCount", 0),
        configuration["tbpttFwdLength"] if truncates else None,
    )


def _losses(loaded: Loaded) -> dict[str, Loss]:
    network, losses = loaded.network, {}
    findings = {vertex.name: vertex.findings for vertex in network.vertices}
    for position, name in enumerate(network.outputs):
        if name not in findings or (layer := findings[name].output) is None:
            continue
        function = layer.child(layer.get("lossFn") or layer["lossFunction"])
        kind = _LOSS_NAMES.get(function.key("loss").replace("_", ""))
        if kind is None:
            findings[name].unsupported.append(f"loss {function.kind}")
            continue
        labels = loaded.normalizer.outputs.get(position)
        shift, scale = (tuple(x.tolist()) for x in labels) if labels else ((), ())
        key = name if network.outputs[1:] else "output"
        losses[key] = Loss(kind, _loss_weights(function), shift=shift, scale=scale)
    return losses


def _loss_weights(function: Config) -> tuple[float, ...]:
    """A list, or an object of an array's data as text."""
    weights = function.get("weights", ())
    if isinstance(weights, dict) and not isinstance(weights := weights.get("data"), list):
        function.findings.unsupported.append(f"the encoding of the weights of {function.kind}")
        return ()
    return tuple(weights)


def _trained(network: Topology) -> Iterator[Trained]:
    for vertex in network.vertices:
        for block in vertex.findings.blocks:
            try:
                rule = rule_of(block)
                parts = penalties_of(block, rule), normalization_of(block.config)
            except Unsupported as part:
                vertex.findings.unsupported.append(str(part))
            else:
                yield Trained(vertex, block, rule, *parts)


def _note_differences(network: Topology, archive: Archive) -> None:
    """What concerns the whole network is told once, for its first layer with weights."""
    findings = next((x.findings for x in network.vertices if x.findings.blocks), None)
    if findings:
        algorithm = findings.settings.get("optimizationAlgo") or "STOCHASTIC_GRADIENT_DESCENT"
        differences = {
            f"the search {algorithm}": algorithm != "STOCHASTIC_GRADIENT_DESCENT",
            "maximizing": not findings.settings.get("minimize", True),
            "several iterations for a batch": findings.settings.get("numIterations", 1) > 1,
            "the Java object updater.bin": archive.has("updater.bin"),
        }
        findings.left_out += (what for what, applies in differences.items() if applies)
    network.warn()


def _optimizer(trained: Sequence[Trained], model: Model) -> Optimizer:
    """One rate for all, which `trainer.rate` sets. What differs among weights goes under `Only`."""
    owners = {
        name: x
        for x in trained
        if x.block.role != "statistic"
        for name in x.arrays(np.broadcast_to(np.float32(0), x.block.size))
        if name in model.variables
    }
    if not owners:
        raise FormatError("It has no weights to train.")
    rate = statistics.mode([x.rule.rate for x in owners.values() if x.rule.rate] or [1.0])
    first = next(iter(owners.values()))
    averages = first.vertex.findings.settings.get("miniBatch", True)
    sums = divides_last(first.block) or not averages

    def stages(x: Trained) -> Stages:
        rule, own = x.rule, 1.0 if x.rule.rate is None else x.rule.rate
        return (
            x.normalization[1],
            x.penalties.first,
            [rule.adaptive],
            x.penalties.scaled,
            [LearningRate(rate)],
            [None if own == rate else Scale(own / rate)],
            [rule.schedule],
            [rule.momentum],
            x.penalties.last,
        )

    by_layer = {x.vertex.name: x.normalization[0] for x in owners.values()}
    return Optimizer(
        *([saved.BatchSize()] if sums else []),
        *(Only(name, *group) for name, group in by_layer.items() if group),
        *_staged({name: stages(x) for name, x in owners.items()}),
        *([saved.BatchSize(divide=True)] if sums and averages else []),
    )


def _staged(by_weight: Mapping[str, Stages]) -> Iterator[Plugin]:
    for stage in zip(*by_weight.values()):
        groups = [tuple(filter(None, group)) for group in stage]
        if len(set(groups)) == 1 and saved.Renormalize() not in groups[0]:
            yield from groups[0]
        else:
            yield from (Only(name, *group) for name, group in zip(by_weight, groups) if group)


def _slots(trained: Sequence[Trained], archive: Archive) -> dict[tuple[str, str], Array]:
    """Whether frozen layers have state depends on the release, and shows in the size."""
    thawed = [x._replace(rule=UpdateRule()) if x.vertex.findings.frozen else x for x in trained]
    layouts = {sum(x.block.size * len(x.rule.slots) for x in y): y for y in (trained, thawed)}
    state = archive.vector(STATE, layouts)
    slots: dict[tuple[str, str], Array] = {}
    for _, group in itertools.groupby(layouts[state.size], _run):
        run = list(group)
        for slot, x in itertools.product(run[0].rule.slots, run):
            values, state = np.split(state, [x.block.size])
            values = -values if slot == "velocity" else values
            slots |= {(name, slot): array for name, array in x.arrays(values).items()}
    return slots


def _run(x: Trained) -> object:
    """Neighbours with equal results store each slot in one piece. Before 0.9 no two did."""
    if not {"iupdater", "regularization"} & x.block.config.fields.keys():
        return id(x.block)
    return x.rule, x.block.pretraining and x.vertex.name
