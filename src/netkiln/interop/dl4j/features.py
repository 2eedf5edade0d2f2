"""DL4J's dense, recurrent and attention layers as specs. Each claims its parameters in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from netkiln.interop.dl4j.configs import Config, Spec, Unsupported, axes_of, chained
from netkiln.interop.dl4j.formulas import (
    TINY,
    Attention,
    BatchNorm,
    LearnedAttention,
    RecurrentAttention,
)
from netkiln.ir.graph import Array
from netkiln.layers.activations import PReLU
from netkiln.layers.convolution import DepthwiseConv
from netkiln.layers.dense import Dense
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import LayerNorm, LocalResponseNorm
from netkiln.layers.recurrent import LSTM, RNN, Bidirectional, Recurrent, RepeatTime
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.layers.values import Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer


def batch_norm(config: Config) -> Spec:
    """DL4J stores an activation for it, but never applies it."""
    size, learns = config["nout"], not config.get("lockGammaBeta")
    gamma, beta = config.get("gamma", 1), config.get("beta", 0)
    has_constants = not learns and gamma != 1 and beta != 0  # DL4J ignores either one alone
    if learns:
        config.parameter("scale", (size,), role="scale")
        config.parameter("bias", (size,), role="scale")

    def variance(stored: Array) -> Array:
        return np.power(100.0, stored.astype("float64")) if config.get("useLogStd") else stored

    prefix = "norm." if has_constants else ""
    config.parameter(f"{prefix}mean", (size,), role="statistic")
    config.parameter(f"{prefix}variance", (size,), role="statistic", convert=variance)
    forgets = config.is_before_beta3 and not config.get("minibatch", True)  # later ones ignore it
    layer: Layer = BatchNorm(
        momentum=1 if forgets else 1 - config.get("decay", 0.9),
        eps=max(config.get("eps", 1e-5), TINY),
        scale=learns,
        bias=learns,
        holds_eps=config.is_before_beta2,
    )
    if has_constants:
        layer = Compose(replace(layer, name="norm"), Rescale(gamma, beta))
    return Spec(layer, sizes={"C": size}, keeps="channels")


def _affine(config: Config, name: str | None, inputs: int, outputs: int, bias: bool = True) -> None:
    """`name` is the start of the weights' names."""
    config.parameter(None if name is None else f"{name}kernel", (inputs, outputs), "F")
    if bias:
        config.parameter(None if name is None else f"{name}bias", (outputs,), role="bias")


def _dense(config: Config) -> Spec:
    inputs, units, bias = config["nin"], config["nout"], config.get("hasBias", True)
    if not config.get("hasLayerNorm"):
        _affine(config, "", inputs, units, bias)
        return config.spec(Dense(units, activation=config.named_activation(), bias=bias))
    _affine(config, "dense.", inputs, units, bias=False)
    if bias:
        config.parameter("norm.bias", (units,), role="bias")
    config.parameter("norm.scale", (units,), role="scale")
    parts = Dense(units, bias=False, name="dense"), LayerNorm(eps=TINY, bias=bias, name="norm")
    return config.spec(chained(*parts, config.activation()))


def _center_loss(config: Config) -> Spec:
    spec = _dense(config)
    config.parameter(None, (config["nout"], config["nin"]), role="statistic")
    config.findings.left_out.append("center loss")
    return spec


def _autoencoder(config: Config) -> Spec:
    spec = _dense(config)
    config.parameter(None, (config["nin"],), role="bias")
    return spec


def _variational(config: Config) -> Spec:
    """The encoder, up to the mean of the latent distribution."""
    sizes, latent = [config["nin"], *config["encoderLayerSizes"]], config["nout"]
    parts = []
    for index, (inputs, units) in enumerate(pairwise(sizes)):
        _affine(config, f"encoder_{index}.", inputs, units)
        parts.append(Dense(units, activation=config.named_activation(), name=f"encoder_{index}"))
    _affine(config, "mean.", sizes[-1], latent)
    _affine(config, None, sizes[-1], latent)
    width = _distribution_size(config.child(config["outputDistribution"]), config["nin"])
    sizes = [latent, *config["decoderLayerSizes"], width]
    for inputs, units in pairwise(sizes):
        _affine(config, None, inputs, units)
    mean = Dense(latent, activation=config.named_activation("pzxActivationFn"), name="mean")
    return config.spec(Compose(*parts, mean))


