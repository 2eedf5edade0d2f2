"""The configuration of either kind of network as a list of vertices, in the parameters' order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from netkiln.arguments import listing
from netkiln.errors import FormatError
from netkiln.formats.dl4j.functions import Function
from netkiln.formats.dl4j.layers import layer_steps
from netkiln.formats.dl4j.preprocessors import preprocessor_steps, reshaped
from netkiln.formats.dl4j.source import Findings, Names, Source, Step, Unsupported, axes_of
from netkiln.layers.base import Layer, checked_layer
from netkiln.layers.composite import Compose
from netkiln.layers.global_pools import GlobalSumPool
from netkiln.layers.labels import blaming
from netkiln.layers.merging import Add, Concat, Max, Mean, Multiply, Stack, Subtract, Unstack
from netkiln.layers.naming import claim
from netkiln.layers.resizing import Crop, Slice
from netkiln.layers.shaping import Flatten, Permute, Unflatten
from netkiln.layers.time import LastStep, RepeatTime, ReverseTime
from netkiln.layers.values import L2Normalize, Rescale

MAX_VERTICES = 10_000

ELEMENTWISE = {"Add": Add, "Subtract": Subtract, "Product": Multiply, "Average": Mean, "Max": Max}


@dataclass
class Vertex:
    name: str
    inputs: list[str]
    findings: Findings
    steps: list[Step] = field(default_factory=list)
    piece: int = 0
    """Which result it takes of a layer that gives several."""

    def add(self, translate: Callable[[Source], list[Step]], data: Any, label: str = "") -> None:
        try:
            with blaming(self.name):
                steps = translate(Source(data, self.findings))
        except Unsupported as part:
            self.findings.unsupported.append(str(part))
        else:
            self.steps += (x._replace(label=label or x.label) for x in steps)

    def add_layer(self, settings: Mapping[str, Any], preprocessor: Any) -> None:
        self.findings.settings = settings
        if preprocessor:
            self.add(preprocessor_steps, preprocessor, "input")
        count = len(self.steps)
        self.add(layer_steps, settings["layer"])
        features = next((x.sizes.get("C") for x in self.steps[count:] if x.sizes), None)
        last = self.steps[count - 1] if count else Step(None)
        if isinstance(last.layer, Flatten) and features not in (None, prod(last.sizes.values())):
            # Early releases never checked a preprocessor's sizes, so the weights decide.
            self.steps[count - 1] = last._replace(sizes={})


@dataclass
class Network:
    configuration: Mapping[str, Any]
    inputs: list[str]
    vertices: list[Vertex]
    outputs: list[str]

    @property
    def size(self) -> int:
        return sum(block.size for x in self.vertices for block in x.findings.blocks)

    def parts(self, chosen: Callable[[Findings], Sequence[str]]) -> str:
        """Some of the findings in words, by the names of their layers."""
        found = ((x.name, dict.fromkeys(chosen(x.findings))) for x in self.vertices)
        return ", ".join(f"{name!r} ({', '.join(kinds)})" for name, kinds in found if kinds)

    def warn(self, chosen: Callable[[Findings], Sequence[str]]) -> None:
        if parts := self.parts(chosen):
            message = f"Training will differ from DL4J's, since these are left out: {parts}."
            warnings.warn(message, stacklevel=2)


def network_of(configuration: Any) -> Network:
    if not isinstance(configuration, dict) or not {"confs", "vertices"} & configuration.keys():
        raise FormatError("Its configuration is of no MultiLayerNetwork or ComputationGraph.")
    count = len(configuration.get("confs") or configuration.get("vertices") or ())
    if not 0 < count <= MAX_VERTICES:
        raise FormatError(f"It has {count:,} layers, but must have from 1 to {MAX_VERTICES:,}.")
    network = (_chain if "confs" in configuration else _graph)(configuration)
    if parts := network.parts(lambda findings: findings.unsupported):
        raise FormatError(
            f"It has parts that netkiln does not support: {parts}. nk.dl4j.register adds a layer "
            "for a Java class."
        )
    return network


def _chain(configuration: Mapping[str, Any]) -> Network:
    vertices: list[Vertex] = []
    taken: set[str] = set()
    preprocessors = dict(configuration.get("inputPreProcessors") or {})
    for index, settings in enumerate(configuration["confs"]):
        findings = Findings(configuration)
        name = claim(_layer_name(Source(settings["layer"], findings)) or f"layer{index}", taken)
        vertices.append(Vertex(name, [x.name for x in vertices[-1:]], findings))
        vertices[-1].add_layer(settings, preprocessors.pop(str(index), None))
    vertices[0].inputs = [claim("input", taken)]
    return Network(configuration, vertices[0].inputs, vertices, [vertices[-1].name])


def _layer_name(source: Source) -> str | None:
    inner = source.get("underlying") or source.get("layer") or source.get("fwd")
    return source.get("layerName") or (_layer_name(source._child(inner)) if inner else None)


def _graph(configuration: Mapping[str, Any]) -> Network:
    inputs, wiring = configuration["networkInputs"], configuration["vertexInputs"]
    names = [*inputs, *configuration["vertices"]]
    order = configuration.get("topologicalOrderStr") or list(topological_order(names, wiring))
    vertices, known = [], set(inputs)
    for name in (x for x in order if x not in inputs):
        vertex = Vertex(name, list(wiring[name]), Findings(configuration))
        if name in known or not known.issuperset(vertex.inputs):
            raise FormatError(f"Its order of vertices has {name!r} in the wrong place.")
        _translate(vertex, configuration["vertices"][name])
        vertices.append(vertex)
        known.add(name)
    if lost := [x for x in [*names, *configuration["networkOutputs"]] if x not in known]:
        raise FormatError(f"Its inputs do not lead to {listing(lost)}: a cycle, or a wrong name.")
    return Network(configuration, inputs, vertices, configuration["networkOutputs"])


def topological_order(names: Sequence[str], wiring: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """DL4J's own order, which files before 1.0.0-beta do not state."""
    waiting = {name: set(wiring.get(name) or ()) for name in names}
    consumers: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        for source in waiting[name]:
            consumers.setdefault(source, []).append(number)
    queue = [name for name in names if not waiting[name]]
    for name in queue:
        yield name
        numbers, buckets = consumers.get(name, []), 16
        while len(numbers) > 0.75 * buckets:  # they come out of a Java HashSet
            buckets *= 2
        for _, number in sorted((number % buckets, number) for number in numbers):
            waiting[names[number]].remove(name)
            if not waiting[names[number]]:
                queue.append(names[number])


