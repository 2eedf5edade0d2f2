"""DL4J's InputPreProcessors as steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from netkiln.interop.dl4j.configs import Config, Names, Step, Unsupported, axes_at, axes_of, chained
from netkiln.interop.dl4j.functions import Function
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.module.layer import Layer, checked_layer

_FIELDS = {"C": "numChannels", "D": "inputDepth", "H": "inputHeight", "W": "inputWidth"}
_PLANES = axes_of(2)


def preprocessor_steps(config: Config) -> list[Step]:
    if custom := config.custom():
        return [Step(checked_layer(custom(config)))]
    key = config.key("preprocessor").removesuffix("processor")
    if key not in PREPROCESSORS:
        raise Unsupported(config.kind)
    return PREPROCESSORS[key](config)


def reshaped(shape: Sequence[int], order: str = "c", *, last: bool = False) -> Step:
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

    return Step(layer, ("C",), {} if -1 in shape else {"C": math.prod(shape)}, strict=False)


def _sizes(config: Config, axes: Names) -> dict[str, int]:
    return {axis: size for axis in axes if (size := config.get(_FIELDS[axis], 0)) > 0}


def _flatten(config: Config, axes: Names, order: Names | None = None) -> Step:
    return Step(Flatten(" ".join(order or axes)), axes, _sizes(config, axes), passes=1)


def _unflatten(config: Config, axes: Names) -> Step:
    sizes = {axis: config[_FIELDS[axis]] for axis in axes}
    whole = {"C": math.prod(sizes.values())}
    return Step(Unflatten(sizes=tuple(sizes.items())), ("C",), whole, passes=len(axes))


def _fold(config: Config) -> Step:
    return Step(None, config.axes(1), keeps="channels", time="fold", passes=1)


def _unfold(config: Config) -> Step:
    return Step(Permute(" ".join(config.axes(1))), ("C",), keeps="channels", time="unfold")


def _composable(config: Config) -> list[Step]:
    steps = []
    for part in map(config.child, config["inputPreProcessors"]):
        try:
            steps += preprocessor_steps(part)
        except Unsupported as kind:
            config.findings.unsupported.append(str(kind))
    return steps


def _functions(*kinds: str) -> Callable[[Config], list[Step]]:
    return lambda _: [Step(chained(*map(Function, kinds)), keeps="channels")]


def _reshape(config: Config) -> list[Step]:
    """That of Keras imports, or that of early releases, which passes arrays of the new rank."""
    if old := config.get("toShape"):
        return [reshaped(old[1:])._replace(passes=len(old) - 1)]
    shape = config["targetShape"][bool(config.get("hasMiniBatchDimension")) :]
    return [reshaped(shape, last=config.axes(1)[-1] == "C")]


def _keras_permute(config: Config) -> list[Step]:
    order = [index for index in config["permutationIndices"] if index]
    axes = axes_of(len(order) - 1)
    return [Step(Permute(" ".join(axes_at(axes, order))), axes), Step(None, axes)]


def _keras_flatten(config: Config) -> list[Step]:
    guess = {"C": abs(config["depth"]), "T": abs(config["tsLength"])}
    return [Step(lambda axes: Flatten(" ".join(axes)), axes_of(1), guess, strict=False)]


def _volume(convert: Callable[[Config, Names], Step], config: Config) -> list[Step]:
    return [convert(config, config.axes(3))]


PREPROCESSORS: dict[str, Callable[[Config], list[Step]]] = {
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
