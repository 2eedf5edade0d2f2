"""How DL4J updates one block of parameters, in the spellings of all releases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from netkiln import optim
from netkiln.interop.dl4j import plugins
from netkiln.interop.dl4j.configs import Block, Config, Unsupported
from netkiln.optim.plugin import Plugin

_OLD_FIELDS = {"beta1": "adamMeanDecay", "beta2": "adamVarDecay"}
_SCHEDULE_FIELDS = {
    "exponential": ("gamma",),
    "inverse": ("gamma", "power"),
    "poly": ("power", "maxIter"),
    "sigmoid": ("gamma", "stepSize"),
    "step": ("decayRate", "step"),
}


class Rule(NamedTuple):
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
    return "regularization" not in block.config._fields and bool(legacy)


def rule_of(block: Block) -> Rule:
    if block.role == "statistic":
        return Rule()
    layer, is_bias = block.config, block.role == "bias"
    data = (is_bias and layer.get("biasUpdater")) or layer.get("iupdater")
    updater = layer.child(data or layer.get("updater", "SGD"))

    def setting(key: str, default: float) -> Any:
        return updater.get(key, layer.get(_OLD_FIELDS.get(key, key), default))

    if updater.get("momentumISchedule") or layer.get("momentumSchedule"):
        raise Unsupported("a schedule of the momentum")
    match key := updater.key("updater"):
        case "none" | "noop":
            return Rule()
        case "adadelta":
            adadelta = optim.Adadelta(setting("rho", 0.95), setting("epsilon", 1e-6))
            return Rule(adadelta, slots=("square", "move_square"))
        case "sgd":
            rule = Rule()
        case "nesterovs":
            momentum = optim.Momentum(setting("momentum", 0.9), nesterov=True)
            rule = Rule(momentum=momentum, slots=("velocity",))
        case "adagrad":
            eps = setting("epsilon", 1e-6)
            rule = Rule(optim.Adagrad(eps, start=eps), slots=("square",))
        case "rmsprop":
            rmsprop = optim.RMSProp(setting("rmsDecay", 0.95), setting("epsilon", 1e-8))
            rule = Rule(rmsprop, slots=("square",))
        case _ if key in plugins.ADAM_SLOTS:
            betas = setting("beta1", 0.9), setting("beta2", 0.999)
            adam = plugins.Adam(key, *betas, setting("epsilon", 1e-8))
            rule = Rule(adam, slots=plugins.ADAM_SLOTS[key])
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
    return schedule["initialValue"], plugins.Schedule(key, settings, epoch)


def _mapped(rates: Mapping[str, float], epoch: int | None) -> tuple[float, Plugin]:
    rate = max(rates.values()) or 1.0
    pairs = sorted((int(start), value / rate) for start, value in rates.items())
    return rate, plugins.Schedule("map", tuple(x for pair in pairs for x in pair), epoch)


def penalties_of(block: Block, rule: Rule) -> Penalties:
    layer, is_bias = block.config, block.role == "bias"
    if block.role not in ("weight", "bias"):
        return Penalties()
    if "regularization" not in layer._fields:
        if not layer.findings.settings.get("useRegularization", True):
            return Penalties()
        l1, l2 = (
            layer.get(f"l{n}Bias", layer.get(f"biasL{n}")) if is_bias else layer.get(f"l{n}")
            for n in (1, 2)
        )
        pairs = (optim.L1, l1), (optim.L2, l2)
        return Penalties(last=tuple(kind(strength) for kind, strength in pairs if strength))
    first, scaled, last = [], [], []
    for term in map(layer.child, layer.get("regularization" + "Bias" * is_bias, ())):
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
            return (plugins.Renormalize(),), ()
        case "ClipL2PerLayer":
            return (optim.ClipGlobalNorm(limit),), ()
        case "RenormalizeL2PerParamType":
            return (), (plugins.Renormalize(),)
        case "ClipL2PerParamType":
            return (), (optim.ClipNorm(limit),)
        case "ClipElementWiseAbsoluteValue":
            return (), (optim.ClipValue(limit),)
    raise Unsupported(f"gradientNormalization {kind}")
