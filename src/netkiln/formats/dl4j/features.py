"""DL4J's layers on features as steps. Each claims its parameters in the order of the file."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from netkiln.formats.dl4j.source import Source, Step, Unsupported, axes_of, chained
from netkiln.ir.graph import Array
from netkiln.layers.activations import PReLU
from netkiln.layers.base import Layer
from netkiln.layers.composite import Compose
from netkiln.layers.convolution import DepthwiseConv
from netkiln.layers.dense import Dense
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import BatchNorm, LayerNorm, LocalResponseNorm
from netkiln.layers.shaping import Flatten, Permute, Unflatten

TINY = 1e-20
"""In place of an epsilon of zero."""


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


def embedding_sequence(source: Source) -> list[Step]:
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
    "localresponsenormalization": _response_norm,
    "loss": _activation,
    "mask": lambda _: Step(Compose(), keeps="channels"),  # masked positions count nowhere anyway
    "output": _dense,
    "prelu": _prelu,
    "rnnloss": partial(_activation, places=1),
    "rnnoutput": lambda x: _dense(x)._replace(axes=x._axes(1)),
    "variationalautoencoder": _variational,
}
