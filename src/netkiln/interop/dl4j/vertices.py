"""The vertices of a ComputationGraph that hold no layer, as steps."""

from __future__ import annotations

from collections.abc import Callable

from netkiln.interop.dl4j import attention
from netkiln.interop.dl4j.configs import Config, Names, Step, Unsupported, axes_at, axes_of
from netkiln.interop.dl4j.functions import Function
from netkiln.interop.dl4j.preprocessors import reshaped
from netkiln.layers.global_pools import GlobalSumPool
from netkiln.layers.merging import Add, Concat, Max, Mean, Multiply, Stack, Subtract, Unstack
from netkiln.layers.resizing import Crop, Slice
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.layers.time import LastStep, RepeatTime, ReverseTime
from netkiln.layers.values import L2Normalize, Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, checked_layer

ELEMENTWISE = {"Add": Add, "Subtract": Subtract, "Product": Multiply, "Average": Mean, "Max": Max}


def vertex_steps(config: Config) -> list[Step]:
    if custom := config.custom():
        return [Step(checked_layer(custom(config)))]
    if config.key("vertex") not in VERTICES:
        raise Unsupported(config.kind)
    return VERTICES[config.key("vertex")](config)


def _merge(config: Config) -> list[Step]:
    """An axis beyond the rank, as Keras imports have, means the last."""
    axis = config.get("mergeAxis", 1)
    return [Step(lambda axes: Concat(*axes_at(axes, [min(axis, len(axes))])), keeps="rank")]


def _elementwise(config: Config) -> list[Step]:
    if config["op"] not in ELEMENTWISE:
        raise Unsupported(f"ElementWiseVertex with {config['op']}")
    return [Step(ELEMENTWISE[config["op"]](), keeps="channels")]


def _subset(config: Config) -> list[Step]:
    return [Step(lambda axes: Slice(axes[0], config["from"], config["to"] + 1), keeps="rank")]


def _l2_normalize(config: Config) -> list[Step]:
    dimensions, eps = config.get("dimension"), max(config.get("eps", 1e-8), 1e-18)

    def layer(axes: Names) -> Layer:
        chosen = axes_at(axes, dimensions) if dimensions else axes
        return L2Normalize(" ".join(chosen), eps)

    return [Step(layer, keeps="channels")]


def _distance(config: Config) -> list[Step]:
    def layer(axes: Names) -> Layer:
        square, root = Function("power", (2,)), Function("power", (0.5,))
        flat = Flatten(" ".join(axes)), Unflatten(C=1, All=None)
        return Compose(Subtract(), square, *flat, GlobalSumPool("All"), root)

    return [Step(layer, keeps="channels")]


def _reshape(config: Config) -> list[Step]:
    step = reshaped(config["newShape"][1:], config.get("reshapeOrder", "c"))
    return [step._replace(time="rows")]


def _on_time(layer: Layer) -> list[Step]:
    return [Step(layer, axes_of(1), keeps="channels", strict=False)]


VERTICES: dict[str, Callable[[Config], list[Step]]] = {
    "attention": attention.vertex_steps,
    "duplicatetotimeseries": lambda _: [Step(Compose(RepeatTime(), Permute("C T")))],
    "elementwise": _elementwise,
    "l2": _distance,
    "l2normalize": _l2_normalize,
    "lasttimestep": lambda _: _on_time(LastStep()),
    "merge": _merge,
    "poolhelper": lambda _: [Step(Crop(((1, 0), (1, 0))), axes_of(2), keeps="channels")],
    "reshape": _reshape,
    "reversetimeseries": lambda _: _on_time(ReverseTime()),
    "scale": lambda x: [Step(Rescale(x["scaleFactor"]), keeps="channels")],
    "shift": lambda x: [Step(Rescale(1, x["shiftFactor"]), keeps="channels")],
    "stack": lambda _: [Step(Stack(), keeps="channels", time="rows")],
    "subset": _subset,
    "unstack": lambda x: [Step(Unstack(x["stackSize"]), keeps="channels", time="rows")],
}
