"""DL4J's layers as steps. Each translation claims its parameters in the order of the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from netkiln.formats.dl4j import sliding
from netkiln.formats.dl4j.source import Names, Source, Step, Unsupported, axes_of, chained
from netkiln.ir.graph import Array
from netkiln.layers.activations import NAMED, PReLU
from netkiln.layers.base import Layer, checked_layer
from netkiln.layers.composite import Compose
from netkiln.layers.convolution import DepthwiseConv
from netkiln.layers.dense import Dense
from netkiln.layers.dropout import Dropout
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import BatchNorm, LayerNorm, LocalResponseNorm
from netkiln.layers.recurrent import LSTM, RNN, Bidirectional, Recurrent
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.layers.time import LastStep, MaskSteps, RepeatTime

TINY = 1e-20
"""In place of an epsilon of zero."""

MERGES = {"CONCAT": "concat", "ADD": "add", "MUL": "multiply", "AVERAGE": "mean"}


def layer_steps(source: Source) -> list[Step]:
    """The last step without a label is the layer itself."""
    if custom := source._custom():
        sizes = {"C": source["nin"]} if source.get("nin") else {}
        return [*_dropout(source), Step(checked_layer(custom(source)), sizes=sizes)]
    key = source._key("layer")
    for name in ("weightNoise", "constraints"):
        if source.get(name):
            source._findings.left_out.append(name)
    if key in WRAPPERS:
        return WRAPPERS[key](source)
    if key not in LAYERS:
        raise Unsupported(source.kind)
    if key.endswith(("output", "loss")):
        source._findings.output = source
    noise = [] if key in WITHOUT_DROPOUT else _dropout(source)
    return [*noise, *_with_logits(LAYERS[key](source), source)]


def _with_logits(step: Step, source: Source) -> list[Step]:
    """An output layer's softmax or sigmoid stands apart, so that a cut at its name gives logits."""
    layer = step.layer
    if source._findings.output is source and isinstance(layer, Dense):
        for name in {"softmax", "sigmoid"} & {layer.activation}:
            logits = step._replace(layer=replace(layer, activation=None))
            return [logits, Step(NAMED[name], label=name)]
    return [step]


def _dropout(source: Source) -> list[Step]:
    """DL4J gives the probability to keep a value of the layer's input."""
    keep, findings = source.get("dropOut") or 1, source._findings
    if source.get("idropout"):
        dropout = source._child(source["idropout"])
        if dropout.kind != "Dropout" or dropout.get("pschedule") or dropout.get("pSchedule"):
            findings.left_out.append(dropout.kind)
            return []
        keep = dropout["p"] or 1
    elif keep != 1 and findings.settings.get("useDropConnect"):
        findings.left_out.append("DropConnect")
        return []
    return [Step(Dropout(1 - keep), keeps="channels", label="dropout")] if keep != 1 else []


def _affine(source: Source, name: str | None, inputs: int, outputs: int, bias: bool = True) -> None:
    """`name` is the start of the weights' names."""
    source.parameter(None if name is None else f"{name}kernel", (inputs, outputs), "F")
    if bias:
        source.parameter(None if name is None else f"{name}bias", (outputs,), role="bias")


def _dense(source: Source) -> Step:
    inputs, units, bias = source["nin"], source["nout"], source.get("hasBias", True)
    if not source.get("hasLayerNorm"):
        _affine(source, "", inputs, units, bias)
        return _on_features(source, Dense(units, activation=source._activation(), bias=bias))
    _affine(source, "dense.", inputs, units, bias=False)
    if bias:
        source.parameter("norm.bias", (units,), role="bias")
    source.parameter("norm.scale", (units,), role="scale")
    parts = Dense(units, bias=False, name="dense"), LayerNorm(eps=TINY, bias=bias, name="norm")
    return _on_features(source, chained(*parts, source.activation()))


def _on_features(source: Source, layer: Layer) -> Step:
    return Step(layer, ("C",), {"C": source["nin"]})


def _on_steps(source: Source, layer: Layer) -> Step:
    return Step(layer, source._axes(1), {"C": source["nin"]})


def _center_loss(source: Source) -> Step:
    step = _dense(source)
    source.parameter(None, (source["nout"], source["nin"]), role="statistic")
    source._findings.left_out.append("center loss")
    return step


def _autoencoder(source: Source) -> Step:
    step = _dense(source)
    source.parameter(None, (source["nin"],), role="bias")
    return step


def _variational(source: Source) -> Step:
    """The encoder, up to the mean of the latent distribution."""
    sizes, latent = [source["nin"], *source["encoderLayerSizes"]], source["nout"]
    parts = []
    for index, (inputs, units) in enumerate(pairwise(sizes)):
        _affine(source, f"encoder_{index}.", inputs, units)
        parts.append(Dense(units, activation=source._activation(), name=f"encoder_{index}"))
    _affine(source, "mean.", sizes[-1], latent)
    _affine(source, None, sizes[-1], latent)
    width = _distribution_size(source._child(source["outputDistribution"]), source["nin"])
    sizes = [latent, *source["decoderLayerSizes"], width]
    for inputs, units in pairwise(sizes):
        _affine(source, None, inputs, units)
    mean = Dense(latent, activation=source._activation("pzxActivationFn"), name="mean")
    return _on_features(source, Compose(*parts, mean))


