"""Any layer of DL4J as steps: its dropout, and the wrappers around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from netkiln.interop.dl4j import attention, features, recurrent, sliding
from netkiln.interop.dl4j.configs import Config, Names, Step, Unsupported
from netkiln.interop.dl4j.noise import Noise
from netkiln.layers.activations import NAMED
from netkiln.layers.dense import Dense
from netkiln.layers.dropout import Dropout
from netkiln.layers.embedding import Embedding
from netkiln.layers.recurrent import Bidirectional, Recurrent
from netkiln.layers.shaping import Permute
from netkiln.layers.time import LastStep, MaskSteps
from netkiln.module.composite import Compose
from netkiln.module.layer import checked_layer
from netkiln.support.arguments import look_up

MERGES = {"CONCAT": "concat", "ADD": "add", "MUL": "multiply", "AVERAGE": "mean"}
DROPOUTS = {
    "Dropout": ("", "p"),
    "AlphaDropout": ("alpha_dropout", "p", "alpha", "lambda"),
    "GaussianDropout": ("gaussian_dropout", "rate"),
    "GaussianNoise": ("gaussian_noise", "stddev"),
    "SpatialDropout": ("spatial_dropout", "p"),
}
"""The kind of `Noise`, unless it is plain dropout, and the keys of its settings."""


def layer_steps(config: Config) -> list[Step]:
    """The last step without a label is the layer itself."""
    if custom := config.custom():
        sizes = {"C": config["nin"]} if config.get("nin") else {}
        return [*_dropout(config), Step(checked_layer(custom(config)), sizes=sizes)]
    key = config.key("layer")
    for name in ("weightNoise", "constraints"):
        if config.get(name):
            config.findings.left_out.append(name)
    if key in WRAPPERS:
        return WRAPPERS[key](config)
    if key not in LAYERS:
        raise Unsupported(config.kind)
    if key.endswith(("output", "loss")):
        config.findings.output = config
    noise = [] if key in WITHOUT_DROPOUT else _dropout(config)
    return [*noise, *_with_logits(LAYERS[key](config), config)]


def _with_logits(step: Step, config: Config) -> list[Step]:
    """An output layer's softmax or sigmoid stands apart, so that a cut at its name gives logits."""
    layer = step.layer
    if config.findings.output is config and isinstance(layer, Dense):
        for name in {"softmax", "sigmoid"} & {layer.activation}:
            logits = step._replace(layer=replace(layer, activation=None))
            return [logits, Step(NAMED[name], label=name)]
    return [step]


def _dropout(config: Config) -> list[Step]:
    """DL4J gives the probability to keep a value of the layer's input."""
    keep, findings = config.get("dropOut") or 1, config.findings
    if config.get("idropout"):
        dropout = config.child(config["idropout"])
        kind, *keys = DROPOUTS.get(dropout.kind, ("",))
        if not keys or dropout.get(keys[0]) is None:  # as it is where a schedule stands in for it
            findings.left_out.append(dropout.kind + " with a schedule" * bool(keys))
            return []
        if kind:
            noise = Noise(kind, tuple(dropout[key] for key in keys))
            return [Step(noise, keeps="channels", label="dropout")]
        keep = dropout["p"] or 1
    elif keep != 1 and findings.settings.get("useDropConnect"):
        findings.left_out.append("DropConnect")
        return []
    return [Step(Dropout(1 - keep), keeps="channels", label="dropout")] if keep != 1 else []


def _dropout_layer(config: Config) -> list[Step]:
    return [x._replace(label="") for x in _dropout(config)] or [Step(Compose(), keeps="channels")]


def _bidirectional(config: Config) -> list[Step]:
    steps = layer_steps(config.child(config["fwd"], "forward."))
    layer_steps(config.child(config["bwd"], "backward."))
    if last := isinstance(steps[-1].layer, LastStep):
        steps.pop()
    inner = steps[-1].layer
    if not isinstance(inner, Recurrent):
        raise Unsupported(f"Bidirectional around {config.child(config['fwd']).kind}")
    merge = look_up("mode", config.get("mode", "CONCAT"), MERGES)
    both = Bidirectional(inner, merge=merge, last=last)
    return [*steps[:-1], steps[-1]._replace(layer=both, label="")]


def _underlying(config: Config) -> list[Step]:
    return layer_steps(config.child(config.get("underlying") or config["layer"]))


def _frozen(config: Config) -> list[Step]:
    """DL4J runs a frozen layer as in prediction, so without its dropout."""
    config.findings.frozen = True
    steps = [x for x in _underlying(config) if not isinstance(x.layer, Dropout | Noise)]
    return steps or [Step(Compose(), keeps="channels")]


def _last_step(config: Config) -> list[Step]:
    return [*_underlying(config), Step(LastStep(), label="last")]


def _mask_zero(config: Config) -> list[Step]:
    steps = _underlying(config)
    axes: Names | None = next((x.axes for x in steps if x.axes), None)
    if isinstance(table := steps[0].layer, Embedding):
        padding = int(config.get("maskingValue", 0))
        return [steps[0]._replace(layer=replace(table, padding=padding)), *steps[1:]]
    mask = MaskSteps(config.get("maskingValue", 0))
    return [Step(mask, axes, keeps="channels", label="mask"), *steps]


def _time_distributed(config: Config) -> list[Step]:
    axes = config.axes(1)
    fold = Step(None, axes, keeps="channels", time="fold", label="steps")
    unfold = Step(Permute(" ".join(axes)), time="unfold", label="order")
    return [fold, *_underlying(config), unfold]


LAYERS = attention.LAYERS | features.LAYERS | recurrent.LAYERS | sliding.LAYERS

WRAPPERS: dict[str, Callable[[Config], list[Step]]] = {
    "bidirectional": _bidirectional,
    "dropout": _dropout_layer,
    "embeddingsequence": features.embedding_sequence,
    "frozen": _frozen,
    "frozenlayerwithbackprop": _frozen,
    "lasttimestep": _last_step,
    "maskzero": _mask_zero,
    "timedistributed": _time_distributed,
}

WITHOUT_DROPOUT = {
    *("activation", "batchnormalization", "embedding", "localresponsenormalization", "mask"),
    *("loss", "rnnloss", "cnnloss", "cnn3dloss", "globalpooling", "repeatvector"),
    *attention.LAYERS,
    *sliding.RESIZING,
}
"""These inherit the network's dropout setting, but never apply it."""
