"""Any part of a DL4J network as specs: a layer in its wrappers, a preprocessor or a vertex."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from netkiln.interop.dl4j import features, sliding
from netkiln.interop.dl4j.configs import Config, Names, Spec, Unsupported, axes_at, axes_of, chained
from netkiln.interop.dl4j.features import attention_vertex
from netkiln.interop.dl4j.formulas import Function, Noise
from netkiln.layers.activations import NAMED
from netkiln.layers.convolution import GlobalSumPool
from netkiln.layers.dense import Dense, Dropout
from netkiln.layers.embedding import Embedding
from netkiln.layers.merging import Add, Concat, Max, Mean, Multiply, Stack, Subtract, Unstack
from netkiln.layers.recurrent import (
    Bidirectional,
    LastStep,
    MaskSteps,
    Recurrent,
    RepeatTime,
    ReverseTime,
)
from netkiln.layers.shaping import Crop, Flatten, Permute, Slice, Unflatten
from netkiln.layers.values import L2Normalize, Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, checked_layer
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


def layer_specs(config: Config) -> list[Spec]:
    """The specs of a layer, its dropout and its wrappers. The last without a label is itself."""
    if custom := config.custom():
        sizes = {"C": config["nin"]} if config.get("nin") else {}
        return [*_dropout(config), Spec(checked_layer(custom(config)), sizes=sizes)]
    key = config.key("layer")
    if key in WRAPPERS:
        return WRAPPERS[key](config)
    if key not in LAYERS:
        raise Unsupported(config.kind)
    if key.endswith(("output", "loss")):
        config.findings.output = config
    noise = [] if key in WITHOUT_DROPOUT else _dropout(config)
    return [*noise, *_with_logits(LAYERS[key](config), config)]


def _with_logits(spec: Spec, config: Config) -> list[Spec]:
    """An output layer's softmax or sigmoid stands apart, so that a cut at its name gives logits."""
    layer = spec.layer
    if config.findings.output is config and isinstance(layer, Dense):
        for name in {"softmax", "sigmoid"} & {layer.activation}:
            logits = spec._replace(layer=replace(layer, activation=None))
            return [logits, Spec(NAMED[name], label=name)]
    return [spec]


def _dropout(config: Config) -> list[Spec]:
    """DL4J gives the probability to keep a value of the layer's input."""
    keep, findings = config.get("dropOut") or 1, config.findings
    if config.get("idropout"):
        dropout = config.child(config["idropout"])
        kind, *keys = DROPOUTS.get(dropout.kind, ("",))
        if not keys or dropout.get(keys[0]) is None:  # as it is where a schedule stands in for it
            findings.left_out.append(f"{dropout.kind} with a schedule" if keys else dropout.kind)
            return []
        if kind:
            noise = Noise(kind, tuple(dropout[key] for key in keys))
            return [Spec(noise, keeps="channels", label="dropout")]
        keep = dropout["p"] or 1
    elif keep != 1 and findings.settings.get("useDropConnect"):
        return []  # it drops weights instead
    return [Spec(Dropout(1 - keep), keeps="channels", label="dropout")] if keep != 1 else []


def _dropout_layer(config: Config) -> list[Spec]:
    return [x._replace(label="") for x in _dropout(config)] or [Spec(Compose(), keeps="channels")]


def _bidirectional(config: Config) -> list[Spec]:
    specs = layer_specs(config.child(config["fwd"], "forward."))
    layer_specs(config.child(config["bwd"], "backward."))
    if last := isinstance(specs[-1].layer, LastStep):
        specs.pop()
    inner = specs[-1].layer
    if not isinstance(inner, Recurrent):
        raise Unsupported(f"Bidirectional around {config.child(config['fwd']).kind}")
    merge = look_up("mode", config.get("mode", "CONCAT"), MERGES)
    both = Bidirectional(inner, merge=merge, last=last)
    return [*specs[:-1], specs[-1]._replace(layer=both, label="")]


def _underlying(config: Config) -> list[Spec]:
    return layer_specs(config.child(config.get("underlying") or config["layer"]))


def _frozen(config: Config) -> list[Spec]:
    """DL4J runs a frozen layer as in prediction, so without its dropout."""
    config.findings.frozen = True
    specs = [x for x in _underlying(config) if not isinstance(x.layer, Dropout | Noise)]
    return specs or [Spec(Compose(), keeps="channels")]


def _last_step(config: Config) -> list[Spec]:
    return [*_underlying(config), Spec(LastStep(), label="last")]


