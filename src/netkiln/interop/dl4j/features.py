"""DL4J's layers on features as steps. Each claims its parameters in the order of the file."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from netkiln.interop.dl4j.batch_norm import batch_norm
from netkiln.interop.dl4j.configs import Config, Step, Unsupported, axes_of, chained
from netkiln.interop.dl4j.functions import TINY
from netkiln.layers.activations import PReLU
from netkiln.layers.convolution import DepthwiseConv
from netkiln.layers.dense import Dense
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import LayerNorm, LocalResponseNorm
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer


def _affine(config: Config, name: str | None, inputs: int, outputs: int, bias: bool = True) -> None:
    """`name` is the start of the weights' names."""
    config.parameter(None if name is None else f"{name}kernel", (inputs, outputs), "F")
    if bias:
        config.parameter(None if name is None else f"{name}bias", (outputs,), role="bias")


def _dense(config: Config) -> Step:
    inputs, units, bias = config["nin"], config["nout"], config.get("hasBias", True)
    if not config.get("hasLayerNorm"):
        _affine(config, "", inputs, units, bias)
        return _on_features(config, Dense(units, activation=config.named_activation(), bias=bias))
    _affine(config, "dense.", inputs, units, bias=False)
    if bias:
        config.parameter("norm.bias", (units,), role="bias")
    config.parameter("norm.scale", (units,), role="scale")
    parts = Dense(units, bias=False, name="dense"), LayerNorm(eps=TINY, bias=bias, name="norm")
    return _on_features(config, chained(*parts, config.activation()))


def _on_features(config: Config, layer: Layer) -> Step:
    return Step(layer, ("C",), {"C": config["nin"]})


def _center_loss(config: Config) -> Step:
    step = _dense(config)
    config.parameter(None, (config["nout"], config["nin"]), role="statistic")
    config.findings.left_out.append("center loss")
    return step


def _autoencoder(config: Config) -> Step:
    step = _dense(config)
    config.parameter(None, (config["nin"],), role="bias")
    return step


def _variational(config: Config) -> Step:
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
    return _on_features(config, Compose(*parts, mean))


def _distribution_size(distribution: Config, features: int) -> int:
    key = distribution.key("reconstructiondistribution")
    if key == "composite":
        parts = map(distribution.child, distribution["reconstructionDistributions"])
        return sum(map(_distribution_size, parts, distribution["distributionSizes"]))
    if key not in ("gaussian", "bernoulli", "exponential", "losswrapper", "lossfunctionwrapper"):
        raise Unsupported(distribution.kind)
    return features * (2 if key == "gaussian" else 1)


def _embedding(config: Config, *, sequence: bool = False) -> Step:
    count, units, bias = config["nin"], config["nout"], config.get("hasBias", not sequence)
    config.parameter("table", (count, units), "F")
    if bias:
        config.parameter("bias", (units,), role="bias")
    table = Embedding(count, units, bias=bias, activation=config.named_activation())
    return Step(table, ("T",) if sequence else ("C",), {"C": 1})


def embedding_sequence(config: Config) -> list[Step]:
    step = _embedding(config, sequence=True)
    order = Permute("T C" if config.get("outputFormat") == "NWC" else "C T")
    return [step, Step(order, label="order")]


def _elementwise_product(config: Config) -> Step:
    size = config["nin"]
    config.parameter("product.kernel", (1, size, 1))
    config.parameter("product.bias", (size,), role="bias")
    product = DepthwiseConv(1, axes="One", activation=config.named_activation(), name="product")
    return _on_features(config, Compose(Unflatten(C=None, One=1), product, Flatten("C One")))


def _prelu(config: Config) -> Step:
    shared = config.get("sharedAxes", [])
    axes = axes_of(len(config["inputShape"]) - 1)
    pairs = enumerate(zip(axes, config["inputShape"]), 1)
    sizes = {axis: size for place, (axis, size) in pairs if place not in shared}
    config.parameter("slope", tuple(sizes.values()), "F")
    return Step(PReLU(" ".join(sizes)), axes, sizes, "channels")


def _response_norm(config: Config) -> Step:
    window = int(config["n"]) // 2 * 2 + 1
    layer = LocalResponseNorm(
        window, alpha=config["alpha"] * window, beta=config["beta"], k=config["k"]
    )
    return Step(layer, config.axes(2), keeps="channels")


def _activation(config: Config, places: int | None = None) -> Step:
    axes = None if places is None else config.axes(places)
    return Step(chained(config.activation()), axes, keeps="channels")


LAYERS: dict[str, Callable[[Config], Step]] = {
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
    "mask": lambda _: Step(Compose(), keeps="channels"),  # masked positions count nowhere anyway
    "output": _dense,
    "prelu": _prelu,
    "rnnloss": partial(_activation, places=1),
    "rnnoutput": lambda x: _dense(x)._replace(axes=x.axes(1)),
    "variationalautoencoder": _variational,
}
