"""A DL4J zip as a model: the types of the inputs, which a file does not state, and the calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netkiln.checkpoint.variables import set_frozen
from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.interop.dl4j.archive import (
    NORMALIZER,
    PARAMETERS,
    Archive,
    Normalizer,
    opened,
    read_normalizer,
)
from netkiln.interop.dl4j.configs import Names, Spec, Unsupported
from netkiln.interop.dl4j.formulas import Shaped
from netkiln.interop.dl4j.layers import ELEMENTWISE
from netkiln.interop.dl4j.network import Topology, Vertex, topology_of
from netkiln.interop.dl4j.regularizing import regularized
from netkiln.interop.importing import Described, Inputs, by_name, example_sizes, give_weights
from netkiln.layers.convolution import GlobalSumPool
from netkiln.layers.embedding import Embedding
from netkiln.layers.merging import Concat
from netkiln.layers.shaping import Flatten, FoldTime, Permute, Unflatten, UnfoldTime
from netkiln.module.composite import Compose, claim
from netkiln.module.layer import Layer, Node, connect
from netkiln.module.store import abstract_init
from netkiln.support.trees import members
from netkiln.support.warning import warn


class Wire(NamedTuple):
    """Where DL4J folds time into the batch, T stays an axis here, which layers repeat over."""

    node: Node
    hidden: bool = False
    """Whether it has such an axis T, right after N."""
    folded: bool = False
    """Whether time had to be folded after all."""

    @property
    def axes(self) -> Names:
        return self.node.type.axes[1 + self.hidden :]


def input_sizes(network: Topology, name: str, axes: Names | None = None) -> dict[str, int | None]:
    """What the first specs after an input tell of its axes and their sizes."""
    consumers: dict[str, list[Vertex]] = {}
    for vertex in network.vertices:
        for source in vertex.inputs:
            consumers.setdefault(source, []).append(vertex)
    found = list(_first_specs(consumers, name))
    shaped = sorted((x for x, _, alike in found if x.axes and alike), key=lambda x: not x.strict)
    axes = axes or next((x.axes for x in shaped), None) or ("C",)
    sizes: dict[str, int | None] = dict.fromkeys(axes)
    for spec, channels, alike in reversed(found):
        if spec.passes != len(axes) and (spec.strict or spec.axes == axes):
            known = spec.sizes if alike and spec.axes == axes else {"C": spec.sizes.get("C")}
            fixed = {k: x for k, x in known.items() if x and k in axes and (channels or k != "C")}
            sizes |= fixed if spec is found[0][0] else {k: fixed[k] for k in fixed if k == "C"}
    return sizes


def _first_specs(
    consumers: Mapping[str, Sequence[Vertex]], name: str
) -> Iterator[tuple[Spec, bool, bool]]:
    """Each with whether it still sees the input's channels, and whether its axes."""
    queue, seen = [(name, True, True)], set()
    for source, had_channels, was_alike in queue:
        for vertex in consumers.get(source, ()):
            if vertex.name in seen:
                continue
            seen.add(vertex.name)
            channels, alike = had_channels, was_alike
            for spec in vertex.specs:
                if spec.others and (place := vertex.inputs.index(source)):
                    spec = spec._replace(sizes=spec.others[place - 1])
                yield spec, channels, alike
                if spec.keeps == "nothing":
                    break
                channels = channels and spec.keeps == "channels"
                alike = alike and not spec.axes
            else:
                queue.append((vertex.name, channels, alike))


