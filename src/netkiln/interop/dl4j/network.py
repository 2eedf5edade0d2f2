"""The configuration of either kind of network as a list of vertices, in the parameters' order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from netkiln.errors import FormatError
from netkiln.interop.dl4j.configs import Config, Fields, Findings, Spec, Unsupported
from netkiln.interop.dl4j.layers import layer_specs, preprocessor_specs, vertex_specs
from netkiln.interop.importing import warn_of_left_out
from netkiln.layers.shaping import Flatten
from netkiln.module.composite import claim
from netkiln.ops.operands import blaming
from netkiln.support.arguments import listing

MAX_VERTICES = 10_000


@dataclass
class Vertex:
    name: str
    inputs: list[str]
    findings: Findings
    specs: list[Spec] = field(default_factory=list)
    piece: int = 0
    """Which result it takes of a layer that gives several."""

    def add(self, translate: Callable[[Config], list[Spec]], data: Any, label: str = "") -> None:
        try:
            with blaming(self.name):
                specs = translate(Config(data, self.findings))
        except Unsupported as part:
            self.findings.unsupported.append(str(part))
        else:
            self.specs += (x._replace(label=label or x.label) for x in specs)

    def add_layer(self, fields: Any, preprocessor: Any) -> None:
        self.findings.settings = settings = Fields("layer's configuration", fields)
        if preprocessor:
            self.add(preprocessor_specs, preprocessor, "input")
        count = len(self.specs)
        self.add(layer_specs, settings["layer"])
        features = next((x.sizes.get("C") for x in self.specs[count:] if x.sizes), None)
        last = self.specs[count - 1] if count else Spec(None)
        if isinstance(last.layer, Flatten) and features not in (None, prod(last.sizes.values())):
            # Early releases never checked a preprocessor's sizes, so the weights decide.
            self.specs[count - 1] = last._replace(sizes={})


@dataclass
class Topology:
    configuration: Fields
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

    def warn(self) -> None:
        warn_of_left_out("DL4J", self.parts(lambda findings: findings.left_out))


def topology_of(data: Any) -> Topology:
    """What is not supported is among the findings of its vertices."""
    if not isinstance(data, dict) or not {"confs", "vertices"} & data.keys():
        raise FormatError("Its configuration is of no MultiLayerNetwork or ComputationGraph.")
    configuration = Fields("network", data)
    count = len(configuration.get("confs") or configuration.get("vertices") or ())
    if not 0 < count <= MAX_VERTICES:
        raise FormatError(f"It has {count:,} layers, but must have from 1 to {MAX_VERTICES:,}.")
    return (_chain if "confs" in data else _graph)(configuration)


def _chain(configuration: Fields) -> Topology:
    vertices: list[Vertex] = []
    taken: set[str] = set()
    preprocessors = configuration.get("inputPreProcessors", {}, dict)
    for index, settings in enumerate(configuration["confs"]):
        findings = Findings(configuration)
        name = claim(_layer_name(Config(settings.get("layer"), findings)) or f"layer{index}", taken)
        vertices.append(Vertex(name, [x.name for x in vertices[-1:]], findings))
        vertices[-1].add_layer(settings, preprocessors.get(str(index)))
    vertices[0].inputs = [claim("input", taken)]
    return Topology(configuration, vertices[0].inputs, vertices, [vertices[-1].name])


def _layer_name(config: Config) -> str | None:
    inner = config.get("underlying") or config.get("layer") or config.get("fwd")
    return config.get("layerName") or (_layer_name(config.child(inner)) if inner else None)


def _graph(configuration: Fields) -> Topology:
    inputs, wiring = configuration["networkInputs"], configuration["vertexInputs"]
    names = [*inputs, *(configured := configuration["vertices"])]
    if not inputs or not configuration["networkOutputs"] or len(set(names)) < len(names):
        raise FormatError("Its graph lacks inputs or outputs, or uses a name twice.")
    order = configuration.get("topologicalOrderStr") or list(topological_order(names, wiring))
    vertices, known = [], set(inputs)
    for name in (x for x in order if x not in inputs):
        vertex = Vertex(name, list(wiring.get(name, ())), Findings(configuration))
        with blaming(name):
            _translate(vertex, configured.get(name))
        if name in known or not vertex.inputs or not known.issuperset(vertex.inputs):
            raise FormatError(f"Its vertex {name!r} has no inputs, or comes before one of them.")
        vertices.append(vertex)
        known.add(name)
    if lost := [x for x in [*names, *configuration["networkOutputs"]] if x not in known]:
        raise FormatError(f"Its inputs do not lead to {listing(lost)}: a cycle, or a wrong name.")
    return Topology(configuration, inputs, vertices, configuration["networkOutputs"])


def topological_order(names: Sequence[str], wiring: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """DL4J's own order, which files before 1.0.0-beta do not state."""
    waiting = {name: set(wiring.get(name) or ()) for name in names}
    consumers: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        for feeder in waiting[name]:
            consumers.setdefault(feeder, []).append(number)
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
    config = Config(data, vertex.findings)
    key = "" if config.custom() else config.key("vertex")
    if key == "frozen":
        vertex.findings.frozen = True
        _translate(vertex, config["underlying"])
    elif key == "layer":
        vertex.add_layer(config["layerConf"], config.get("preProcessor"))
    elif key == "preprocessor":
        vertex.add(preprocessor_specs, config["preProcessor"])
    else:
        vertex.add(vertex_specs, data)
    if key == "attention" and len(vertex.inputs) != 3:
        raise FormatError(f"It takes queries, keys and values, but gets {listing(vertex.inputs)}.")
    if key == "duplicatetotimeseries":
        vertex.inputs.append(config["inputName"])
    if key == "unstack":
        vertex.piece, count = config["from"], config["stackSize"]
        if not 0 <= vertex.piece < count:
            raise FormatError(f"It takes piece {vertex.piece} of {count}, counted from 0.")