def _mask_zero(config: Config) -> list[Spec]:
    specs = _underlying(config)
    axes: Names | None = next((x.axes for x in specs if x.axes), None)
    if isinstance(table := specs[0].layer, Embedding):
        padding = int(config.get("maskingValue", 0))
        return [specs[0]._replace(layer=replace(table, padding=padding)), *specs[1:]]
    mask = MaskSteps(config.get("maskingValue", 0))
    return [Spec(mask, axes, keeps="channels", label="mask"), *specs]


def _time_distributed(config: Config) -> list[Spec]:
    axes = config.axes(1)
    fold = Spec(None, axes, keeps="channels", time="fold", label="steps")
    unfold = Spec(Permute(" ".join(axes)), time="unfold", label="order")
    return [fold, *_underlying(config), unfold]


LAYERS = features.ATTENTION | features.LAYERS | features.RECURRENT | sliding.LAYERS

WRAPPERS: dict[str, Callable[[Config], list[Spec]]] = {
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
    *features.ATTENTION,
    *sliding.RESIZING,
}
"""These inherit the network's dropout setting, but never apply it."""


_FIELDS = {"C": "numChannels", "D": "inputDepth", "H": "inputHeight", "W": "inputWidth"}
_PLANES = axes_of(2)


def preprocessor_specs(config: Config) -> list[Spec]:
    if custom := config.custom():
        return [Spec(checked_layer(custom(config)))]
    key = config.key("preprocessor").removesuffix("processor")
    if key not in PREPROCESSORS:
        raise Unsupported(config.kind)
    return PREPROCESSORS[key](config)


def reshaped(shape: Sequence[int], order: str = "c", *, last: bool = False) -> Spec:
    """Give each example this shape, in which -1 stands for the rest."""
    names = axes_of(len(shape) - 1, last=last)
    sizes = [(axis, None if size == -1 else size) for axis, size in zip(names, shape)]
    way = 1 if order == "c" else -1

    def layer(axes: Names) -> Layer:
        return chained(
            Flatten(" ".join(axes[::way])),
            Unflatten(sizes=sizes[::way]),
            None if order == "c" else Permute(" ".join(names)),
        )

    return Spec(layer, ("C",), {} if -1 in shape else {"C": math.prod(shape)}, strict=False)


def _sizes(config: Config, axes: Names) -> dict[str, int]:
    return {axis: size for axis in axes if (size := config.get(_FIELDS[axis], 0)) > 0}


def _flatten(config: Config, axes: Names, order: Names | None = None) -> Spec:
    return Spec(Flatten(" ".join(order or axes)), axes, _sizes(config, axes), passes=1)


def _unflatten(config: Config, axes: Names) -> Spec:
    sizes = {axis: config[_FIELDS[axis]] for axis in axes}
    whole = {"C": math.prod(sizes.values())}
    return Spec(Unflatten(sizes=tuple(sizes.items())), ("C",), whole, passes=len(axes))


def _fold(config: Config) -> Spec:
    return Spec(None, config.axes(1), keeps="channels", time="fold", passes=1)


def _unfold(config: Config) -> Spec:
    return Spec(Permute(" ".join(config.axes(1))), ("C",), keeps="channels", time="unfold")


def _composable(config: Config) -> list[Spec]:
    specs = []
    for part in map(config.child, config["inputPreProcessors"]):
        try:
            specs += preprocessor_specs(part)
        except Unsupported as kind:
            config.findings.unsupported.append(str(kind))
    return specs


def _functions(*kinds: str) -> Callable[[Config], list[Spec]]:
    return lambda _: [Spec(chained(*map(Function, kinds)), keeps="channels")]


def _reshape(config: Config) -> list[Spec]:
    """That of Keras imports, or that of early releases, which passes arrays of the new rank."""
    if old := config.get("toShape"):
        return [reshaped(old[1:])._replace(passes=len(old) - 1)]
    shape = config["targetShape"][bool(config.get("hasMiniBatchDimension")) :]
    return [reshaped(shape, last=config.axes(1)[-1] == "C")]


def _keras_permute(config: Config) -> list[Spec]:
    order = [index for index in config["permutationIndices"] if index]
    axes = axes_of(len(order) - 1)
    return [Spec(Permute(" ".join(axes_at(axes, order))), axes), Spec(None, axes)]


def _keras_flatten(config: Config) -> list[Spec]:
    guess = {"C": abs(config["depth"]), "T": abs(config["tsLength"])}
    return [Spec(lambda axes: Flatten(" ".join(axes)), axes_of(1), guess, strict=False)]


def _volume(convert: Callable[[Config, Names], Spec], config: Config) -> list[Spec]:
    return [convert(config, config.axes(3))]