def _distribution_size(distribution: Config, features: int) -> int:
    key = distribution.key("reconstructiondistribution")
    if key == "composite":
        parts = map(distribution.child, distribution["reconstructionDistributions"])
        return sum(map(_distribution_size, parts, distribution["distributionSizes"]))
    if key not in ("gaussian", "bernoulli", "exponential", "losswrapper", "lossfunctionwrapper"):
        raise Unsupported(distribution.kind)
    return features * (2 if key == "gaussian" else 1)


def _embedding(config: Config, *, sequence: bool = False) -> Spec:
    count, units, bias = config["nin"], config["nout"], config.get("hasBias", not sequence)
    config.parameter("table", (count, units), "F")
    if bias:
        config.parameter("bias", (units,), role="bias")
    table = Embedding(count, units, bias=bias, activation=config.named_activation())
    return Spec(table, ("T",) if sequence else ("C",), {"C": 1})


def embedding_sequence(config: Config) -> list[Spec]:
    spec = _embedding(config, sequence=True)
    order = Permute("T C" if config.get("outputFormat") == "NWC" else "C T")
    return [spec, Spec(order, label="order")]


def _elementwise_product(config: Config) -> Spec:
    size = config["nin"]
    config.parameter("product.kernel", (1, size, 1))
    config.parameter("product.bias", (size,), role="bias")
    product = DepthwiseConv(1, axes="One", activation=config.named_activation(), name="product")
    return config.spec(Compose(Unflatten(C=None, One=1), product, Flatten("C One")))


def _prelu(config: Config) -> Spec:
    shared = config.get("sharedAxes", [])
    axes = axes_of(len(config["inputShape"]) - 1)
    pairs = enumerate(zip(axes, config["inputShape"]), 1)
    sizes = {axis: size for place, (axis, size) in pairs if place not in shared}
    stored = [sizes.get(axis, 1) for axis in axes]
    config.parameter("slope", stored, "F", convert=lambda x: x.reshape(tuple(sizes.values())))
    return Spec(PReLU(" ".join(sizes)), axes, sizes, "channels")


def _response_norm(config: Config) -> Spec:
    window = int(config["n"]) // 2 * 2 + 1
    layer = LocalResponseNorm(
        window, alpha=config["alpha"] * window, beta=config["beta"], k=config["k"]
    )
    return Spec(layer, config.axes(2), keeps="channels")


def _activation(config: Config, places: int | None = None) -> Spec:
    axes = None if places is None else config.axes(places)
    return Spec(chained(config.activation()), axes, keeps="channels")


LAYERS: dict[str, Callable[[Config], Spec]] = {
    "activation": _activation,
    "autoencoder": _autoencoder,
    "batchnormalization": batch_norm,
    "centerlossoutput": _center_loss,
    "cnn3dloss": partial(_activation, places=3),
    "cnnloss": partial(_activation, places=2),
    "dense": _dense,
    "elementwisemult": _elementwise_product,
    "elementwisemultiplication": _elementwise_product,
    "embedding": _embedding,
    "localresponsenormalization": _response_norm,
    "loss": _activation,
    "mask": lambda _: Spec(Compose(), keeps="channels"),  # masked positions count nowhere anyway
    "output": _dense,
    "prelu": _prelu,
    "rnnloss": partial(_activation, places=1),
    "rnnoutput": lambda x: _dense(x)._replace(axes=x.axes(1)),
    "variationalautoencoder": _variational,
}


def _repeat(config: Config) -> Spec:
    return Spec(Compose(RepeatTime(config["n"]), Permute(" ".join(config.axes(1)))), ("C",))


def _simple_rnn(config: Config) -> Spec:
    if config.get("hasLayerNorm"):
        raise Unsupported("SimpleRnn with layer normalization")
    units, bias = config["nout"], config.get("useBias", True)
    config.parameter("kernel", (config["nin"], units), "F")
    config.parameter("recurrent", (units, units), "F")
    if bias:
        config.parameter("bias", (units,), role="bias")
    return config.spec(RNN(units, activation=config.named_activation(), bias=bias), config.axes(1))


