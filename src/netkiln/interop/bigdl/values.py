"""Rules for the BigDL modules that compute: on values, on vectors of features, and on images."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.bigdl.builder import Activity, Builder, Rule, axis_at, table, tensor
from netkiln.interop.bigdl.layers import WEIGHTED, Bilinear, Function, LookupTable, Weighted
from netkiln.interop.bigdl.modules import Module
from netkiln.interop.bigdl.structure import fixed_size
from netkiln.ir.graph import Array
from netkiln.layers import activations
from netkiln.layers.convolution import Conv, ConvTranspose, MaxPool, MeanPool
from netkiln.layers.dense import Dense, Dropout
from netkiln.layers.distance import Cosine, Euclidean, PairwiseDistance
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import BatchNorm, LocalResponseNorm
from netkiln.layers.shaping import Crop, Pad, Upsample
from netkiln.layers.values import Clip, Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, Node

UNCHANGED = ("Input", "Identity", "Contiguous", "Echo")


def _function(name: str, *keys: str) -> Callable[[Module], Layer]:
    return lambda m: Function(name, tuple(map(m.get, keys)))


def _dropout(m: Module) -> Layer:
    """Without `scale`, BigDL multiplies by 1 - p at inference in place of dividing in training."""
    rate = m.get("initP")
    return Dropout(rate) if m.get("scale") else Compose(Dropout(rate), Rescale(1 - rate))


ELEMENTWISE: dict[str, Callable[[Module], Layer]] = {
    "ReLU": lambda m: activations.ReLU(),
    "Tanh": lambda m: activations.Tanh(),
    "Sigmoid": lambda m: activations.Sigmoid(),
    "LeakyReLU": lambda m: activations.LeakyReLU(m.get("negval")),
    "ELU": lambda m: activations.ELU(m.get("alpha")),
    "ReLU6": lambda m: Clip(0, 6),
    "HardTanh": lambda m: Clip(m.get("minValue"), m.get("maxValue")),
    "Clamp": lambda m: Clip(m.get("minV"), m.get("maxV")),
    "MulConstant": lambda m: Rescale(m.get("scalar", "constant")),
    "AddConstant": lambda m: Rescale(1, m.get("constant_scalar")),
    "Negative": lambda m: Rescale(-1),
    "Dropout": _dropout,
    "Sqrt": lambda m: Function("power", (0.5, 1, 0)),
    "Square": lambda m: Function("power", (2, 1, 0)),
    "Power": _function("power", "power", "scale", "shift"),
    "Abs": _function("abs"),
    "Exp": _function("exp"),
    "Log": _function("log"),
    "HardSigmoid": _function("hard_sigmoid"),
    "LogSigmoid": _function("log_sigmoid"),
    "SoftPlus": _function("softplus", "beta"),
    "SoftSign": _function("softsign"),
    "HardShrink": _function("hard_shrink", "lambda"),
    "SoftShrink": _function("soft_shrink", "lambda"),
    "TanhShrink": _function("tanh_shrink"),
    "Threshold": _function("threshold", "th", "v"),
    "Masking": _function("masking", "maskValue"),
}


def linear_weights(m: Module) -> dict[str, Array]:
    units, has_bias = m.get("outputSize"), m.get("withBias", default=True)
    found = m.parameters(kernel=(units, m.get("inputSize")), bias=(units,) if has_bias else None)
    return found | {"kernel": found["kernel"].T}


def _vectors(b: Builder, x: Activity, size: int | None = None) -> Node:
    node = b.named(x, "N C")
    if size not in (None, node.type.shape[1]):
        raise FormatError(f"It takes {size} features, but gets {node.type}.")
    return node


def _pair(b: Builder, x: Activity) -> list[Node]:
    return [_vectors(b, item) for item in table(x, 2)]


def _linear(b: Builder, m: Module, x: Activity) -> Activity:
    weights = linear_weights(m)
    layer = Dense(m.get("outputSize"), bias="bias" in weights)
    return b.add(layer, _vectors(b, x, m.get("inputSize")), **weights)


def _euclidean(b: Builder, m: Module, x: Activity) -> Activity:
    inputs, count = m.get("inputSize"), m.get("outputSize")
    return b.add(Euclidean(count), _vectors(b, x, inputs), **m.parameters(centers=(inputs, count)))


def _cosine(b: Builder, m: Module, x: Activity) -> Activity:
    inputs, count = m.get("inputSize"), m.get("outputSize")
    rows = m.parameters(rows=(count, inputs))["rows"]
    return b.add(Cosine(count), _vectors(b, x, inputs), centers=rows.T)


def _bilinear(b: Builder, m: Module, x: Activity) -> Activity:
    layer = Bilinear(m.get("outputSize"), bias=m.get("biasRes"))
    shape = layer.units, m.get("inputSize1"), m.get("inputSize2")
    weights = m.parameters(kernel=shape, bias=(layer.units,) if layer.bias else None)
    return b.add(layer, *_pair(b, x), **weights)


def _batch_norm(b: Builder, m: Module, x: Activity) -> Activity:
    node = image(b, m, x) if m.kind.startswith("Spatial") else _vectors(b, x)
    size, is_affine = node.type.sizes["C"] or 1, m.get("affine")
    weights = m.parameters(scale=(size,), bias=(size,)) if is_affine else {}
    for name, key, first in (("mean", "runningMean", 0), ("variance", "runningVar", 1)):
        stored = m.array(key)  # without a scale, they are empty until the first batch
        weights[name] = np.full(size, first) if stored is None else stored
    layer = BatchNorm(momentum=m.get("momentum"), eps=m.get("eps"), scale=is_affine, bias=is_affine)
    return b.add(layer, node, **weights)


def _lookup_table(b: Builder, m: Module, x: Activity) -> Activity:
    """Ids count from 1. The rows start as BigDL leaves them once it has read them."""
    count, units, limit = m.get("nIndex"), m.get("nOutput"), m.get("maxNorm")
    rows = np.array(m.parameters(rows=(count, units))["rows"])
    layer, padding = Embedding(count, units), m.get("paddingValue", default=0)
    fixed = int(padding) - 1 if padding % 1 == 0 and 0 < padding <= count else None
    if fixed is not None and m.get("maskZero", default=False):
        rows[fixed] = 0
    if limit < sys.float_info.max:
        norms = np.linalg.norm(rows, m.get("normType"), axis=1, keepdims=True)
        rows = np.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
        layer = LookupTable(count, units, fixed=fixed, max_norm=limit, p=m.get("normType"))
    elif fixed is not None:
        layer = LookupTable(count, units, fixed=fixed)
    ids = b.named(x, "N" if len(tensor(x).type.axes) == 1 else "N T")
    return b.add(layer, b.aid(Rescale(1, -1), ids), table=rows)


def _weighted(b: Builder, m: Module, x: Activity, function: str, shape: list[int]) -> Activity:
    """The shape has the batch's axis or leaves it out, and sizes of 1 where the weight repeats."""
    (weight,), node = m.parameters(weight=tuple(shape)).values(), tensor(x)
    whole = [1, *shape] if len(shape) < len(node.type.axes) else shape
    axes = [axis for axis, size in zip(node.type.axes, whole) if size > 1]
    if [node.type.sizes[axis] for axis in axes] != [size for size in shape if size > 1]:
        raise FormatError(f"Its weight of the shape {tuple(shape)} does not fit {node.type}.")
    if function == "prelu":
        return b.add(activations.PReLU(" ".join(axes)), node, slope=weight.squeeze())
    weights = {WEIGHTED[function][0]: weight.squeeze()}
    return b.add(Weighted(function, " ".join(axes)), node, **weights)


