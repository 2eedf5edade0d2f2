"""A DL4J zip as a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netkiln.checkpoint.variables import set_frozen
from netkiln.errors import FormatError
from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.interop.dl4j.archive import NORMALIZER, PARAMETERS, Archive
from netkiln.interop.dl4j.configs import Unsupported
from netkiln.interop.dl4j.network import Network, network_of
from netkiln.interop.dl4j.normalizers import Normalizer, read_normalizer
from netkiln.interop.dl4j.wiring import Flow, Wiring, input_sizes
from netkiln.interop.importing import Described, Inputs, by_name, example_sizes, give_weights, warn
from netkiln.module.layer import Node
from netkiln.module.store import abstract_init


class Loaded(NamedTuple):
    model: Model
    network: Network
    normalizer: Normalizer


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
                frozen += [f"{vertex.name}.{name}"] * vertex.findings.frozen
    give_weights(model, arrays)
    set_frozen(model.variables, frozen)
    return Loaded(model, network, normalizer)


def _supported(archive: Archive, normalize: bool) -> tuple[Network, Normalizer]:
    """Both parts of a model, or one error for all that either cannot be read."""
    network, normalizer = network_of(archive.configuration()), Normalizer()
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
    network: Network, given: Mapping[str, Described], normalizer: Normalizer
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
    network: Network, inputs: dict[str, Input], normalizer: Normalizer, keeps_time: bool
) -> Node | dict[str, Node]:
    is_whole = normalizer.is_partial or len(normalizer.inputs) in (0, len(inputs))
    if not is_whole or not normalizer.inputs.keys() <= set(range(len(inputs))):
        raise FormatError(
            f"Its normalizer is for the inputs {list(normalizer.inputs)}, but it has {len(inputs)}."
        )
    wiring, flows = Wiring(network), {name: Flow(node) for name, node in inputs.items()}
    for position, scaling in normalizer.inputs.items():
        name = network.inputs[position]
        flows[name] = wiring.call(scaling.layer(), "", "normalizer", flows[name])
    for vertex in network.vertices:
        flows[vertex.name] = wiring.vertex(vertex, [flows[name] for name in vertex.inputs])
    outputs = {}
    for position, name in enumerate(network.outputs):
        flow = (wiring.steps if keeps_time else wiring.rows)(flows[name], name)
        if position in normalizer.outputs:
            flow = wiring.call(normalizer.outputs[position].inverse().layer(), name, "labels", flow)
        outputs[name] = flow.node
    return outputs if len(outputs) > 1 else flow.node