def _distribution_size(distribution: Source, features: int) -> int:
    key = distribution._key("reconstructiondistribution")
    if key == "composite":
        parts = map(distribution._child, distribution["reconstructionDistributions"])
        return sum(map(_distribution_size, parts, distribution["distributionSizes"]))
    if key not in ("gaussian", "bernoulli", "exponential", "losswrapper", "lossfunctionwrapper"):
        raise Unsupported(distribution.kind)
    return features * (2 if key == "gaussian" else 1)


def _embedding(source: Source, *, sequence: bool = False) -> Step:
    count, units, bias = source["nin"], source["nout"], source.get("hasBias", not sequence)
    source.parameter("table", (count, units), "F")
    if bias:
        source.parameter("bias", (units,), role="bias")
    table = Embedding(count, units, bias=bias, activation=source._activation())
    return Step(table, ("T",) if sequence else ("C",), {"C": 1})


def _embedding_sequence(source: Source) -> list[Step]:
    step = _embedding(source, sequence=True)
    order = Permute("T C" if source.get("outputFormat") == "NWC" else "C T")
    return [step, Step(order, label="order")]


def _elementwise_product(source: Source) -> Step:
    size = source["nin"]
    source.parameter("product.kernel", (1, size, 1))
    source.parameter("product.bias", (size,), role="bias")
    product = DepthwiseConv(1, axes="One", activation=source._activation(), name="product")
    return _on_features(source, Compose(Unflatten(C=None, One=1), product, Flatten("C One")))


def _prelu(source: Source) -> Step:
    shared = source.get("sharedAxes", [])
    axes = axes_of(len(source["inputShape"]) - 1)
    pairs = enumerate(zip(axes, source["inputShape"]), 1)
    sizes = {axis: size for place, (axis, size) in pairs if place not in shared}
    source.parameter("slope", tuple(sizes.values()), "F")
    return Step(PReLU(" ".join(sizes)), axes, sizes, "channels")


def _batch_norm(source: Source) -> Step:
    """DL4J stores an activation for it, but never applies it."""
    size = source["nout"]
    learns, gamma, beta = not source.get("lockGammaBeta"), source.get("gamma"), source.get("beta")
    if learns:
        source.parameter("scale", (size,), role="scale")
        source.parameter("bias", (size,), role="scale")
    elif gamma not in (None, 1) and beta:  # DL4J ignores either one alone
        raise Unsupported("BatchNormalization with a locked gamma and beta other than 1 and 0")
    eps = max(source.get("eps", 1e-5), TINY)

    def variance(stored: Array) -> Array:
        stored = stored.astype("float64")
        if source.get("useLogStd"):
            return np.power(100.0, stored)
        return np.maximum(stored - eps, 0) if source._is_early else stored  # those included eps

    source.parameter("mean", (size,), role="statistic")
    source.parameter("variance", (size,), role="statistic", convert=variance)
    momentum = 1 - source.get("decay", 0.9) if source.get("minibatch", True) else 1
    layer = BatchNorm(momentum=momentum, eps=eps, scale=learns, bias=learns)
    return Step(layer, sizes={"C": size}, keeps="channels")


def _response_norm(source: Source) -> Step:
    window = int(source["n"]) // 2 * 2 + 1
    layer = LocalResponseNorm(
        window, alpha=source["alpha"] * window, beta=source["beta"], k=source["k"]
    )
    return Step(layer, source._axes(2), keeps="channels")


def _activation(source: Source, places: int | None = None) -> Step:
    axes = None if places is None else source._axes(places)
    return Step(chained(source.activation()), axes, keeps="channels")


def _dropout_layer(source: Source) -> list[Step]:
    return [x._replace(label="") for x in _dropout(source)] or [Step(Compose(), keeps="channels")]


def _repeat(source: Source) -> Step:
    return Step(Compose(RepeatTime(source["n"]), Permute(" ".join(source._axes(1)))), ("C",))


def _simple_rnn(source: Source) -> Step:
    if source.get("hasLayerNorm"):
        raise Unsupported("SimpleRnn with layer normalization")
    units, bias = source["nout"], source.get("useBias", True)
    source.parameter("kernel", (source["nin"], units), "F")
    source.parameter("recurrent", (units, units), "F")
    if bias:
        source.parameter("bias", (units,), role="bias")
    return _on_steps(source, RNN(units, activation=source._activation(), bias=bias))