class Wiring:
    """It names what it adds after the layer that needs it, as in "dense_input"."""

    def __init__(self, network: Topology) -> None:
        self._taken = {vertex.name for vertex in network.vertices}

    def call(self, layer: Layer, name: str, label: str, *wires: Wire, piece: int = 0) -> Wire:
        key = claim(f"{name}_{label}".lstrip("_"), self._taken) if label else name
        nodes = connect(replace(layer, name=key), [wire.node for wire in wires], key)
        return wires[0]._replace(node=members(nodes)[piece])

    def vertex(self, vertex: Vertex, wires: Sequence[Wire]) -> Wire:
        own = [index for index, spec in enumerate(vertex.specs) if not spec.label]
        for index, spec in enumerate(vertex.specs):
            label = spec.label or ("" if index == own[-1] else "part")
            wires = [self._spec(spec, vertex, label, wires)]
        return wires[0]

    def rows(self, wire: Wire, name: str) -> Wire:
        """With the batch as DL4J has it."""
        if not wire.hidden:
            return wire
        return Wire(self.call(FoldTime(time_major=True), name, "rows", wire).node, folded=True)

    def steps(self, wire: Wire, name: str) -> Wire:
        """As the sequences that DL4J's rows stand for, so that each example has its own target."""
        if not wire.hidden:
            return wire
        return Wire(self.call(Permute(" ".join([*wire.axes, "T"])), name, "steps", wire).node)

    def _spec(self, spec: Spec, vertex: Vertex, label: str, wires: Sequence[Wire]) -> Wire:
        name = vertex.name
        if spec.passes == len(wires[0].axes):
            return wires[0]
        if spec.time == "rows" or len({wire.hidden for wire in wires}) > 1:
            wires = [self.rows(wire, name) for wire in wires]
        first = wires[0]
        if spec.time == "unfold":
            first = self._with_time(first, name)
        elif spec.strict:
            first = self._fitted(first, spec, name)
        layer = spec.layer
        if spec.time == "fold":
            layer = Permute("T C")
        elif layer is not None and not isinstance(layer, Layer):
            layer = layer(first.axes)
        if layer is None:
            return first
        wires = [first, *wires[1:]]
        for place, sizes in enumerate(spec.others, 1):
            wires[place] = self._fitted(wires[place], spec._replace(sizes=sizes), name)
        if isinstance(layer, (Concat, *ELEMENTWISE.values())):
            wires[1:] = (self._shaped(wire, first.axes, {}, name) for wire in wires[1:])
        if type(layer) in ELEMENTWISE.values():
            layer, wires = self._broadcast(layer, wires, name)
        if not label:
            layer = regularized(layer, vertex.findings)
        result = self.call(layer, name, label, *wires, piece=vertex.piece)
        return result._replace(hidden=True) if spec.time == "fold" else result

    def _with_time(self, wire: Wire, name: str) -> Wire:
        """Rows that were never folded are sequences of one step."""
        if wire.folded:
            wire = self.call(UnfoldTime(time_major=True), name, "steps", wire)
        elif "T" not in wire.node.type.axes:
            wire = self.call(Unflatten(C=None, T=1), name, "steps", wire)
        return Wire(wire.node)

    def _fitted(self, wire: Wire, spec: Spec, name: str) -> Wire:
        """With the axes of a spec. Early files leave out preprocessors that they need."""
        axes = spec.axes or wire.axes
        if isinstance(spec.layer, Embedding) and len(wire.axes) == 2:
            return wire  # ids as (1, T)
        if axes == ("C",) and "T" in wire.axes:
            axes = wire.axes if wire.axes[1:] else axes
        elif axes == ("C",) and wire.axes[1:]:
            wire = self.call(Flatten(" ".join(wire.axes)), name, "flat", wire)
        elif len(axes) == 2 and len(wire.axes) == 1:
            wire = self.call(Permute(" ".join(axes)), name, "order", self._with_time(wire, name))
        return self._shaped(wire, axes, spec.sizes, name)

    def _shaped(self, wire: Wire, axes: Names, sizes: Mapping[str, int], name: str) -> Wire:
        """A size that may vary is fixed, and so checked at each call."""
        given = dict(zip(axes, wire.node.type.shape[1 + wire.hidden :]))
        channels = given.get("C") and sizes.get("C")
        if len(wire.axes) != len(axes) or (channels and channels != given["C"]):
            wanted = ", ".join(f"{x}={sizes[x]}" if x in sizes else x for x in axes)
            raise FormatError(f"{name!r} takes (N, {wanted}), but gets {wire.node.type}.")
        fixed = {axis: None if given[axis] else sizes.get(axis) for axis in axes}
        if axes == wire.axes and not any(fixed.values()):
            return wire
        return self.call(Shaped(tuple(fixed.items())), name, "shape", wire)

    def _broadcast(self, layer: Layer, wires: list[Wire], name: str) -> tuple[Layer, list[Wire]]:
        """DL4J repeats an axis of size one, where these layers repeat a missing one."""
        axes = wires[0].node.type.axes
        wide = {k for wire in wires for k, size in wire.node.type.sizes.items() if size != 1}
        ones = [
            [k for k, size in x.node.type.sizes.items() if size == 1 and k in wide] for x in wires
        ]
        if not any(ones):
            return layer, wires
        return Compose(layer, Permute(" ".join(x for x in axes if x != BATCH))), [
            self.call(GlobalSumPool(" ".join(dropped)), name, "squeeze", wire) if dropped else wire
            for wire, dropped in zip(wires, ones)
        ]