def _prelu(b: Builder, m: Module, x: Activity) -> Activity:
    if count := m.get("nOutputPlane"):
        axis_at(x, 2 - len(tensor(x).type.axes) % 2)  # with an odd rank, it takes N for channels
    return _weighted(b, m, x, "prelu", [count or 1])


def _softmax(b: Builder, m: Module, x: Activity) -> Activity:
    """From `pos` on, BigDL sees a vector, a batch of them, an image or a batch of them."""
    if ".dllib." in m.message.type and "pos" not in m.attributes:  # 2.x came to take the last axis
        return b.add(activations.Softmax(axis_at(x, -1)), x)
    rank, start = len(tensor(x).type.axes), m.get("pos", default=1, kind=int)
    start += rank if start <= 0 else 0
    return b.add(activations.Softmax(axis_at(x, start + (rank - start) % 2)), x)


def _normalize(b: Builder, m: Module, x: Activity) -> Activity:
    node = image(b, m, x) if len(tensor(x).type.axes) == 4 else _vectors(b, x)
    return b.add(Function("normalize", (min(m.get("p"), sys.float_info.max), m.get("eps"))), node)


SAME = (-1, -1)
Margins = str | tuple[tuple[int, int], ...]


def image(b: Builder, m: Module, x: Activity) -> Node:
    return b.named(x, "N H W C" if m.channels_last else "N C H W")