def _lstm(source: Source, *, peephole: bool = False) -> Step:
    units = source["nout"]

    def reordered(x: Array) -> Array:
        candidate, forget, output, input = np.split(x[..., : 4 * units], 4, -1)
        return np.concatenate([input, forget, candidate, output], -1)

    def recurrent(x: Array) -> dict[str, Array]:
        names = (f"{gate}_peephole" for gate in ("forget", "output", "input"))
        return {"recurrent": reordered(x), **dict(zip(names, x[:, 4 * units :].T))}

    source.parameter("kernel", (source["nin"], 4 * units), "F", convert=reordered)
    source._block((units, 4 * units + 3 * peephole), "F", "weight", recurrent)
    source.parameter("bias", (4 * units,), role="bias", convert=reordered)
    gate = source._activation("gateActivationFn") if source.get("gateActivationFn") else "sigmoid"
    layer = LSTM(units, activation=source._activation(), gate_activation=gate, peephole=peephole)
    return _on_steps(source, layer)


def _graves_bidirectional(source: Source) -> Step:
    data = {source.kind: source._fields}
    step, _ = (_lstm(source._child(data, x), peephole=True) for x in ("forward.", "backward."))
    assert isinstance(step.layer, Recurrent)
    return step._replace(layer=Bidirectional(step.layer, merge="add"))


def _bidirectional(source: Source) -> list[Step]:
    steps = layer_steps(source._child(source["fwd"], "forward."))
    layer_steps(source._child(source["bwd"], "backward."))
    if last := isinstance(steps[-1].layer, LastStep):
        steps.pop()
    inner = steps[-1].layer
    if not isinstance(inner, Recurrent):
        raise Unsupported(f"Bidirectional around {source._child(source['fwd']).kind}")
    both = Bidirectional(inner, merge=MERGES[source.get("mode", "CONCAT")], last=last)
    return [*steps[:-1], steps[-1]._replace(layer=both, label="")]


def _underlying(source: Source) -> list[Step]:
    return layer_steps(source._child(source.get("underlying") or source["layer"]))


def _frozen(source: Source) -> list[Step]:
    """DL4J runs a frozen layer as in prediction, so without its dropout."""
    source._findings.frozen = True
    steps = [x for x in _underlying(source) if not isinstance(x.layer, Dropout)]
    return steps or [Step(Compose(), keeps="channels")]


def _last_step(source: Source) -> list[Step]:
    return [*_underlying(source), Step(LastStep(), label="last")]


def _mask_zero(source: Source) -> list[Step]:
    steps = _underlying(source)
    axes: Names | None = next((x.axes for x in steps if x.axes), None)
    if isinstance(table := steps[0].layer, Embedding):
        padding = int(source.get("maskingValue", 0))
        return [steps[0]._replace(layer=replace(table, padding=padding)), *steps[1:]]
    mask = MaskSteps(source.get("maskingValue", 0))
    return [Step(mask, axes, keeps="channels", label="mask"), *steps]


def _time_distributed(source: Source) -> list[Step]:
    axes = source._axes(1)
    fold = Step(None, axes, keeps="channels", time="fold", label="steps")
    unfold = Step(Permute(" ".join(axes)), time="unfold", label="order")
    return [fold, *_underlying(source), unfold]


LAYERS: dict[str, Callable[[Source], Step]] = {
    "activation": _activation,
    "autoencoder": _autoencoder,
    "batchnormalization": _batch_norm,
    "centerlossoutput": _center_loss,
    "cnn3dloss": partial(_activation, places=3),
    "cnnloss": partial(_activation, places=2),
    "dense": _dense,
    "elementwisemult": _elementwise_product,
    "elementwisemultiplication": _elementwise_product,
    "embedding": _embedding,
    "gravesbidirectionallstm": _graves_bidirectional,
    "graveslstm": partial(_lstm, peephole=True),
    "localresponsenormalization": _response_norm,
    "loss": _activation,
    "lstm": _lstm,
    "mask": lambda _: Step(Compose(), keeps="channels"),  # masked positions count nowhere anyway
    "output": _dense,
    "prelu": _prelu,
    "repeatvector": _repeat,
    "rnnloss": partial(_activation, places=1),
    "rnnoutput": lambda x: _dense(x)._replace(axes=x._axes(1)),
    "simplernn": _simple_rnn,
    "variationalautoencoder": _variational,
    **sliding.LAYERS,
}

WRAPPERS: dict[str, Callable[[Source], list[Step]]] = {
    "bidirectional": _bidirectional,
    "dropout": _dropout_layer,
    "embeddingsequence": _embedding_sequence,
    "frozen": _frozen,
    "frozenlayerwithbackprop": _frozen,
    "lasttimestep": _last_step,
    "maskzero": _mask_zero,
    "timedistributed": _time_distributed,
}

WITHOUT_DROPOUT = {
    *("activation", "batchnormalization", "embedding", "localresponsenormalization", "mask"),
    *("loss", "rnnloss", "cnnloss", "cnn3dloss", "globalpooling", "repeatvector"),
    *sliding.RESIZING,
}
"""These inherit the network's dropout setting, but never apply it."""