class Loaded(NamedTuple):
    model: Model
    network: Topology
    normalizer: Normalizer


def load_dl4j(path: Path, inputs: Inputs = None, normalize: bool = True) -> Model:
    with opened(path) as archive:
        model, network, _ = read_model(archive, inputs, normalize)
    network.warn()
    return model


def read_model(
    archive: Archive, inputs: Inputs = None, normalize: bool = True, *, for_training: bool = False
) -> Loaded:
    """`for_training` keeps time as an axis of an output where DL4J folds it into the batch."""
    network, normalizer = _supported(archive, normalize)
    parameters = archive.vector(PARAMETERS, [network.size])
    if normalize and archive.has("preprocessor.bin"):
        warn("The Java object preprocessor.bin is never opened. Prepare the data as it did.")
    is_wide = parameters.itemsize == 8 or network.configuration.get("dataType") == "DOUBLE"
    dtype = "float64" if is_wide else "float32"
    with abstract_init():
        ports = _inputs(network, by_name(inputs, network.inputs), normalizer)
        model = Model(ports, _outputs(network, ports, normalizer, for_training), dtype=dtype)
    arrays, frozen, used = {}, [], set(graph_of(model).calls.values())
    for vertex in network.vertices:
        for block in vertex.findings.blocks:
            run, parameters = np.split(parameters, [block.size])
            for name, array in block.arrays(run).items() if vertex.name in used else ():
                arrays[f"{vertex.name}.{name}"] = array
                if vertex.findings.frozen:
                    frozen.append(f"{vertex.name}.{name}")
    give_weights(model, arrays)
    set_frozen(model.variables, frozen)
    return Loaded(model, network, normalizer)


def _supported(archive: Archive, normalize: bool) -> tuple[Topology, Normalizer]:
    """Both parts of a model, or one error for all that either cannot be read."""
    network, normalizer = topology_of(archive.configuration()), Normalizer()
    parts, remedies = [], []
    if layers := network.parts(lambda findings: findings.unsupported):
        parts.append(layers)
        remedies.append("nk.dl4j.register adds a layer for a Java class.")
    try:
        if normalize and archive.has(NORMALIZER):
            with archive.entry(NORMALIZER) as entry:
                normalizer = read_normalizer(entry)
    except Unsupported as kind:
        parts.append(f"the normalizer ({kind})")
        remedies.append("nk.dl4j.load(path, normalize=False) leaves scaling the data to you.")
    if parts:
        listed = ", ".join(parts)
        raise FormatError(
            f"It has parts that netkiln does not support: {listed}. {' '.join(remedies)}"
        )
    return network, normalizer


def _inputs(
    network: Topology, given: Mapping[str, Described], normalizer: Normalizer
) -> dict[str, Input]:
    inputs = {}
    for position, name in enumerate(network.inputs):
        if isinstance(chosen := given.get(name), Input):
            inputs[name] = chosen
            continue
        own = {} if chosen is None else example_sizes(chosen)
        sizes = input_sizes(network, name, tuple(own)) | {k: x for k, x in own.items() if x}
        scaling = normalizer.inputs.get(position)
        if scaling and scaling.shift.size > 1 and sizes.get("C", 1) is None:
            sizes["C"] = scaling.shift.size
        inputs[name] = Input(name=name, **sizes)  # type: ignore[arg-type]
    return inputs


def _outputs(
    network: Topology, inputs: dict[str, Input], normalizer: Normalizer, keeps_time: bool
) -> Node | dict[str, Node]:
    is_whole = normalizer.is_partial or len(normalizer.inputs) in (0, len(inputs))
    if not is_whole or not normalizer.inputs.keys() <= set(range(len(inputs))):
        raise FormatError(
            f"Its normalizer is for the inputs {list(normalizer.inputs)}, but it has {len(inputs)}."
        )
    wiring, wires = Wiring(network), {name: Wire(node) for name, node in inputs.items()}
    for position, scaling in normalizer.inputs.items():
        name = network.inputs[position]
        wires[name] = wiring.call(scaling.layer(), "", "normalizer", wires[name])
    for vertex in network.vertices:
        wires[vertex.name] = wiring.vertex(vertex, [wires[name] for name in vertex.inputs])
    outputs = {}
    for position, name in enumerate(network.outputs):
        wire = (wiring.steps if keeps_time else wiring.rows)(wires[name], name)
        if position in normalizer.outputs:
            wire = wiring.call(normalizer.outputs[position].inverse().layer(), name, "labels", wire)
        outputs[name] = wire.node
    return outputs if len(outputs) > 1 else wire.node