def _translate(vertex: Vertex, data: Any) -> None:
    source = Source(data, vertex.findings)
    key = "" if source._custom() else source._key("vertex")
    if key == "frozen":
        vertex.findings.frozen = True
        _translate(vertex, source["underlying"])
    elif key == "layer":
        vertex.add_layer(source["layerConf"], source.get("preProcessor"))
    elif key == "preprocessor":
        vertex.add(preprocessor_steps, source["preProcessor"])
    else:
        vertex.add(_vertex_steps, data)
    if key == "duplicatetotimeseries":
        vertex.inputs.append(source["inputName"])
    if key == "unstack":
        vertex.piece = source["from"]


def _vertex_steps(source: Source) -> list[Step]:
    if custom := source._custom():
        return [Step(checked_layer(custom(source)))]
    if source._key("vertex") not in VERTICES:
        raise Unsupported(source.kind)
    return VERTICES[source._key("vertex")](source)


def _merge(source: Source) -> list[Step]:
    """An axis beyond the rank, as Keras imports have, means the last."""
    axis = source.get("mergeAxis", 1)
    return [Step(lambda axes: Concat(("N", *axes)[min(axis, len(axes))]), keeps="rank")]


def _elementwise(source: Source) -> list[Step]:
    if source["op"] not in ELEMENTWISE:
        raise Unsupported(f"ElementWiseVertex with {source['op']}")
    return [Step(ELEMENTWISE[source["op"]](), keeps="channels")]


def _subset(source: Source) -> list[Step]:
    return [Step(lambda axes: Slice(axes[0], source["from"], source["to"] + 1), keeps="rank")]


def _l2_normalize(source: Source) -> list[Step]:
    dimensions, eps = source.get("dimension"), max(source.get("eps", 1e-8), 1e-18)

    def layer(axes: Names) -> Layer:
        chosen = [("N", *axes)[x] for x in dimensions] if dimensions else axes
        return L2Normalize(" ".join(chosen), eps)

    return [Step(layer, keeps="channels")]


def _distance(source: Source) -> list[Step]:
    def layer(axes: Names) -> Layer:
        square, root = Function("power", (2,)), Function("power", (0.5,))
        flat = Flatten(" ".join(axes)), Unflatten(C=1, All=None)
        return Compose(Subtract(), square, *flat, GlobalSumPool("All"), root)

    return [Step(layer, keeps="channels")]


def _reshape(source: Source) -> list[Step]:
    step = reshaped(source["newShape"][1:], source.get("reshapeOrder", "c"))
    return [step._replace(time="rows")]


def _on_time(layer: Layer) -> list[Step]:
    return [Step(layer, axes_of(1), keeps="channels", strict=False)]


VERTICES: dict[str, Callable[[Source], list[Step]]] = {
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
