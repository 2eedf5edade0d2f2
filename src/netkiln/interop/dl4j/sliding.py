"""DL4J's convolutions, pooling, padding, cropping and upsampling as specs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.dl4j.configs import Config, Names, Spec, Unsupported, axes_at, axes_of, chained
from netkiln.interop.dl4j.formulas import Function
from netkiln.layers.convolution import (
    Conv,
    ConvTranspose,
    DepthwiseConv,
    GlobalMaxPool,
    GlobalMeanPool,
    GlobalSumPool,
    MaxPool,
    MeanPool,
)
from netkiln.layers.shaping import Crop, Flatten, Pad, Permute, Unflatten, Upsample
from netkiln.layers.values import Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer
from netkiln.support.arguments import look_up

_PADDINGS = {"Same": "same", "Causal": "causal", "Truncate": None, "Strict": None}


def _each(config: Config, key: str, places: int, default: int | None = None) -> tuple[int, ...]:
    """One number for each axis. Layers along time store a second one, which may be anything."""
    value = config[key] if default is None else config.get(key, default)
    if isinstance(value, list) and len(value) < places:
        raise FormatError(f"The setting {key!r} needs {places} numbers, but is {value}.")
    return tuple(value[:places]) if isinstance(value, list) else (value,) * places


def _geometry(config: Config, places: int) -> dict[str, Any]:
    mode = look_up("convolutionMode", config.get("convolutionMode", "Truncate"), _PADDINGS)
    margins = _each(config, "padding", places, 0)
    stride, dilation = _each(config, "stride", places), _each(config, "dilation", places, 1)
    return {
        "window": _each(config, "kernelSize", places),
        "stride": stride if len(set(stride)) > 1 else stride[0],
        "dilation": dilation if len(set(dilation)) > 1 else dilation[0],
        "padding": mode or (margins if any(margins) else "valid"),
    }


def _bias(config: Config, name: str, size: int) -> dict[str, Any]:
    """It comes before the kernel in the file."""
    if bias := config.get("hasBias", True):
        config.parameter(name, (size,), role="bias")
    return {"bias": bias, "activation": config.named_activation()}


def _kernel(config: Config, name: str, shape: Sequence[int], channels: tuple[int, int]) -> None:
    """`channels` are the places of the input's and the output's channels in the stored shape."""
    config.parameter(name, shape, convert=lambda x: np.moveaxis(x, channels, (-2, -1)))


def _convolution(config: Config, places: int) -> Spec:
    filters = config["nout"]
    settings = _geometry(config, places) | _bias(config, "bias", filters)
    _kernel(config, "kernel", (filters, config["nin"], *settings["window"]), (1, 0))
    return config.spec(Conv(filters, **settings), config.axes(places))


def _deconvolution(config: Config, places: int) -> Spec:
    inputs, filters = config["nin"], config["nout"]
    settings = _geometry(config, places) | _bias(config, "bias", filters)
    if places == 2:
        _kernel(config, "kernel", (inputs, filters, *settings["window"]), (0, 1))
    else:
        _kernel(config, "kernel", (*settings["window"], filters, inputs), (4, 3))
    return config.spec(ConvTranspose(filters, **settings), config.axes(places))


def _depthwise(config: Config) -> Spec:
    inputs, multiplier = config["nin"], config.get("depthMultiplier", 1)
    settings = _geometry(config, 2) | _bias(config, "bias", inputs * multiplier)
    if config.is_before_beta3:
        _kernel(config, "kernel", (multiplier, inputs, *settings["window"]), (1, 0))
    else:
        config.parameter("kernel", (*settings["window"], inputs, multiplier))
    return config.spec(DepthwiseConv(multiplier=multiplier, **settings), config.axes(2))


def _separable(config: Config) -> Spec:
    inputs, filters, multiplier = config["nin"], config["nout"], config.get("depthMultiplier", 1)
    geometry, finish = _geometry(config, 2), _bias(config, "pointwise.bias", filters)
    _kernel(config, "depthwise.kernel", (multiplier, inputs, *geometry["window"]), (1, 0))
    _kernel(config, "pointwise.kernel", (filters, inputs * multiplier, 1, 1), (1, 0))
    depthwise = DepthwiseConv(multiplier=multiplier, bias=False, name="depthwise", **geometry)
    return config.spec(
        Compose(depthwise, Conv(filters, 1, name="pointwise", **finish)), config.axes(2)
    )


def _pooled(config: Config, largest: Layer, mean: Layer, total: Layer) -> Layer:
    kind = config["poolingType"]
    if kind == "PNORM":
        return Compose(
            Function("power", (config["pnorm"],)), total, Function("power", (1 / config["pnorm"],))
        )
    if kind not in ("MAX", "AVG", "SUM"):
        raise Unsupported(f"{kind} pooling")
    return {"MAX": largest, "AVG": mean, "SUM": total}[kind]


def _pooling(config: Config, places: int) -> Spec:
    geometry = _geometry(config, places)
    counts = places < 3 and config.get("avgPoolIncludePadInDivisor", True)
    mean = MeanPool(count_padding=counts and geometry["padding"] != "valid", **geometry)
    total = Compose(
        MeanPool(count_padding=True, **geometry), Rescale(math.prod(geometry["window"]))
    )
    layer = _pooled(config, MaxPool(**geometry), mean, total)
    return Spec(layer, config.axes(places), keeps="channels")


def _global_pooling(config: Config) -> Spec:
    dimensions = config.get("poolingDimensions")

    def layer(axes: Names) -> Layer:
        chosen = axes_at(axes, dimensions) if dimensions else list(axes[1:])
        over, kept = " ".join(chosen), [axis for axis in axes if axis not in chosen]
        pool = _pooled(config, GlobalMaxPool(over), GlobalMeanPool(over), GlobalSumPool(over))
        if config.get("collapseDimensions", True):
            return chained(pool, Flatten(kept[0]) if len(kept) == 1 and kept != ["C"] else None)
        ones = ((kept[0], None), *((axis, 1) for axis in chosen))
        return Compose(pool, Unflatten(axis=kept[0], sizes=ones), Permute(" ".join(axes)))

    guess = axes_of(len(dimensions), last=1 in dimensions) if dimensions else axes_of(1)
    return Spec(layer, guess, keeps="channels", strict=False)


def _margins(kind: type[Pad | Crop], key: str, config: Config, places: int) -> Spec:
    numbers = config[key]
    pairs = zip(numbers, numbers) if len(numbers) == places else zip(numbers[::2], numbers[1::2])
    return Spec(kind(tuple(pairs)), config.axes(places), keeps="channels")


def _upsampling(config: Config, places: int) -> Spec:
    return Spec(Upsample(_each(config, "size", places)), config.axes(places), keeps="channels")


def _by_rank(stem: str, translate: Callable[..., Spec]) -> dict[str, Callable[[Config], Spec]]:
    endings = {"1d": 1, "": 2, "2d": 2, "3d": 3}
    return {stem + ending: partial(translate, places=n) for ending, n in endings.items()}


RESIZING = {
    **_by_rank("cropping", partial(_margins, Crop, "cropping")),
    **_by_rank("upsampling", _upsampling),
    **_by_rank("zeropadding", partial(_margins, Pad, "padding")),
}

LAYERS: dict[str, Callable[[Config], Spec]] = {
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