PREPROCESSORS: dict[str, Callable[[Config], list[Spec]]] = {
    "binomialsampling": _functions("binomial_sampling"),
    "cnn3dtofeedforward": partial(_volume, _flatten),
    "cnntofeedforward": lambda x: [_flatten(x, x.axes(2))],
    "cnntornn": lambda x: [_flatten(x, _PLANES), _unfold(x)],
    "composableinput": _composable,
    "feedforwardtocnn": lambda x: [_unflatten(x, _PLANES)],
    "feedforwardtocnn3d": partial(_volume, _unflatten),
    "feedforwardtornn": lambda x: [_unfold(x)],
    "kerasflattenrnn": _keras_flatten,
    "permute": _keras_permute,
    "reshape": _reshape,
    "rnntocnn": lambda x: [_fold(x), _unflatten(x, _PLANES)],
    "rnntofeedforward": lambda x: [_fold(x)],
    "tensorflowcnntofeedforward": lambda x: [_flatten(x, _PLANES, axes_of(2, last=True))],
    "unitvariance": _functions("unit_variance"),
    "zeromean": _functions("zero_mean"),
    "zeromeanandunitvariance": _functions("zero_mean", "unit_variance"),
    "zeromeanpre": _functions("zero_mean"),  # the class is ZeroMeanPrePreProcessor
}


ELEMENTWISE = {"Add": Add, "Subtract": Subtract, "Product": Multiply, "Average": Mean, "Max": Max}


def vertex_specs(config: Config) -> list[Spec]:
    if custom := config.custom():
        return [Spec(checked_layer(custom(config)))]
    if config.key("vertex") not in VERTICES:
        raise Unsupported(config.kind)
    return VERTICES[config.key("vertex")](config)


def _merge(config: Config) -> list[Spec]:
    """An axis beyond the rank, as Keras imports have, means the last."""
    axis = config.get("mergeAxis", 1)
    return [Spec(lambda axes: Concat(*axes_at(axes, [min(axis, len(axes))])), keeps="rank")]


def _elementwise(config: Config) -> list[Spec]:
    if config["op"] not in ELEMENTWISE:
        raise Unsupported(f"ElementWiseVertex with {config['op']}")
    return [Spec(ELEMENTWISE[config["op"]](), keeps="channels")]


def _subset(config: Config) -> list[Spec]:
    return [Spec(lambda axes: Slice(axes[0], config["from"], config["to"] + 1), keeps="rank")]


def _l2_normalize(config: Config) -> list[Spec]:
    dimensions, eps = config.get("dimension"), max(config.get("eps", 1e-8), 1e-18)

    def layer(axes: Names) -> Layer:
        chosen = axes_at(axes, dimensions) if dimensions else axes
        return L2Normalize(" ".join(chosen), eps)

    return [Spec(layer, keeps="channels")]


def _distance(config: Config) -> list[Spec]:
    def layer(axes: Names) -> Layer:
        square, root = Function("power", (2,)), Function("power", (0.5,))
        flat = Flatten(" ".join(axes)), Unflatten(C=1, All=None)
        return Compose(Subtract(), square, *flat, GlobalSumPool("All"), root)

    return [Spec(layer, keeps="channels")]


def _reshape_vertex(config: Config) -> list[Spec]:
    spec = reshaped(config["newShape"][1:], config.get("reshapeOrder", "c"))
    return [spec._replace(time="rows")]


def _on_time(layer: Layer) -> list[Spec]:
    return [Spec(layer, axes_of(1), keeps="channels", strict=False)]


VERTICES: dict[str, Callable[[Config], list[Spec]]] = {
    "attention": attention_vertex,
    "duplicatetotimeseries": lambda _: [Spec(Compose(RepeatTime(), Permute("C T")))],
    "elementwise": _elementwise,
    "l2": _distance,
    "l2normalize": _l2_normalize,
    "lasttimestep": lambda _: _on_time(LastStep()),
    "merge": _merge,
    "poolhelper": lambda _: [Spec(Crop(((1, 0), (1, 0))), axes_of(2), keeps="channels")],
    "reshape": _reshape_vertex,
    "reversetimeseries": lambda _: _on_time(ReverseTime()),
    "scale": lambda x: [Spec(Rescale(x["scaleFactor"]), keeps="channels")],
    "shift": lambda x: [Spec(Rescale(1, x["shiftFactor"]), keeps="channels")],
    "stack": lambda _: [Spec(Stack(), keeps="channels", time="rows")],
    "subset": _subset,
    "unstack": lambda x: [Spec(Unstack(x["stackSize"]), keeps="channels", time="rows")],
}
