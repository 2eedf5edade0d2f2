"""Rules for convolutions, pooling and the other modules on images."""

from __future__ import annotations

from netkiln.errors import FormatError
from netkiln.interop.bigdl.builder import Activity, Builder, Rule
from netkiln.interop.bigdl.containers import fixed_size
from netkiln.interop.bigdl.modules import Module
from netkiln.layers.convolution import Conv, ConvTranspose, MaxPool, MeanPool
from netkiln.layers.normalization import LocalResponseNorm
from netkiln.layers.resizing import Crop, Pad, Upsample
from netkiln.layers.values import Rescale
from netkiln.module.layer import Node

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