def _lstm(config: Config, *, peephole: bool = False) -> Spec:
    units = config["nout"]

    def reordered(x: Array) -> Array:
        candidate, forget, output, input = np.split(x[..., : 4 * units], 4, -1)
        return np.concatenate([input, forget, candidate, output], -1)

    def recurrent(x: Array) -> dict[str, Array]:
        names = (f"{gate}_peephole" for gate in ("forget", "output", "input"))
        return {"recurrent": reordered(x), **dict(zip(names, x[:, 4 * units :].T))}

    config.parameter("kernel", (config["nin"], 4 * units), "F", convert=reordered)
    config.block((units, 4 * units + 3 * peephole), "F", "weight", recurrent)
    config.parameter("bias", (4 * units,), role="bias", convert=reordered)
    gate = (
        config.named_activation("gateActivationFn") if config.get("gateActivationFn") else "sigmoid"
    )
    layer = LSTM(
        units, activation=config.named_activation(), gate_activation=gate, peephole=peephole
    )
    return config.spec(layer, config.axes(1))


def _graves_bidirectional(config: Config) -> Spec:
    data = {config.kind: config.fields}
    spec, _ = (_lstm(config.child(data, x), peephole=True) for x in ("forward.", "backward."))
    assert isinstance(spec.layer, Recurrent)
    return spec._replace(layer=Bidirectional(spec.layer, merge="add"))


RECURRENT: dict[str, Callable[[Config], Spec]] = {
    "gravesbidirectionallstm": _graves_bidirectional,
    "graveslstm": partial(_lstm, peephole=True),
    "lstm": _lstm,
    "repeatvector": _repeat,
    "simplernn": _simple_rnn,
}


def _projections(config: Config, queries: int, keys: int, values: int) -> dict[str, Any]:
    """Claim them, for inputs of these sizes, and give the settings that all kinds have."""
    if not config["projectInput"]:
        return {}
    heads, size, units = config["nheads"], config["headSize"], config["nout"]

    def as_kernel(x: Array) -> Array:
        return x.reshape(heads * size, -1).T

    for name, inputs in (("query", queries), ("key", keys), ("value", values)):
        config.parameter(f"{name}.kernel", (heads, size, inputs), convert=as_kernel)
    config.parameter("output.kernel", (heads * size, units))
    return {"units": units, "heads": heads, "head_size": size}


def _self_attention(config: Config) -> Spec:
    settings = _projections(config, *[config["nin"]] * 3)
    return config.spec(Attention(**settings, scaled=config.get("scaled", True)), axes_of(1))


def _learned(config: Config) -> Spec:
    size, count = config["nin"], config["nqueries"]
    config.parameter("queries", (size, count), convert=lambda x: x.T)
    return config.spec(
        LearnedAttention(count=count, **_projections(config, *[size] * 3)), axes_of(1)
    )


def _recurrent_attention(config: Config) -> Spec:
    """The bias comes last, as in every SameDiff layer. Its leaky ReLU has a slope of 0."""
    size, units, bias = config["nin"], config["nout"], config.get("hasBias", True)
    config.parameter("kernel", (size, units))
    config.parameter("recurrent", (units, units))
    settings = _projections(config, units, size, size)
    if bias:
        config.parameter("bias", (units,), role="bias")
    is_leaky = config["activation"] == "LEAKYRELU"
    activation = "relu" if is_leaky else config.named_activation("activation")
    return config.spec(RecurrentAttention(**settings, activation=activation, bias=bias), axes_of(1))


def attention_vertex(config: Config) -> list[Spec]:
    queries, keys, values = (config[f"nin{x}"] for x in ("Queries", "Keys", "Values"))
    layer = Attention(**_projections(config, queries, keys, values))
    return [Spec(layer, axes_of(1), {"C": queries}, others=({"C": keys}, {"C": values}))]


ATTENTION: dict[str, Callable[[Config], Spec]] = {
    "learnedselfattention": _learned,
    "recurrentattention": _recurrent_attention,
    "selfattention": _self_attention,
}