def _convolution(b: Builder, m: Module, x: Activity) -> Activity:
    is_dilated = m.kind == "SpatialDilatedConvolution"
    window, stride = map(m.pair, ("k", "d") if is_dilated else ("kernel", "stride"))
    inputs, filters, groups = (
        m.get("nInputPlane"),
        m.get("nOutputPlane"),
        m.get("nGroup", default=1),
    )
    layer = Conv(
        filters,
        window,
        stride=stride,
        padding="same" if m.pair("pad") == SAME else m.pair("pad"),
        dilation=m.pair("dilation") if is_dilated else 1,
        groups=groups,
        bias=m.get("withBias", default=True),
    )
    shape = (*window, inputs, filters) if m.channels_last else (filters, inputs // groups, *window)
    weights = m.parameters(kernel=shape, bias=(filters,) if layer.bias else None)
    if not m.channels_last:
        weights["kernel"] = weights["kernel"].transpose(2, 3, 1, 0)
    return b.add(layer, image(b, m, x), **weights)


def _full_convolution(b: Builder, m: Module, x: Activity) -> Activity:
    inputs, filters, groups = m.get("nInputPlane"), m.get("nOutputPlane"), m.get("nGroup")
    layer = ConvTranspose(
        filters,
        m.pair("k"),
        stride=m.pair("d"),
        padding=m.pair("pad"),
        output_padding=m.pair("adj"),
        groups=groups,
        bias=not m.get("noBias"),
    )
    shape = (groups, inputs // groups, filters // groups, *m.pair("k"))
    weights = m.parameters(kernel=shape, bias=(filters,) if layer.bias else None)
    kernel = weights["kernel"].transpose(3, 4, 1, 0, 2)
    weights["kernel"] = kernel.reshape(*kernel.shape[:3], filters)
    return b.add(layer, image(b, m, x), **weights)


def _temporal_convolution(b: Builder, m: Module, x: Activity) -> Activity:
    inputs, filters, window = m.get("inputFrameSize"), m.get("outputFrameSize"), m.get("kernelW")
    weights = m.parameters(kernel=(filters, window, inputs), bias=(filters,))
    weights["kernel"] = weights["kernel"].transpose(1, 2, 0)
    return b.add(Conv(filters, window, stride=m.get("strideW")), b.named(x, "N T C"), **weights)


def _pool_margins(m: Module, window: tuple[int, int]) -> Margins:
    """Rounding up is padding at the end, though never so much that a window starts in it."""
    if m.pair("pad") == SAME:
        return "same"
    rounds_up, margins = m.get("ceil_mode", "ceilMode", default=False), []
    for taps, stride, pad in zip(window, m.pair("d"), m.pair("pad")):
        if rounds_up and stride > taps and not any(m.pair("pad")):
            raise FormatError("It rounds up with a stride beyond its window, so one may be empty.")
        margins.append((pad, min(pad + stride, taps) - 1 if rounds_up else pad))
    return tuple(margins)


def _max_pool(b: Builder, m: Module, x: Activity) -> Activity:
    layer = MaxPool(m.pair("k"), stride=m.pair("d"), padding=_pool_margins(m, m.pair("k")))
    return b.add(layer, image(b, m, x))


def _mean_pool(b: Builder, m: Module, x: Activity) -> Activity:
    node, window, counts = image(b, m, x), m.pair("k"), m.get("countIncludePad")
    if m.get("globalPooling", default=False):
        window = fixed_size(node, "H"), fixed_size(node, "W")
    margins = _pool_margins(m, window)
    if counts and not isinstance(margins, str) and any(end > start for start, end in margins):
        # Its own padding counts, but not what rounding up adds.
        node, counts = b.aid(Pad(m.pair("pad")), node), False
        margins = tuple((0, end - start) for start, end in margins)
    y = b.add(MeanPool(window, stride=m.pair("d"), padding=margins, count_padding=counts), node)
    return y if m.get("divide") else b.aid(Rescale(window[0] * window[1]), y)


def _temporal_max_pool(b: Builder, m: Module, x: Activity) -> Activity:
    window, stride = m.get("kW"), m.get("dW")
    return b.add(MaxPool(window, stride=window if stride == -1 else stride), b.named(x, "N T C"))


def _across_channels(b: Builder, m: Module, x: Activity) -> Activity:
    settings = {key: m.get(key) for key in ("alpha", "beta", "k")}
    return b.add(LocalResponseNorm(m.get("size"), **settings), image(b, m, x))


def _cropping(b: Builder, m: Module, x: Activity) -> Activity:
    return b.add(Crop((m.get("heightCrop"), m.get("widthCrop"))), image(b, m, x))


CONVOLUTIONS = ("SpatialConvolution", "SpatialShareConvolution", "SpatialDilatedConvolution")
RULES: dict[str, Rule] = {
    **dict.fromkeys(UNCHANGED, lambda b, m, x: x),
    **dict.fromkeys(ELEMENTWISE, lambda b, m, x: b.add(ELEMENTWISE[m.kind](m), x)),
    **dict.fromkeys(["BatchNormalization", "SpatialBatchNormalization"], _batch_norm),
    "Linear": _linear,
    "LookupTable": _lookup_table,
    "Euclidean": _euclidean,
    "Cosine": _cosine,
    "Bilinear": _bilinear,
    "PairwiseDistance": lambda b, m, x: b.add(PairwiseDistance(m.get("norm")), *_pair(b, x)),
    "CosineDistance": lambda b, m, x: b.add(Function("cosine"), *_pair(b, x)),
    "DotProduct": lambda b, m, x: b.add(Function("dot"), *_pair(b, x)),
    "CMul": lambda b, m, x: _weighted(b, m, x, "multiply", m.get("size", kind=list[int])),
    "CAdd": lambda b, m, x: _weighted(b, m, x, "add", m.get("size", kind=list[int])),
    "Mul": lambda b, m, x: _weighted(b, m, x, "multiply", [1]),
    "Add": lambda b, m, x: _weighted(b, m, _vectors(b, x), "add", [m.get("inputSize")]),
    "PReLU": _prelu,
    "Normalize": _normalize,
    "SoftMax": _softmax,
    "InternalSoftMax": lambda b, m, x: b.add(activations.Softmax(axis_at(x, -1)), x),
    "LogSoftMax": lambda b, m, x: b.add(activations.LogSoftmax(), _vectors(b, x)),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "SpatialFullConvolution": _full_convolution,
    "TemporalConvolution": _temporal_convolution,
    "SpatialMaxPooling": _max_pool,
    "SpatialAveragePooling": _mean_pool,
    "TemporalMaxPooling": _temporal_max_pool,
    "SpatialCrossMapLRN": _across_channels,
    "Cropping2D": _cropping,
    "UpSampling1D": lambda b, m, x: b.add(Upsample(m.get("length")), b.named(x, "N T C")),
    "UpSampling2D": lambda b, m, x: b.add(Upsample(m.get("size", kind=list[int])), image(b, m, x)),
}
