"""A DL4J zip as a model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netkiln.arguments import look_up
from netkiln.errors import FormatError, UsageError
from netkiln.formats.dl4j.archive import NORMALIZER, PARAMETERS, Archive
from netkiln.formats.dl4j.network import Network, network_of
from netkiln.formats.dl4j.normalizers import Normalizer, read_normalizer
from netkiln.formats.dl4j.wiring import Flow, Wiring, input_sizes
from netkiln.formats.variables import check_fit, set_frozen
from netkiln.graph.blueprint import fill
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.layers.store import hollow
from netkiln.tensor.types import BATCH, axis_names

Inputs = Mapping[str, "str | Input"]


class Loaded(NamedTuple):
    model: Model
    network: Network
    normalizer: Normalizer


def read_model(archive: Archive, inputs: Inputs | None = None, normalize: bool = True) -> Loaded:
    network, normalizer = network_of(archive.configuration()), Normalizer()
    parameters = archive.vector(PARAMETERS, [network.size])
    if normalize and archive.has(NORMALIZER):
        with archive.entry(NORMALIZER) as entry:
            normalizer = read_normalizer(entry)
    if normalize and archive.has("preprocessor.bin"):
        message = "The Java object preprocessor.bin is never opened. Prepare the data as it did."
        warnings.warn(message, stacklevel=2)
    dtype = "float64" if parameters.itemsize == 8 else "float32"
    with hollow():
        model = _built(network, _inputs(network, inputs or {}, normalizer), normalizer, dtype)
    arrays, frozen, used = {}, [], set(model._keys.values())
    for vertex in network.vertices:
        for block in vertex.findings.blocks:
            run, parameters = np.split(parameters, [block.size])
            for name, array in block.arrays(run).items() if vertex.name in used else ():
                arrays[f"{vertex.name}.{name}"] = np.array(array, dtype, order="C")
                frozen += [f"{vertex.name}.{name}"] * vertex.findings.frozen
    check_fit(model.variables, arrays, "the model")
    fill(model, arrays)
    set_frozen(model.variables, frozen)
    return Loaded(model, network, normalizer)


def _inputs(network: Network, given: Inputs, normalizer: Normalizer) -> dict[str, Input]:
    if not isinstance(given, Mapping):
        raise UsageError(f'inputs is a dict such as {{"input": "N C H W"}}, but got {given!r}.')
    for name in given:
        look_up("input", name, dict.fromkeys(network.inputs))
    inputs = {}
    for position, name in enumerate(network.inputs):
        if isinstance(chosen := given.get(name), Input):
            inputs[name] = chosen
            continue
        axes = tuple(axis for axis in axis_names(chosen or "") if axis != BATCH)
        sizes = input_sizes(network, name, axes)
        scaling = normalizer.inputs.get(position)
        if scaling and scaling.shift.size > 1 and sizes.get("C", 1) is None:
            sizes["C"] = scaling.shift.size
        inputs[name] = Input(dtype=None, name=name, **sizes)
    return inputs


def _built(network: Network, inputs: dict[str, Input], normalizer: Normalizer, dtype: str) -> Model:
    if len(normalizer.inputs) not in (0, len(inputs)):
        raise FormatError(
            f"Its normalizer is for {len(normalizer.inputs)} inputs, but it has {len(inputs)}."
        )
    wiring, flows = Wiring(network), {name: Flow(node) for name, node in inputs.items()}
    for position, scaling in normalizer.inputs.items():
        name = network.inputs[position]
        flows[name] = wiring.call(scaling.layer(), "", "normalizer", flows[name])
    for vertex in network.vertices:
        flows[vertex.name] = wiring.vertex(vertex, [flows[name] for name in vertex.inputs])
    outputs = {}
    for position, name in enumerate(network.outputs):
        flow = wiring.rows(flows[name], name)
        if position in normalizer.outputs:
            flow = wiring.call(normalizer.outputs[position].inverse().layer(), name, "labels", flow)
        outputs[name] = flow.node
    return Model(inputs, outputs if len(outputs) > 1 else flow.node, dtype=dtype)
