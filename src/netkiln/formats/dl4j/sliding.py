"""DL4J's convolutions, pooling, padding, cropping and upsampling as steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from netkiln.arguments import look_up
from netkiln.errors import FormatError
from netkiln.formats.dl4j.functions import Function
from netkiln.formats.dl4j.source import Names, Source, Step, Unsupported, axes_at, axes_of, chained
from netkiln.layers.base import Layer
from netkiln.layers.composite import Compose
from netkiln.layers.convolution import Conv, ConvTranspose, DepthwiseConv, MaxPool, MeanPool
from netkiln.layers.global_pools import GlobalMaxPool, GlobalMeanPool, GlobalSumPool
from netkiln.layers.resizing import Crop, Pad, Upsample
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.layers.values import Rescale

_PADDINGS = {"Same": "same", "Causal": "causal", "Truncate": None, "Strict": None}


def _each(source: Source, key: str, places: int, default: int | None = None) -> tuple[int, ...]:
    """One number for each axis. Layers along time store a second one, which may be anything."""
    value = source[key] if default is None else source.get(key, default)
    if isinstance(value, list) and len(value) < places:
        raise FormatError(f"The setting {key!r} needs {places} numbers, but is {value}.")
    return tuple(value[:places]) if isinstance(value, list) else (value,) * places


def _geometry(source: Source, places: int) -> dict[str, Any]:
    mode = look_up("convolutionMode", source.get("convolutionMode", "Truncate"), _PADDINGS)
    margins = _each(source, "padding", places, 0)
    stride, dilation = _each(source, "stride", places), _each(source, "dilation", places, 1)
    return {
        "window": _each(source, "kernelSize", places),
        "stride": stride if len(set(stride)) > 1 else stride[0],
        "dilation": dilation if len(set(dilation)) > 1 else dilation[0],
        "padding": mode or (margins if any(margins) else "valid"),
    }


def _bias(source: Source, name: str, size: int) -> dict[str, Any]:
    """It comes before the kernel in the file."""
    if bias := source.get("hasBias", True):
        source.parameter(name, (size,), role="bias")
    return {"bias": bias, "activation": source._activation()}


def _kernel(source: Source, name: str, shape: Sequence[int], channels: tuple[int, int]) -> None:
    """`channels` are the places of the input's and the output's channels in the stored shape."""
    source.parameter(name, shape, convert=lambda x: np.moveaxis(x, channels, (-2, -1)))


def _step(source: Source, layer: Layer, places: int) -> Step:
    return Step(layer, source._axes(places), {"C": source["nin"]})


def _convolution(source: Source, places: int) -> Step:
    filters = source["nout"]
    settings = _geometry(source, places) | _bias(source, "bias", filters)
    _kernel(source, "kernel", (filters, source["nin"], *settings["window"]), (1, 0))
    return _step(source, Conv(filters, **settings), places)


def _deconvolution(source: Source, places: int) -> Step:
    inputs, filters = source["nin"], source["nout"]
    settings = _geometry(source, places) | _bias(source, "bias", filters)
    if places == 2:
        _kernel(source, "kernel", (inputs, filters, *settings["window"]), (0, 1))
    else:
        _kernel(source, "kernel", (*settings["window"], filters, inputs), (4, 3))
    return _step(source, ConvTranspose(filters, **settings), places)


def _depthwise(source: Source) -> Step:
    inputs, multiplier = source["nin"], source.get("depthMultiplier", 1)
    settings = _geometry(source, 2) | _bias(source, "bias", inputs * multiplier)
    if source._is_early:
        _kernel(source, "kernel", (multiplier, inputs, *settings["window"]), (1, 0))
    else:
        source.parameter("kernel", (*settings["window"], inputs, multiplier))
    return _step(source, DepthwiseConv(multiplier=multiplier, **settings), 2)


def _separable(source: Source) -> Step:
    inputs, filters, multiplier = source["nin"], source["nout"], source.get("depthMultiplier", 1)
    geometry, finish = _geometry(source, 2), _bias(source, "pointwise.bias", filters)
    _kernel(source, "depthwise.kernel", (multiplier, inputs, *geometry["window"]), (1, 0))
    _kernel(source, "pointwise.kernel", (filters, inputs * multiplier, 1, 1), (1, 0))
    depthwise = DepthwiseConv(multiplier=multiplier, bias=False, name="depthwise", **geometry)
    return _step(source, Compose(depthwise, Conv(filters, 1, name="pointwise", **finish)), 2)


def _pooled(source: Source, largest: Layer, mean: Layer, total: Layer) -> Layer:
    kind = source["poolingType"]
    if kind == "PNORM":
        return Compose(
            Function("power", (source["pnorm"],)), total, Function("power", (1 / source["pnorm"],))
        )
    if kind not in ("MAX", "AVG", "SUM"):
        raise Unsupported(f"{kind} pooling")
    return {"MAX": largest, "AVG": mean, "SUM": total}[kind]


def _pooling(source: Source, places: int) -> Step:
    geometry = _geometry(source, places)
    counts = places < 3 and source.get("avgPoolIncludePadInDivisor", True)
    mean = MeanPool(count_padding=counts and geometry["padding"] != "valid", **geometry)
    total = Compose(
        MeanPool(count_padding=True, **geometry), Rescale(math.prod(geometry["window"]))
    )
    layer = _pooled(source, MaxPool(**geometry), mean, total)
    return Step(layer, source._axes(places), keeps="channels")


def _global_pooling(source: Source) -> Step:
    dimensions = source.get("poolingDimensions")

    def layer(axes: Names) -> Layer:
        chosen = axes_at(axes, dimensions) if dimensions else list(axes[1:])
        over, kept = " ".join(chosen), [axis for axis in axes if axis not in chosen]
        pool = _pooled(source, GlobalMaxPool(over), GlobalMeanPool(over), GlobalSumPool(over))
        if source.get("collapseDimensions", True):
            return chained(pool, Flatten(kept[0]) if len(kept) == 1 and kept != ["C"] else None)
        ones = ((kept[0], None), *((axis, 1) for axis in chosen))
        return Compose(pool, Unflatten(axis=kept[0], sizes=ones), Permute(" ".join(axes)))

    guess = axes_of(len(dimensions), last=1 in dimensions) if dimensions else axes_of(1)
    return Step(layer, guess, keeps="channels", strict=False)


def _margins(kind: type[Pad | Crop], key: str, source: Source, places: int) -> Step:
    numbers = source[key]
    pairs = zip(numbers, numbers) if len(numbers) == places else zip(numbers[::2], numbers[1::2])
    return Step(kind(tuple(pairs)), source._axes(places), keeps="channels")


def _upsampling(source: Source, places: int) -> Step:
    return Step(Upsample(_each(source, "size", places)), source._axes(places), keeps="channels")


def _by_rank(stem: str, translate: Callable[..., Step]) -> dict[str, Callable[[Source], Step]]:
    endings = {"1d": 1, "": 2, "2d": 2, "3d": 3}
    return {stem + ending: partial(translate, places=n) for ending, n in endings.items()}


RESIZING = {
    **_by_rank("cropping", partial(_margins, Crop, "cropping")),
    **_by_rank("upsampling", _upsampling),
    **_by_rank("zeropadding", partial(_margins, Pad, "padding")),
}

LAYERS: dict[str, Callable[[Source], Step]] = {
    **RESIZING,
    **_by_rank("convolution", _convolution),
    **_by_rank("pooling", _pooling),
    **_by_rank("subsampling", _pooling),
    "deconvolution2d": partial(_deconvolution, places=2),
    "deconvolution3d": partial(_deconvolution, places=3),
    "depthwiseconvolution2d": _depthwise,
    "globalpooling": _global_pooling,
    "separableconvolution2d": _separable,
}
